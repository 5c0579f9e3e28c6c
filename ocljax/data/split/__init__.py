"""Splitting rows into periods, held-out parts and a regression set."""
