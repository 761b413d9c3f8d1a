"""Gets a command onto its ranks."""
