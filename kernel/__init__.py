"""A durable, append-only event log for AI agents."""
