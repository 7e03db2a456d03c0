import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import ScoreState

from .arguments import as_fp8, attention_arguments, ints


def evict(*shape, window, is_fp8=False):
    q, kv, queries, _, scale = attention_arguments(*shape)
    kv = as_fp8(kv) if is_fp8 else kv
    latest = q.new_zeros(4, window, *q.shape[1:])
    state = ScoreState.blank(latest, torch.zeros(4), shape[1], range(4, 200), is_fp8)
    ops.total_keys(state, kv, 0)
    ops.weigh_keys(state, kv, 0)
    ops.move_entries(kv.k, ints(4, shape[1], 100), 0, kv.k, kv.table)
    ops.remember_queries(q, ints(32), q)
    ops.attend_in_part(q, kv, queries, scale, causal=is_fp8)
    return state


def call_eviction():
    state = evict(16, 8, 128, 128, torch.bfloat16, window=32)
    ops.blend_scores(state, torch.zeros(4, 8, 256), 0.1, 7)


def slow_eviction():
    evict(128, 1, 576, 512, torch.bfloat16, window=64)
    evict(4, 4, 13, 13, torch.float32, window=5)


def call_fp8_eviction():
    evict(28, 4, 128, 128, torch.bfloat16, window=64, is_fp8=True)
