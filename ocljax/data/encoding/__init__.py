"""Fitted maps from a frame to a model's inputs and targets."""
