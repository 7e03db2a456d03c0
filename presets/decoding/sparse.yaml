format: 1
description: Dense at short context, then about a fifth of the cache a step.
mode: sparse
sparsity:
  selector: lowbit
  key_bits: 2
  scale_tokens: 64
  sparse_ratio: 0.1
  block_size: 16
  min_blocks: 64
  local_blocks: 2
  sink_blocks: 1
  rectify_every: 32
  sparse_from: 2048
  draft_tokens: 0
