"""Reading and writing a log's sessions, and what is kept of them between uses."""
