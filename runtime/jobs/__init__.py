"""Rows: what they ask for, what comes of them, and the files that hold both."""
