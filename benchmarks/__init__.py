"""Measurements of speed, learning and safety. docs/benchmarks.md has the results."""
