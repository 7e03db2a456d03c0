format: 1
description: A row's cache is kept to a budget; what its latest queries need least is deleted.
mode: evict
eviction:
  kv_budget: 2048
  evict_every: 0  # 128, or a quarter of a small budget
  evict_by: score
  evict_window: 0  # 32, or a quarter of a small budget
  evict_pooling: max
  evict_smoothing: 21
  evict_mix: 0.1
  protected_tokens: 4
  compress_prompts: false
