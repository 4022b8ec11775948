"""Abilities that can be added to any agent."""
