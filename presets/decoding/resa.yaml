format: 1
description: Rectified Sparse Attention with its published settings (arXiv 2506.04108).
mode: sparse
sparsity:
  selector: minmax
  sparse_ratio: 0.1
  block_size: 16
  min_blocks: 16
  local_blocks: 1
  sink_blocks: 0
  rectify_every: 32
  sparse_from: 0
sampling:
  temperature: 0.6
  top_p: 0.9
