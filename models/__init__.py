"""Checkpoints, tokenizers and the one decoder that every supported family configures."""
