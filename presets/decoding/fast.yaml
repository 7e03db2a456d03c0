format: 1
description: As auto, and a long prompt attends only to the blocks that hold most of its attention.
mode: auto
prefill:
  sparse_prefill: 0.9
