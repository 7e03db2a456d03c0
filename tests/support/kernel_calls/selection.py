import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import KeyCodes
from sparsegen.kernels.prefill_layout import BlockRule

from .arguments import attention_arguments, ints


def call_blocks():
    half = torch.bfloat16
    q, kv, queries, *_ = arguments = attention_arguments(28, 4, 128, 128, half)
    bounds = torch.zeros(4, 4, 4, 256, dtype=half)
    ops.summarize_blocks(kv.k[None], bounds[None], kv.table, ints(4), ints(4))
    scores = ops.score_blocks(q, kv, bounds, queries)
    ops.sparse_decode(*arguments, ops.top_blocks(scores, kv, queries, ints(4), 16, 1, 1))
    for bits, stretch, block, shape in [
        (2, 64, 16, (28, 4, 128, 128, half)),
        (4, 16, 8, (4, 4, 13, 13, torch.float32)),
    ]:
        own_q, own_kv, *_ = attention_arguments(*shape)
        copy = KeyCodes(own_kv.k.short(), own_kv.k.half(), bits, stretch)
        ops.encode_keys(own_kv.k[None], copy, kv.table, ints(4), ints(4), ints(4))
        ops.score_codes(own_q, own_kv, copy, queries, 1.0, block, 1, 2)
    copy = KeyCodes(kv.k.short(), kv.k.half(), 2, 64)
    ops.top_of_buckets(q, kv, copy, queries, ints(4), 1.0, 4, 2, 4)


def prefill_sparsely(*shape, **softmax):
    q, kv, queries, _, scale = arguments = attention_arguments(*shape)
    rule = BlockRule(ints(32).bool(), 0.9, False, 256, ints(2).long())
    chosen = ops.choose_key_blocks(q, kv, queries, rule, scale, softmax.get("cap"))
    ops.sparse_extend(*arguments, chosen, **softmax)


def call_sparse_prefill():
    prefill_sparsely(28, 4, 128, 128, torch.bfloat16)


def slow_sparse_prefill():
    prefill_sparsely(16, 8, 256, 256, torch.bfloat16, cap=50.0, sinks=torch.zeros(16))
    prefill_sparsely(16, 2, 512, 512, torch.bfloat16)
    prefill_sparsely(8, 8, 192, 128, torch.float16)
    prefill_sparsely(4, 2, 128, 128, torch.float32)


def slow_latent_selection():
    q, kv, queries, *_ = attention_arguments(16, 1, 576, 512, torch.bfloat16)
    copy = KeyCodes(kv.k.short(), kv.k.half(), 2, 64)
    ops.score_codes(q, kv, copy, queries, 1.0, 16, 1, 2, sinks=torch.zeros(16))
    ops.top_of_buckets(q, kv, copy, queries, ints(4), 1.0, 4, 1, 4)


def call_indexer():
    q, kv, queries, *_ = attention_arguments(64, 1, 128, 128, torch.bfloat16)
    ops.top_tokens(ops.score_tokens(q, q[..., 0], kv, queries, 8), kv, queries, ints(4), 8)
