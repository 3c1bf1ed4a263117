"""Long-term memory: notes, search, and the tools that give a model both."""
