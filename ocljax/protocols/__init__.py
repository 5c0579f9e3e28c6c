"""Protocols run a method over a stream: they score it, reveal labels and fill its pools."""
