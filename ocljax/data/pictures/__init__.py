"""Image files as rows of pixels."""
