"""Rectified sparse decoding of one row, written plainly from docs/sparse-decoding.md.

It shares no code with the product. The layers are transformers', and only attention and its cache
are here, so it serves any family whose layers call transformers' attention interface.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise, product

import torch
import transformers


@dataclass(frozen=True)
class Method:
    """The settings, named as their flags are. The defaults are the manual's for `--sparse`."""

    selector: str = "lowbit"
    sparse_ratio: float = 0.1
    block_size: int = 16
    min_blocks: int = 64
    local_blocks: int = 2
    sink_blocks: int = 1
    rectify_every: int = 32
    rectify_newest: bool = False
    sparse_from: int = 2048
    key_bits: int = 2
    scale_tokens: int = 64
    bucket_blocks: int = 512  # no flag sets it


RESA = Method("minmax", min_blocks=16, local_blocks=1, sink_blocks=0, sparse_from=0)
FINE = Method("buckets", 0.066, block_size=4, min_blocks=176, local_blocks=4, rectify_newest=True)


def minmax_scores(q, keys, method):
    """[blocks], from a KV head's scaled queries [G, D] and its keys [T, D]."""
    mean, blocks = q.mean(0), keys.split(method.block_size)
    low, high = torch.stack([b.amin(0) for b in blocks]), torch.stack([b.amax(0) for b in blocks])
    return torch.maximum(mean * low, mean * high).sum(1)


def estimated_logits(q, keys, method):
    """[G, T], from the low-bit copy, and from the true keys of the sink and local blocks."""
    size, levels = method.block_size, 2**method.key_bits
    newest = (len(keys) - 1) // size  # the block being written has no part in the copy
    copy = []
    for stretch in keys[: newest * size].split(max(method.scale_tokens, size)):
        low = stretch.amin(0)
        width = (stretch.amax(0) - low) / levels
        bins = ((stretch - low) / width).floor().clamp(max=levels - 1)
        copy.append((low + width / 2).half() + bins * width.half())  # stored in 16 bits
    first, last = method.sink_blocks * size, (newest + 1 - method.local_blocks) * size
    return q @ torch.cat([keys[:first], torch.cat(copy)[first:last], keys[last:]]).T


def lowbit_scores(q, keys, method):
    """[blocks]: the logarithm of each one's estimated share of the group's attention."""
    shares = estimated_logits(q, keys, method).softmax(1).sum(0)
    return torch.stack([block.sum() for block in shares.split(method.block_size)]).log()


def bucket_scores(logits, bucket, size):
    """By block, the logarithm of its share of the attention that goes to its bucket."""
    tokens = [block * size + token for block in bucket for token in range(size)]
    shares = logits[:, tokens].softmax(1).sum(0).view(-1, size).sum(1)
    return dict(zip(bucket, shares.log().tolist(), strict=True))


def buckets_of(blocks, room, most, dealt):
    """Each bucket's blocks, `dealt` at a time from the row's start, and how many are read."""
    buckets = [[] for _ in range(math.ceil((blocks[-1] + 1) / most))]
    for block in blocks:
        buckets[block // dealt % len(buckets)].append(block)
    ends = [room * count // len(blocks) for count in accumulate(map(len, buckets))]
    return zip(buckets, (end - start for start, end in pairwise([0, *ends])), strict=True)


def contests(q, keys, method, blocks, room):
    """The scores, by block, of each set of blocks that are ranked together, and its quota."""
    if method.selector != "buckets":
        scores = {"minmax": minmax_scores, "lowbit": lowbit_scores}[method.selector]
        return [(dict(zip(blocks, scores(q, keys, method)[blocks].tolist(), strict=True)), room)]
    logits, size = estimated_logits(q, keys, method), method.block_size
    buckets = buckets_of(blocks, room, method.bucket_blocks, max(method.scale_tokens // size, 1))
    return [(bucket_scores(logits, bucket, size), quota) for bucket, quota in buckets]


class SparseOracle:
    def __init__(self, folder, method, tie=0.0):
        """tie: blocks whose scores are closer than this, in nats, may be ranked either way"""
        self.method, self._tie = method, tie
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="sparse_oracle"
        )
        self._cache = {}  # by layer: keys and values, each [Hkv, T, D]
        self.blocks_seen = self.blocks_read = 0  # by sparse steps

    def follow(self, prompt, output, fits=lambda step, logprobs: True):
        """The logprobs [len(output), V] that each token of the output was drawn from.

        Where blocks tie, the first ranking whose logprobs `fits` is taken, or else the plain one.
        """
        rows, every = [self._feed(prompt, 0)], self.method.rectify_every
        for fed, token in enumerate(output[:-1]):
            position = len(prompt) + fed
            if every and self.method.rectify_newest and (fed + 1) % every == 0:
                rows.append(self._feed(output[fed + 1 - every : fed + 1], position + 1 - every))
                continue
            if every and fed and fed % every == 0:
                self._feed(output[fed - every : fed], position - every)
            if position + 1 < self.method.sparse_from:
                rows.append(self._feed([token], position))
                continue
            fitting = (row for row in self._rankings(token, position, {}) if fits(fed + 1, row))
            row = next(fitting, None)
            rows.append(self._feed([token], position, {}) if row is None else row)
        return torch.stack(rows)

    def _rankings(self, token, position, swaps):
        """The logprobs of a sparse step, for each way of breaking its ties."""
        yield self._feed([token], position, swaps)
        for head, swap in [tie for tie in self._ties if tie[0] > max(swaps, default=())]:
            yield from self._rankings(token, position, swaps | {head: swap})

    @torch.no_grad()
    def _feed(self, tokens, start, swaps=None):
        """Overwrites the cache from `start`, and returns the last token's logprobs.

        swaps: None for a dense pass; else from (layer, KV head) to a block to drop and one to add
        """
        self._start, self._swaps, self._ties = start, swaps, []
        positions = torch.arange(start, start + len(tokens))[None]
        inputs = {"input_ids": torch.tensor([tokens]), "position_ids": positions}
        return self._model(**inputs, use_cache=False, oracle=self).logits[0, -1].log_softmax(0)

    def attend(self, layer, q, k, v, window, cap):
        """[H, N, D], from scaled queries [H, N, D] and new keys and values [Hkv, N, D]."""
        if self._start:
            old_k, old_v = (x[:, : self._start] for x in self._cache[layer])
            k, v = torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)
        self._cache[layer] = k, v
        places = torch.arange(k.shape[1])
        ages = places[self._start :, None] - places  # [N, T]
        outputs = []
        for head, group in enumerate(q.chunk(len(k))):
            visible = (ages >= 0) & (ages < (window or math.inf))
            if self._swaps is not None and not window:
                blocks = self._choose((layer, head), group[:, 0], k[head])
                visible &= torch.isin(places // self.method.block_size, torch.tensor(blocks))
            logits = group @ k[head].T
            logits = cap * (logits / cap).tanh() if cap else logits
            outputs.append(logits.masked_fill(~visible, -math.inf).softmax(2) @ v[head])
        return torch.cat(outputs)

    def _choose(self, head, q, keys):
        method = self.method
        blocks = range(math.ceil(len(keys) / method.block_size))
        count = max(math.ceil(len(blocks) * Fraction(str(method.sparse_ratio))), method.min_blocks)
        forced = {*blocks[: method.sink_blocks], *blocks[-method.local_blocks :]}
        if max(count, len(forced)) >= len(blocks):
            return list(blocks)
        others, room, best = sorted(set(blocks) - forced), max(count - len(forced), 0), []
        for scores, quota in contests(q, keys, method, others, room):
            ranked = sorted(scores, key=scores.get, reverse=True)
            best += ranked[:quota]
            pairs = product(ranked[:quota], ranked[quota:])
            self._ties += [(head, (a, b)) for a, b in pairs if scores[a] - scores[b] < self._tie]
        self.blocks_seen += len(blocks)
        self.blocks_read += len(forced) + room
        return list(forced | set(best) ^ set(self._swaps.get(head, ())))


def _attention(module, q, k, v, mask, *, oracle, scaling, sliding_window=None, softcap=None, **_):
    out = oracle.attend(module.layer_idx, q[0] * scaling, k[0], v[0], sliding_window, softcap)
    return out.transpose(0, 1)[None], None


transformers.AttentionInterface.register("sparse_oracle", _attention)
