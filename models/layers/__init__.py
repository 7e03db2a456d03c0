"""The blocks of a decoder layer. Each loads its own weights and runs on the back end's kernels."""
