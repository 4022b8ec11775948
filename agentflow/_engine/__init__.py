"""Plans, schedules and runs chats. It reaches agents only through `participant.Participant`."""
