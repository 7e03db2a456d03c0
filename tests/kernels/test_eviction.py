"""Scores, survivors and their packing, against the definition."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from sparsegen.kernels.layout import PagedKV, Queries
from sparsegen.runtime.modes.evict.survivors import choose_survivors, score_entries
from sparsegen.runtime.worker.streams import download
from support.attention import assert_close, make_case
from support.eviction import eviction_of, reference_scores, reference_survivors
from support.fp8 import quantized_rows, rounded_rows
from support.targets import GPU, on_both_backends


class Rows:
    """Sequences of one length in shuffled pages, each with its own scale."""

    def __init__(self, target, eviction, length, *shape, count=2, **options):
        self.kernels, self.eviction, self.length = target.kernels, eviction, length
        window = eviction.window
        case = make_case(target, [length] * count, [window] * count, *shape, **options)
        self.keys, self.values = case.keys, case.values
        self.q = case.q.unflatten(0, (count, window))
        self.scales = case.scale * torch.arange(1.0, count + 1, device=target.device)
        self.kv = replace(
            case.kv, table=case.kv.table[case.queries.request_slots[:-1], :-1].contiguous()
        )

    def in_place(self):
        return [(0, self.kv)]

    def from_host(self, pages):
        """Chunks of so many pages of each sequence, which only visit the device."""
        kv, device = self.kv, self.q.device
        held = [download(kv.k[table.flatten()]) for table in kv.table.split(pages, 1)]

        def chunks():
            for index, chunk in enumerate(held):
                k = chunk.to(device, non_blocking=True)
                table = torch.arange(len(k), dtype=torch.int32, device=device).view(len(self.q), -1)
                yield index * pages * kv.page_size, PagedKV(k, k, table)

        return chunks

    def scores(self, chunks=None):
        scores = self.scales.new_zeros(len(self.q), self.kv.k.shape[1], self.length)
        latest = self.q, self.scales, chunks or self.in_place
        score_entries(self.kernels, self.eviction, *latest, self.length, scores)
        return scores[..., self.eviction.protected_tokens : -self.q.shape[1]].double().cpu()

    def expected(self, reference=reference_scores):
        rows = zip(self.q, self.keys, self.scales.tolist(), strict=True)
        return torch.stack([reference(*row, self.eviction) for row in rows])

    def evict(self):
        kv, latest = self.kv, (self.q, self.scales, self.in_place)
        slots = choose_survivors(self.kernels, self.eviction, *latest, self.length, kv)
        for tensor in (kv.k, kv.v):
            self.kernels.move_entries(tensor, slots, 0, tensor, kv.table)
        # Each is [N, Hkv, survivors, D].
        packed = (tensor[kv.table].transpose(1, 2).flatten(2, 3) for tensor in (kv.k, kv.v))
        return [tensor[:, :, : self.eviction.survivors] for tensor in packed]


def assert_scores(actual, expected, tolerance=2e-5):
    """Redundancy is nearly even, so an error is measured against the spread, not the size."""
    assert ((actual - expected).abs() <= tolerance * expected.std() + 1e-6 * expected.abs()).all()


@on_both_backends
@pytest.mark.parametrize("pooling", ["max", "mean"])
@pytest.mark.parametrize(
    ("shape", "mix", "smoothing"),
    [((2, 2, 16), 0.1, 7), ((6, 2, 13), 1.0, 1), ((10, 1, 80, 64), 0.5, 21), ((2, 1, 32), 0.0, 3)],
)
def test_scores_match_the_quadratic_definition(target, shape, mix, smoothing, pooling):
    eviction = eviction_of(evict_pooling=pooling, evict_mix=mix, evict_smoothing=smoothing)
    rows = Rows(target, eviction, 150, *shape, mean=0.3)
    assert_scores(rows.scores(), rows.expected(), 1e-4)


@on_both_backends
@pytest.mark.parametrize("pages", [1, 3, 100])
def test_keys_streamed_from_the_host_score_the_same(target, pages):
    # The first chunk and the last may hold no candidate.
    eviction = eviction_of(protected_tokens=70 if target == GPU else 20, evict_window=17)
    rows = Rows(target, eviction, 650 if target == GPU else 130, 4, 2, 16)
    streamed = rows.scores(rows.from_host(pages))
    assert_scores(streamed, rows.expected(), 1e-4)
    assert_scores(streamed, rows.scores())


@on_both_backends
def test_half_precision_keys_are_scored_in_float32(target):
    def zero_a_key(q, keys):
        keys[0][50] = 0

    length, shape = (8192, (8, 2, 128)) if target == GPU else (1100, (2, 1, 32))
    eviction = eviction_of(evict_mix=0.0)
    rows = Rows(target, eviction, length, *shape, count=1, dtype=target.half, edit=zero_a_key)
    scores = rows.scores()
    assert_scores(scores, rows.expected(), 1e-3)
    assert len(scores[0, 0].unique()) > length / 2  # bfloat16 would leave a few dozen


@on_both_backends
def test_heads_of_512(target):
    rows = Rows(target, eviction_of(evict_mix=0.5), 60, 8, 1, 512, count=1, dtype=target.half)
    assert_scores(rows.scores(), rows.expected(), 1e-3)


@on_both_backends
def test_an_fp8_cache_is_scored_by_the_values_of_its_codes(target):
    rows = Rows(target, eviction_of(evict_mix=0.5), 100, 4, 2, 32, dtype=target.half)
    codes, scales, _ = quantized_rows(rows.kv.k)
    rows.kv = PagedKV(codes, codes, rows.kv.table, scales)
    rows.keys = list(map(rounded_rows, rows.keys))
    assert_scores(rows.scores(), rows.expected(), 0.05)


@on_both_backends
@pytest.mark.parametrize(
    ("length", "budget", "dim"), [(48, 48, 13), (300, 290, 128), (200, 40, 16)]
)
def test_each_head_packs_its_own_survivors_in_order(target, length, budget, dim):
    rows = Rows(target, eviction_of(kv_budget=budget), length, 4, 2, dim)
    places = rows.expected(reference_survivors).to(target.device)
    assert not places[:, 0].equal(places[:, 1])
    assert places[..., :4].eq(target.ints(range(4))).all()
    assert places[..., -6:].eq(target.ints(range(length - 6, length))).all()
    for packed, whole in zip(rows.evict(), (rows.keys, rows.values), strict=True):
        assert packed.equal(torch.stack(whole).transpose(1, 2).take_along_dim(places[..., None], 2))


@on_both_backends
def test_by_age_only_the_first_and_the_latest_stay(target):
    rows = Rows(target, eviction_of(evict_by="age"), 90, 2, 2, 16)
    expected = torch.stack(rows.keys)[:, [*range(4), *range(90 - 32, 90)]]
    assert rows.evict()[0].equal(expected.transpose(1, 2))


@on_both_backends
def test_parts_of_attention_merge_into_the_whole(target):
    for dtype, dim in ((torch.float32, 16), (target.half, 128)):
        case = make_case(target, [200], [70], 4, 2, dim, dtype=dtype)
        own = [column[:1] for column in (case.queries.first_rows, case.queries.counts)]
        request_slot, outputs = case.queries.request_slots[:1], []
        later = replace(case.kv, table=case.kv.table[:, 64 // case.kv.page_size :].contiguous())
        sinks = case.sinks() if dtype == torch.float32 else None
        attend = partial(target.kernels.attend_in_part, case.q, scale=case.scale)
        for kv, length, causal in ((case.kv, 64, False), (later, 136, True)):
            queries = Queries(*own, request_slot, target.ints([length]), longest=70)
            outputs.append(attend(kv, queries, causal=causal, sinks=sinks if causal else None))
        (before, before_sum), (after, after_sum) = outputs
        share = (before_sum - torch.logaddexp2(before_sum, after_sum)).exp2()
        assert_close(after.lerp(before, share[..., None]), case.expected(sinks=sinks), dtype)
