format: 1
description: The default. Dense at short context, then a tenth of the cache a step.
mode: sparse
sparsity:
  selector: minmax
  sparse_ratio: 0.1
  block_size: 16
  min_blocks: 64
  local_blocks: 2
  sink_blocks: 1
  rectify_every: 32
  sparse_from: 2048
