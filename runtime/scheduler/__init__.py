"""Decides what each step computes. It works on integers alone and imports no torch."""
