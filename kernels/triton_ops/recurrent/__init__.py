"""Gated DeltaNet: a fused step for single tokens, and chunks for longer spans."""
