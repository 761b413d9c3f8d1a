"""The units of one NPU."""
