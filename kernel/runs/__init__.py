"""What an agent does in a session: runs, replies, tools, sub-agents, notes, undo and fork."""
