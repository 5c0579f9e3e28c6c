"""Protocols own time: they reveal labels, score, fill the pools and call a method."""
