"""From a checkpoint's tensors to norms and matrix products, in each format of weights."""
