"""What can be done to a session: run, record, undo, fork and take notes."""
