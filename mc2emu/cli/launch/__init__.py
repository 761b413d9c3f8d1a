"""Starts a command on its ranks."""
