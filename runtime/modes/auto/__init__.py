"""The default: each row is read sparsely only from the length at which that is faster."""
