"""`chatspace deploy`."""
