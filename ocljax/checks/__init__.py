"""Checks of whether a stream is suitable as a benchmark."""
