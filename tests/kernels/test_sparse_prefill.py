import pytest
import torch

from sparsegen.kernels.prefill_layout import BlockRule
from support.attention import assert_close, attention, make_case, visibility
from support.prefill_oracle import kept_blocks
from support.targets import GPU, on_both_backends, on_triton


def peaked(q, keys):
    """A few stretches of each text draw most of the attention, and others for each head."""
    for k in keys:
        k *= (
            torch.rand(len(k) // 64 + 1, k.shape[1], 1).repeat_interleave(64, 0)[: len(k)].to(k) * 4
        )


def check(target, case, sparse_tokens, share, is_density=False, dtype=torch.float32, **softmax):
    """Returns the share of the sparse queries' blocks that were skipped."""
    marks = [torch.arange(n) < sparse for n, sparse in zip(case.counts, sparse_tokens, strict=True)]
    totals = torch.zeros(2, dtype=torch.int64, device=target.device)
    context = max(map(len, case.keys))
    rule = BlockRule(torch.cat(marks).to(target.device), share, is_density, context, totals)
    cap, kernels = softmax.get("cap"), target.kernels
    chosen = kernels.choose_key_blocks(case.q, case.kv, case.queries, rule, case.scale, cap)
    outputs = case.run(kernels.sparse_extend, chosen, **softmax).split(case.counts)

    skipped = seen = 0
    group = case.q.shape[1] // case.kv.k.shape[1]
    spans = zip(case.q.split(case.counts), case.keys, case.values, sparse_tokens, strict=True)
    for out, (q, k, v, sparse) in zip(outputs, spans, strict=True):
        prefix = len(k) - len(q)
        for head in range(q.shape[1]):
            own_k, own_v = k[:, head // group, None], v[:, head // group, None]
            visible = visibility(len(q), len(k), q.device)
            for start in range(0, sparse, 128):
                rows, end = slice(start, start + 128), prefix + start + 128
                scaled = q[rows, head].double() * case.scale
                kept = kept_blocks(scaled, own_k[:end, 0].double(), share, is_density, cap)
                visible[rows, :end] &= kept.repeat_interleave(64)
                skipped, seen = skipped + int((~kept).sum()), seen + len(kept)
            sinks = softmax["sinks"][head, None] if "sinks" in softmax else None
            expected = attention(q[:, head, None], own_k, own_v, visible, case.scale, cap, sinks)
            assert_close(out[:, head], expected[:, 0], dtype)
    assert totals.tolist() == [skipped, seen]
    return skipped / seen


@on_both_backends
@pytest.mark.parametrize("page_size", [64, 128])
@pytest.mark.parametrize(("last_span", "least_skipped"), [(128, 0.2), (512, 0.1)])
def test_sparse_blocks_beside_dense_tails_and_other_spans(
    target, page_size, last_span, least_skipped
):
    sizes = [1100, 333, 640], [332, 7, last_span], 4, 2, 16
    case = make_case(target, *sizes, page_size=page_size, edit=peaked)
    assert check(target, case, [256, 0, last_span], share=0.8) > least_skipped


@on_both_backends
def test_a_soft_cap_sinks_and_values_of_another_width(target):
    case = make_case(target, [1024], [128], 2, 2, 80, page_size=64, edit=peaked)
    case.values = [v[..., :32] for v in case.values]
    case.kv = type(case.kv)(case.kv.k, case.kv.v[..., :32].contiguous(), case.kv.table)
    assert check(target, case, [128], share=0.7, cap=5.0, sinks=case.sinks()) > 0.1


@on_both_backends
def test_a_density_counts_blocks_and_keeps_the_first_and_the_latest(target):
    case = make_case(target, [256, 1280], [256, 128], 2, 1, 16, page_size=64)
    assert check(target, case, [256, 128], share=0.42, is_density=True) == 11 / 26


@on_triton
def test_hoppers_tiles(target, hopper_tiles):
    case = make_case(target, [2208], [160], 2, 1, 64, dtype=target.half, page_size=128, edit=peaked)
    assert check(target, case, [128], share=0.8, dtype=target.half) > 0.2


@on_both_backends
def test_keys_that_overflowed_reach_only_their_own_row(target):
    case = make_case(target, [640, 640], [128, 128], 1, 1, 16, page_size=64)
    case.kv.k[case.kv.table[case.queries.request_slots[0], 3]] = torch.nan
    totals = torch.zeros(2, dtype=torch.int64, device=target.device)
    rule = BlockRule(case.q.new_ones(256, dtype=torch.bool), 1.0, True, 640, totals)
    kernels = target.kernels
    chosen = kernels.choose_key_blocks(case.q, case.kv, case.queries, rule, case.scale)
    spoilt, other = case.run(kernels.sparse_extend, chosen).split(128)
    assert spoilt.isnan().all()
    assert_close(other, case.expected()[128:])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(14, 2, 128), (4, 1, 256), (2, 1, 512)])
def test_long_prompts_of_real_head_sizes(heads, kv_heads, dim):
    sizes = [70_000, 1000], [368, 1000], heads, kv_heads, dim
    case = make_case(GPU, *sizes, dtype=torch.bfloat16, page_size=128, edit=peaked)
    assert check(GPU, case, [256, 768], share=0.6, dtype=torch.bfloat16) > 0.5
