"""Looking after a log: verify, back up, recover, erase and copy."""
