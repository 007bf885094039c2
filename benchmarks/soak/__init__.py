"""Wearing the server out."""
