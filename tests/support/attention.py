"""Slow, evidently right attention in float32, and hostile caches to compare it on."""

import itertools
from dataclasses import dataclass

import torch

from sparsegen.kernels.layout import PagedKV, Queries


def attention(q, k, v, visible, scale, cap=None, sinks=None):
    """q [E, Hq, D] over k [L, Hkv, D] and v [L, Hkv, Dv], where visible [E, L] allows."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
    chunks = []
    for rows, allowed in zip(q.float().split(128), visible.split(128), strict=True):
        logits = torch.einsum("ehd,lhd->hel", rows, k) * scale
        logits = cap * (logits / cap).tanh() if cap else logits
        logits = logits.masked_fill(~allowed, -torch.inf)
        weights = logits.softmax(-1).nan_to_num(0)
        if sinks is not None:  # the keys keep sum / (sum + exp(sink)) of the attention
            weights *= (logits.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        chunks.append(torch.einsum("hel,lhd->ehd", weights, v))
    return torch.cat(chunks)


def visibility(count, length, device, causal=True, window=None):
    places = torch.arange(length, device=device)
    behind = places[length - count :, None] - places
    visible = behind >= 0 if causal or window else torch.ones_like(behind, dtype=torch.bool)
    return visible & (behind < window) if window else visible


@dataclass
class Case:
    """Sequences in shuffled order, with NaN in every unused cache slot and a padding entry."""

    q: torch.Tensor
    keys: list
    values: list
    counts: list
    kv: PagedKV
    queries: Queries

    @property
    def scale(self):
        return self.q.shape[2] ** -0.5

    def sinks(self):
        """From negligible to dominant. Most weigh about as much as a row's keys together."""
        return torch.linspace(2, 8, self.q.shape[1], device=self.q.device)

    def blank_output(self):
        return self.q.new_full((*self.q.shape[:2], self.kv.v.shape[3]), torch.nan)

    def run(self, op, *args, scale=None, **options):
        out = self.blank_output()
        op(self.q, self.kv, self.queries, out, scale or self.scale, *args, **options)
        return out.float()

    def expected(self, masks=None, scale=None, cap=None, sinks=None, **options):
        outputs = []
        for index, q in enumerate(self.q.split(self.counts)):
            k, v = self.keys[index], self.values[index]
            visible = visibility(len(q), len(k), q.device, **options)
            if masks:
                visible = visible & masks[index]
            outputs.append(attention(q, k, v, visible, scale or self.scale, cap, sinks))
        return torch.cat(outputs)


def make_case(
    target, lengths, counts, heads, kv_heads, dim, value_dim=None, *,
    dtype=torch.float32, page_size=None, mean=0.0, std=1.0, first_page=0, edit=None,
):  # fmt: skip
    """A `value_dim` below `dim` makes the values a view of the keys, as latent attention has."""
    page_size = page_size or (64 if target.device == "cuda" else 16)
    is_latent = value_dim not in (None, dim)

    def normal(*shape):
        return (target.randn(*shape) * std + mean).to(dtype)

    q = normal(sum(counts), heads, dim)
    keys = [normal(length, kv_heads, dim) for length in lengths]
    values = [k[..., :value_dim] if is_latent else normal(*k.shape) for k in keys]
    if edit:
        edit(q, keys)

    needed = [-(-length // page_size) for length in lengths]
    shape = (first_page + sum(needed) + 2, kv_heads, page_size, dim)
    k = torch.full(shape, torch.nan, dtype=dtype, device=target.device)
    v = k[..., :value_dim] if is_latent else k.clone()
    pages = (torch.randperm(sum(needed)) + first_page + 1).split(needed)
    request_slots = (torch.randperm(len(lengths)) + 1).tolist()
    table = torch.zeros(len(lengths) + 1, max(needed) + 1, dtype=torch.int32)
    for request_slot, own, own_keys, own_values in zip(
        request_slots, pages, keys, values, strict=True
    ):
        table[request_slot, : len(own)] = own
        tokens = torch.arange(len(own_keys))
        k[own[tokens // page_size], :, tokens % page_size] = own_keys
        v[own[tokens // page_size], :, tokens % page_size] = own_values

    first_rows = [0, *itertools.accumulate(counts)][:-1]
    columns = (target.ints([*column, 0]) for column in (first_rows, counts, request_slots, lengths))
    kv = PagedKV(k, v, table.to(target.device))
    return Case(q, keys, values, list(counts), kv, Queries(*columns, longest=max(counts)))


def assert_close(actual, expected, dtype=torch.float32):
    atol = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(actual.float(), expected.float(), atol=atol, rtol=atol / 2)
