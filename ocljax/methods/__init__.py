"""The built-in continual-learning methods."""
