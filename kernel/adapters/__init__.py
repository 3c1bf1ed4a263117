"""One adapter a framework, each behind its extra. All of them write the ordinary events."""
