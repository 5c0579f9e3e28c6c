"""Benchmarks on the bundled bike stream."""
