"""Data parallelism: whole engines as Ray actors."""
