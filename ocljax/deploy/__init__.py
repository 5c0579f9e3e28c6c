"""A live model: its versions, the batches it has seen, and the gate between them."""
