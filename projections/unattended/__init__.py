"""Agents that run with nobody watching: what needs a person, resuming, and alerts."""
