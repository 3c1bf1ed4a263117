"""Runs as OpenTelemetry GenAI spans, and sending them to a collector."""
