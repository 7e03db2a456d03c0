"""Sparse decoding: a step reads the best blocks, and a dense pass rectifies the cache."""
