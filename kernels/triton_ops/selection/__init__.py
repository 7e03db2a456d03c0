"""Choosing the part of the cache that a query reads."""
