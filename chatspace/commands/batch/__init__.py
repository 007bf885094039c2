"""`chatspace batch`."""
