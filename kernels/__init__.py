"""Each operation as a Triton kernel and a PyTorch twin with one signature."""
