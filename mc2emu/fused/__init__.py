"""Matmuls overlapped with a collective: the call, its jobs, and one file for each family."""
