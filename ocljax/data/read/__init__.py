"""Reading table files into frames of cells."""
