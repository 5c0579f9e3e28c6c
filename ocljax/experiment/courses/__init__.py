"""The host's side of each kind of training: it runs a chunk, keeps a log, and sums that up."""
