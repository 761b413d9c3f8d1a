"""Test cases for a kernel, and the diagnosis of its dumps."""
