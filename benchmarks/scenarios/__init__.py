"""The class-incremental configs beside Avalanche."""
