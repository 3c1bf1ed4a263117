"""The `kernel` command: parse, call one library function, print."""
