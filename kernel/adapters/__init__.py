"""One adapter for each framework, behind its extra. All of them write the ordinary events."""
