"""Compile the kernels for a card that is not here: `python compile_for.py 90`.

The wrappers are called as usual, on CPU tensors, with a driver that only names the target.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import (
    Drafts,
    Draws,
    KeyCodes,
    Linear,
    Mask,
    Norm,
    PagedKV,
    PrefixWork,
    ProcessorTables,
    Queries,
    Routing,
    ScoreState,
)
from sparsegen.kernels.triton_ops import launch

CARDS = {
    80: launch.Card(80, 108, 163 * 1024),
    86: launch.Card(86, 84, 99 * 1024),
    89: launch.Card(89, 128, 99 * 1024),
    90: launch.Card(90, 132, 227 * 1024),
}


def pretend(card):
    """Make launches compile and not run; returns the list that collects the binaries."""
    launch.INTERPRETER = card
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    torch.nn.functional.linear = lambda x, weight, bias: x.new_empty(len(x), len(weight))
    binaries, run = [], JITFunction.run
    JITFunction.run = lambda kernel, *args, warmup, **options: binaries.append(
        run(kernel, *args, warmup=True, **options)
    )
    return binaries


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attention_arguments(heads, kv_heads, dim, value_dim, dtype):
    k = torch.zeros(4, kv_heads, 64, dim, dtype=dtype)
    v = k[..., :value_dim] if dim == 576 else k[..., :value_dim].clone()
    q, out = (torch.zeros(32, heads, width, dtype=dtype) for width in (dim, value_dim))
    return q, PagedKV(k, v, ints(4, 4)), Queries(*ints(4, 4), longest=8), out, 1.0


def share(q, kv, queries, out, scale):
    work = PrefixWork(ints(1), ints(4, 6), *ints(4, 32), parts=32)
    ops.add_prefixes(q, kv, work, out, q[..., 0].float(), scale)


def call_attention():
    for shape in [
        (28, 4, 128, 128, torch.bfloat16),
        (128, 1, 576, 512, torch.bfloat16),
        (4, 4, 13, 13, torch.float16),
        (4, 2, 128, 128, torch.float32),
    ]:
        ops.decode(*attention_arguments(*shape))
        ops.extend(*attention_arguments(*shape))
    ops.decode(*attention_arguments(16, 1, 576, 512, torch.bfloat16))
    gemma = attention_arguments(16, 8, 256, 256, torch.bfloat16)
    ops.decode(*gemma, window=1024, cap=50.0)
    ops.extend(*gemma, cap=50.0)
    share(*attention_arguments(28, 4, 128, 128, torch.bfloat16))
    share(*attention_arguments(16, 1, 576, 512, torch.bfloat16))
    ops.extend(*attention_arguments(8, 8, 192, 128, torch.bfloat16))
    q, kv, queries, _, scale = attention_arguments(128, 1, 576, 512, torch.bfloat16)
    ops.attend_in_part(q, kv, queries, scale, causal=False)


def call_plain():
    half = torch.bfloat16
    q, kv, queries, *_ = arguments = attention_arguments(28, 4, 128, 128, half)
    ops.extend(*arguments, window=9, mask=Mask(ints(9).bool(), ints(4).long()))
    ops.short_pass(*arguments)
    bounds = torch.zeros(4, 4, 4, 256, dtype=half)
    ops.summarize_blocks(kv.k[None], bounds[None], kv.table, ints(4), ints(4))
    scores = ops.score_blocks(q, kv, bounds, queries)
    ops.sparse_decode(*arguments, ops.top_blocks(scores, kv, queries, ints(4), 16, 1, 1))
    for bits, stretch, shape in [
        (2, 64, (28, 4, 128, 128, half)),
        (4, 16, (4, 4, 13, 13, torch.float32)),
    ]:
        own_q, own_kv, *_ = attention_arguments(*shape)
        copy = KeyCodes(own_kv.k.short(), own_kv.k.half(), bits, stretch)
        ops.encode_keys(own_kv.k[None], copy, kv.table, ints(4), ints(4), ints(4))
        ops.score_codes(own_q, own_kv, copy, queries, 1.0, 16, 1, 2)

    norm = Norm(q[0, 0], None, 1e-6)
    ops.rotate_and_cache(q, kv, ints(32), torch.zeros(32, 128), (norm, norm))
    layer = Linear(torch.zeros(4608, 1024, dtype=half))
    for tokens in (1, 4096, 64):
        x = torch.zeros(tokens, 1024, dtype=half)
        ops.linear(x, layer)
        ops.activated_linear(x, layer, "silu", gated=True)
    ops.activate(x, "gelu", gated=False)
    ops.add_norm(x[:1], x[None, :1], *[Norm(x[0].float(), None, 1e-6)] * 2)
    ops.add_norm(x[:1], ops.linear_in_parts(x[:1], layer), Norm(x[0], x[0], 1e-6))
    logits, draws = torch.zeros(4, 151_936, dtype=half), Draws(*torch.zeros(3, 4), *ints(4, 4))
    ops.verify(logits, draws, Drafts(ints(4), ints(4), logits), ops.sample(logits, draws))
    ops.report_logprobs(logits, ints(4), 5, torch.zeros(4, 41))
    ops.process_logits(
        logits, *ints(2, 4), ProcessorTables(ints(4), *torch.zeros(2, 4), *ints(2, 4))
    )


def fp8_layer(*shape):
    scales = torch.zeros(*shape[:-1], -(-shape[-1] // 128))
    return ops.prepare_linear(Linear(ints(*shape).byte(), None, scales, 128))


def call_fp8():
    q, kv, queries, out, scale = attention_arguments(28, 4, 128, 128, torch.bfloat16)
    codes, scales = kv.k.byte(), kv.k[..., :1].float()
    kv = PagedKV(codes, codes.clone(), kv.table, scales, scales)
    ops.rotate_and_cache(q, kv, ints(32), torch.zeros(32, 128), None)
    ops.decode(q, kv, queries, out, scale)
    ops.short_pass(q, kv, queries, out, scale)
    share(q, kv, queries, out, scale)
    evict(28, 4, 128, 128, torch.bfloat16, window=64, is_fp8=True)
    layer = fp8_layer(512, 1088)
    ops.linear_in_parts(torch.zeros(14, 1024).bfloat16(), fp8_layer(512, 1024))
    for tokens in (14, 448, 4096):
        ops.activated_linear(torch.zeros(tokens, 1088).bfloat16(), layer, "silu", gated=True)


def call_deepseek():
    half = torch.bfloat16
    q, kv, queries, out, _ = attention_arguments(16, 1, 576, 512, half)
    norm, angles = Norm(out[0, 0], None, 1e-6), torch.zeros(32, 64)
    ops.rotate_and_cache_row(q, q[:, 0], norm, kv, ints(32), angles)
    ops.score_codes(q, kv, KeyCodes(kv.k.short(), kv.k.half(), 2, 64), queries, 1.0, 16, 1, 2)
    q, kv, *_ = attention_arguments(64, 1, 128, 128, half)
    ops.top_tokens(ops.score_tokens(q, q[..., 0], kv, queries, 8), kv, queries, ints(4), 8)
    stacks = (
        Linear(torch.zeros(8, 256, 256, dtype=half)),
        Linear(torch.zeros(8, 256, 128, dtype=half)),
    )
    for tokens in (4, 1024):
        routes = ops.route(torch.zeros(tokens, 8), Routing(2, True, 2, 1), torch.zeros(8))
        ops.mix_experts(torch.zeros(tokens, 256, dtype=half), *stacks, routes, "silu")
    stacks = fp8_layer(8, 256, 256), fp8_layer(8, 256, 128)
    ops.mix_experts(torch.zeros(tokens, 256, dtype=half), *stacks, routes, "silu")


def evict(*shape, window, is_fp8=False):
    q, kv, queries, _, scale = attention_arguments(*shape)
    if is_fp8:
        scales = kv.k[..., :1].float()
        kv = PagedKV(kv.k.byte(), kv.k.byte(), kv.table, scales, scales)
    latest = q.new_zeros(4, window, *q.shape[1:])
    state = ScoreState.blank(latest, torch.zeros(4), shape[1], range(4, 200), is_fp8)
    ops.total_keys(state, kv, 0)
    ops.weigh_keys(state, kv, 0)
    ops.move_entries(kv.k, ints(4, shape[1], 100), 0, kv.k, kv.table)
    ops.remember_queries(q, ints(32), q)
    ops.attend_in_part(q, kv, queries, scale, causal=is_fp8)
    return state


def call_eviction():
    evict(16, 8, 128, 128, torch.bfloat16, window=32)
    evict(128, 1, 576, 512, torch.bfloat16, window=64)
    state = evict(4, 4, 13, 13, torch.float32, window=5)
    ops.blend_scores(state, torch.zeros(4, 4, 256), 0.1, 7)


# Beside sm_86, an A100 differs in attention's tiles, and Ada in its instructions for FP8.
SOME_CALLS = {80: [call_attention], 89: [call_fp8]}
ALL_CALLS = [call_attention, call_plain, call_fp8, call_deepseek, call_eviction]

if __name__ == "__main__":
    card = CARDS[int(sys.argv[1])]
    binaries = pretend(card)
    for call in SOME_CALLS.get(card.capability, ALL_CALLS):
        call()
    for binary in binaries:
        print(binary.name, binary.metadata.shared, card.shared_bytes)
