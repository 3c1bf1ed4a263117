"""Running tools, each call at most once."""
