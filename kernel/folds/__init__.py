"""What a session's records mean. Each rule is a pure function, and this is its only home."""
