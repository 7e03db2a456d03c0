import pytest
import torch

from sparsegen.kernels.layout import Norm, PagedKV, Queries
from support.attention import assert_close, attention, make_case
from support.fp8 import values_of, with_fp8_cache
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("dim", "width", "normed", "rope_dim", "centred"),
    [(192, 576, 512, 64, False), (128, 128, 128, 64, True), (14, 26, 20, 6, False)],
)
def test_rotate_and_cache_row(target, dim, width, normed, rope_dim, centred, is_fp8):
    both = target.randn(3, 10 * dim + width) + 1
    q, row = both[:, :-width].unflatten(1, (10, dim)), both[:, -width:]
    norm = Norm(target.randn(normed), target.randn(normed) if centred else None, 1e-2)
    turns = target.randn(3, rope_dim // 2)

    def turned(x):
        kept, real, imaginary = x.tensor_split([-rope_dim, -rope_dim // 2], -1)
        pairs = torch.complex(real, imaginary) * (1j * turns[:, None]).exp()
        return torch.cat([kept, pairs.real, pairs.imag], -1)

    inner = row[:, :normed] - centred * row[:, :normed].mean(1, keepdim=True)
    inner = inner / (inner.square().mean(1, keepdim=True) + norm.eps).sqrt() * norm.weight
    inner = inner + norm.bias if centred else inner
    expected_q, expected_row = turned(q), turned(torch.cat([inner, row[:, normed:]], 1)[:, None])

    k = both.new_zeros(4, 1, 16, width, dtype=torch.uint8 if is_fp8 else torch.float32)
    scales = k[..., :1].float() if is_fp8 else None
    slots, angles = target.ints([63, 0, 17]), torch.cat([turns.cos(), turns.sin()], 1)
    target.kernels.rotate_and_cache_row(q, row, norm, PagedKV(k, k, None, scales), slots, angles)
    assert_close(q, expected_q)
    cached = (values_of(k) * scales if is_fp8 else k)[slots // 16, :, slots % 16]
    torch.testing.assert_close(cached, expected_row, atol=1e-4, rtol=1 / 16 if is_fp8 else 1e-5)
    assert k.any(-1).sum() == 3


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(("heads", "dim", "dtype"), [(64, 128, "half"), (5, 80, torch.float32)])
def test_scores(target, heads, dim, dtype, is_fp8):
    dtype = target.half if dtype == "half" else dtype
    lengths = [9, 64, 70_000 if target == GPU else 200]
    case = make_case(target, lengths, [1] * 3, heads, 1, dim, dtype=dtype)
    case = with_fp8_cache(case) if is_fp8 else case
    weights = target.randn(3, heads, dtype=dtype)
    scores = target.kernels.score_tokens(case.q, weights, case.kv, case.queries, 8)
    for row, keys in enumerate(case.keys):
        expected = weights[row].float() @ (case.q[row].float() @ keys[:, 0].float().T).relu()
        tolerance = 0.2 if is_fp8 and dtype != torch.float32 else 1e-3
        torch.testing.assert_close(scores[row, : len(keys)], expected, atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize("levels", [1, 3, 500, 2**22])
@pytest.mark.parametrize("count", [1, 2048])
def test_top_tokens_break_ties_by_position(target, levels, count):
    lengths = [1, 2048, 2049, 9000, 160_000 if target == GPU else 17_001]
    width = -(-max(lengths) // 64)
    table = torch.randperm(5 * width).view(5, -1).to(target.device, torch.int32)
    kv = PagedKV(*torch.empty(2, 0, 1, 64, 16), table)
    scores = (torch.randint(levels, (5, width * 64)) - levels // 2).to(target.device) / 7
    for row, length in enumerate(lengths):
        scores[row, length if length > count else 0 :] = torch.nan
    request_slots, kv_lens = target.ints(range(5)), target.ints(lengths)
    queries, kept = (
        Queries(request_slots, request_slots * 0 + 1, request_slots, kv_lens, 1),
        kv_lens.clamp(max=count),
    )
    selection = target.kernels.top_tokens(scores, kv, queries, kept, count)
    for row, length in enumerate(lengths):
        best = scores[row, :length].argsort(descending=True, stable=True)[:count].sort().values
        slots = table[row, best // 64] * 64 + best % 64
        assert selection.blocks[row, 0, : kept[row]].tolist() == slots.tolist()


@pytest.mark.parametrize("is_fp8", [False, True])
def test_attention_over_the_chosen_tokens(target, is_fp8):
    heads, count = (128, 2048) if target == GPU else (16, 40)
    lengths = [5, count + 1, 5 * count]
    case = make_case(target, lengths, [1] * 3, heads, 1, 576, 512, dtype=target.half)
    case = with_fp8_cache(case) if is_fp8 else case
    scores = target.randn(4, case.kv.table.shape[1] * case.kv.page_size)
    kept = case.queries.kv_lens.clamp(max=count)
    selection = target.kernels.top_tokens(scores, case.kv, case.queries, kept, count)
    actual = case.run(target.kernels.sparse_decode, selection)
    for row, (keys, values) in enumerate(zip(case.keys, case.values, strict=True)):
        own = scores[row, : len(keys)]
        visible = own >= own.topk(kept[row]).values[-1]
        expected = attention(case.q[[row]], keys, values, visible[None], case.scale)
        assert_close(actual[[row]], expected, target.half)
