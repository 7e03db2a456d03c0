format: 1
description: As sparse, with smaller blocks, which are as faithful from less of the cache.
mode: sparse
sparsity:
  selector: buckets
  sparse_ratio: 0.066
  block_size: 4
  min_blocks: 176
  local_blocks: 4
  sink_blocks: 1
  rectify_newest: true
