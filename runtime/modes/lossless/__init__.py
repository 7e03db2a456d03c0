"""Lossless decoding: sparse steps draft tokens, and a dense pass checks them."""
