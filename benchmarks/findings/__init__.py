"""The papers' findings, tested on small public data sets."""
