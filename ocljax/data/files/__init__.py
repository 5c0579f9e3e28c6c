"""Files into frames, and a frame's cells into numbers, labels and times."""
