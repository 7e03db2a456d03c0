"""Choosing the entries that stay in a cache of bounded size, and packing them together."""
