"""Work on a schedule, claimed and recorded in the log itself."""
