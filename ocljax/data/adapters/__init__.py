"""Other libraries' data sets as sources."""
