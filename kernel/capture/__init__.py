"""Recording a program's model calls as it makes them, by a hook on its HTTP client."""
