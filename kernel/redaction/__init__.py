"""Finding secrets, masking them in text and in events, and sealing what was masked."""
