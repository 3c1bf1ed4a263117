"""Import and export of files as people have them."""
