"""Eviction: each row's cache is kept to a budget."""
