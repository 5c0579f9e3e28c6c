"""Encoding a frame's cells as a model's inputs and targets."""
