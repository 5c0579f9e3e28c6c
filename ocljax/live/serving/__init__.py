"""Predictions, and the scores of those that were served."""
