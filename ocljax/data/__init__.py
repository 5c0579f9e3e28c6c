"""Files into data sets: the only code that reads users' data."""
