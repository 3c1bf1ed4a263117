"""What ran, what failed and what it cost."""
