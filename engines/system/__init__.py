"""This machine and process: cores and memory, subprocesses, and exiting."""
