"""Finding secrets in text, and masking them in text and in events."""
