"""Whether a batch is sound, and whether the model that learned from it may serve."""
