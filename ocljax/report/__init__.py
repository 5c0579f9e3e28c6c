"""Results into tables, sentences and figures."""
