"""`kernel view`: read-only pages over a log, served to this machine alone."""
