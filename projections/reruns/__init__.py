"""Running an agent again against its recording."""
