"""Turning a checkpoint into a program and its weights. This runs once, in a process of its own."""
