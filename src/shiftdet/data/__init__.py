"""Data sets as one Arrow table, and the batches drawn from them."""
