"""The parts of scripts/benchmark.py. Each module has `rows`, and the jobs that it puts on ranks."""
