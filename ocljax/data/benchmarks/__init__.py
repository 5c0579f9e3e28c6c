"""The published benchmarks, read from their own folders."""
