"""The types and arithmetic that every other package shares."""
