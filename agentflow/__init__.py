"""Run queues of LLM-agent chats as parallel, durable graphs."""
