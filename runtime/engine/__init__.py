"""Builds the parts from a config, and steps them."""
