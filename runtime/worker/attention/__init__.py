"""The ways of reading the cache."""
