"""Loading files as data sets. This is the only package that reads users' data."""
