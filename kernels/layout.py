"""The arguments that both back ends share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gated activation: (u + 1) * g * sigmoid(1.702 * g).

    g is the gate, at most `limit`, and u is the up projection, within `limit` of zero.
    """

    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | ClampedSwiglu
FourBitKind = Literal["int4", "uint4", "nvfp4", "mxfp4"]  # `four_bit` defines them

# Sampling folds a row of logits into this many columns. Seeded output depends on the number.
SAMPLING_COLUMNS = 8192
NO_TOKEN = -1
# For a token that the model rules out. JSON has no infinity; OpenAI's API uses this too.
LEAST_LOGPROB = -9999.0
NORM_EPS = 1e-8  # a key of zeros has no direction
# Races are numbered from 0. Checking a draft must not reuse the luck that drew it.
CHECKING_RACE = 1 << 30
# The fields of a mark: all that the logits processor knows of one token in one sequence.
IN_PROMPT = 1
ENDS_ROW = 2
BIAS_SHIFT, BIAS_SLOTS = 2, 1 << 11  # its place among the sequence's biases; place 0 holds 0.0
COUNT_SHIFT = 13  # the times that it has been generated


@dataclass(frozen=True, slots=True)
class PagedKV:
    """One layer's cache. Slots past a sequence's length may hold anything, NaN included."""

    k: Tensor  # [pages, Hkv, page_size, D]
    v: Tensor  # [pages, Hkv, page_size, Dv]; may be a view of k's leading channels
    table: Tensor  # [request_slots, W] int32, the pages of each request slot's sequence in order
    # With these, k and v hold FP8 codes.
    k_scales: Tensor | None = None  # [pages, Hkv, page_size, 1] float32
    v_scales: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.k.shape[2]

    @property
    def shares_rows(self) -> bool:
        return self.v.data_ptr() == self.k.data_ptr()

    @classmethod
    def from_packed(cls, k: Tensor, v: Tensor, starts: Tensor, longest: int) -> Self:
        """View packed k, v [T, Hkv, D] as one-token pages; sequence b begins at row starts[b]."""
        table = starts[:, None] + torch.arange(longest, dtype=torch.int32, device=k.device)
        return cls(k.contiguous()[:, :, None], v.contiguous()[:, :, None], table)


@dataclass(frozen=True, slots=True)
class Queries:
    """Which packed query rows belong to which sequence. A padding entry is all zeros.

    A sequence's queries are its last `counts` tokens, whose keys are already in the cache.
    """

    first_rows: Tensor  # [B] int32, row of the sequence's first query
    counts: Tensor  # [B] int32
    request_slots: Tensor  # [B] int32, row of the page table
    kv_lens: Tensor  # [B] int32, cached tokens, the queries' own included
    longest: int  # no count is above this

    def __len__(self) -> int:
        return self.counts.shape[0]

    def __getitem__(self, some: slice) -> "Queries":
        columns = self.first_rows, self.counts, self.request_slots, self.kv_lens
        first_rows, counts, request_slots, kv_lens = (column[some] for column in columns)
        return Queries(first_rows, counts, request_slots, kv_lens, self.longest)

    @classmethod
    def without_prefix(cls, starts: Tensor, lengths: Tensor, longest: int) -> Self:
        request_slots = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
        return cls(starts, lengths, request_slots, lengths, longest)


class Tiling(NamedTuple):
    pairs: int  # (token, query head) pairs of one KV head that read a shared prefix together
    programs: int  # that work on one KV head at once


@dataclass(frozen=True, slots=True)
class PrefixWork:
    """Runs of whole pages that several tokens attend to, cut into items. All are int32.

    A member is one token's share in one run, and a part is its attention to one split of that run.
    """

    count: Tensor  # [1], of the items in use
    # [N, 6]: the first pair and one past the last, counted along the members; a request slot that
    # holds the run; its first token and one past its last; and the split's number in the run
    items: Tensor
    member_rows: Tensor  # [M], each member's query row
    member_parts: Tensor  # [M], and its part for split 0
    first_parts: Tensor  # [T]; a row's parts lie together
    part_counts: Tensor  # [T]
    parts: int  # no part's number reaches this


@dataclass(frozen=True, slots=True)
class Mask:
    """Sequence b has a row-major [count, kv_len] matrix at starts[b]; true means visible."""

    visible: Tensor  # [sum of count * kv_len] bool
    starts: Tensor  # [B] int64


BUCKET_BLOCKS = 512  # the most that are ranked together
LEAST_GROUP = 8  # of query heads that are scored together; a smaller one is padded


@dataclass(frozen=True, slots=True)
class Selection:
    """The blocks that each KV head reads. One that is not full is the last."""

    blocks: Tensor  # [B, Hkv, W] int32, a block's first cache slot over block_size
    kept: Tensor  # [B] int32, entries of `blocks` in use
    block_size: int


@dataclass(frozen=True, slots=True)
class KeyCodes:
    """A low-bit copy of the keys: key = centre + width * code, for each channel and stretch."""

    words: Tensor  # [pages, Hkv, page_size * bits / 16, D] int16, consecutive tokens' codes
    bins: Tensor  # [pages, Hkv, page_size / stretch, 2 * D] float16, widths, then first centres
    bits: int
    stretch: int  # tokens that share their bins; a multiple of the block size


@dataclass(frozen=True, slots=True)
class ScoreState:
    """What is known so far of the entries `candidates` of N sequences, some of which must go.

    Logits are in base 2. One pass over the keys fills the totals, and a second one the weights.
    """

    q: Tensor  # [N, W, Hq, D], the latest queries in any order
    scales: Tensor  # [N] float32, the factor on attention logits
    candidates: range
    pools_mean: bool  # of a group's logits; else their maximum
    peaks: Tensor  # [N, Hkv, W] float32, each query's highest logit
    masses: Tensor  # [N, Hkv, W] float32, and its sum of exponentials below that
    directions: Tensor  # [N, Hkv, D] float32, the sum of the unit keys
    attention: Tensor  # [N, Hkv, candidates] float32, the mean share that the queries give
    likeness: Tensor  # [N, Hkv, candidates] float32, the mean cosine with the other keys

    @classmethod
    def blank(
        cls, q: Tensor, scales: Tensor, kv_heads: int, candidates: range, pools_mean: bool
    ) -> Self:
        sequences, window, _, dim = q.shape
        peaks = scales.new_full((sequences, kv_heads, window), -1e30)
        totals = peaks, torch.zeros_like(peaks), scales.new_zeros(sequences, kv_heads, dim)
        weights = (scales.new_empty(sequences, kv_heads, len(candidates)) for _ in range(2))
        return cls(q, scales, candidates, pools_mean, *totals, *weights)

    def held_by(self, kv: PagedKV, first: int) -> range:
        """The candidates in pages that begin with entry `first`."""
        stop = first + kv.table.shape[1] * kv.page_size
        return range(max(self.candidates.start, first), min(self.candidates.stop, stop))


@dataclass(frozen=True, slots=True)
class Norm:
    """LayerNorm when it has a bias, RMSNorm when it has none."""

    weight: Tensor  # [width]; RMSNorm's may be float32 whatever the model's type
    bias: Tensor | None  # [width]
    eps: float
    fp8_group: int | None = None  # as `fp8.input_group`, of the products that are likely to read it


@dataclass(frozen=True, slots=True)
class Packing:
    """What a layer of 4-bit codes has beside its scales.

    Its `weight` is [out, columns / 2] uint8, with the even column in the low bits. The columns are
    the inputs, padded to whole groups. A group is 16, 32, 64 or 128 columns, and at most 32 in FP4.
    """

    kind: FourBitKind
    zeros: Tensor | None = None  # [out, groups] uint8, of uint4
    factors: Tensor | None = None  # [out] float32, of nvfp4
    order: Tensor | None = None  # [columns] int32, each one's input, if groups are not runs of them


@dataclass(frozen=True, slots=True)
class Linear:
    """In a stack of experts, every tensor has a leading dimension."""

    weight: Tensor  # [out, in]; with scales, FP8 codes, or 4-bit ones with `packing`
    bias: Tensor | None = None  # [out]
    scales: Tensor | None = None  # [out, ceil(in / group)]; float32 for FP8
    group: int = 0  # inputs that share a scale
    packing: Packing | None = None
    fp8_inputs: bool = False  # of FP8 weights: their inputs are quantised too


class Fp8Rows(NamedTuple):
    """The inputs of a layer with `fp8_inputs`."""

    codes: Tensor  # [T, in], with zeros up to a multiple of 128
    scales: Tensor  # [T, groups] float32
    group: int  # as `fp8.input_group`
    dtype: torch.dtype  # of the values that they stand for


class LowRank(NamedTuple):
    """One product's LoRA adapters. Its outputs are in equal sections, each with its own ranks."""

    down: Tensor  # [adapters, sections * rank, in]
    up: Tensor  # [adapters, rank, out]

    @property
    def sections(self) -> int:
        return self.down.shape[1] // self.up.shape[1]

    @staticmethod
    def padded(rank: int) -> int:
        """A whole number of the kernels' tiles."""
        return 16 if rank <= 16 else 32 if rank <= 32 else -(-rank // 64) * 64


@dataclass(frozen=True)
class Routing:
    """How a token's experts follow from the router's logits."""

    chosen: int
    sigmoid: bool = False  # else softmax
    # The experts form equal groups, and only the best groups' are chosen. A group counts as its
    # best expert, or with `sigmoid` as the sum of its best two.
    groups: int = 1
    kept_groups: int = 1
    normalized: bool = False  # the chosen experts' weights sum to 1, before `factor`
    factor: float = 1.0


@dataclass(frozen=True, slots=True)
class Routes:
    experts: Tensor  # [T, chosen] int32
    weights: Tensor  # [T, chosen] float32


@dataclass(frozen=True, slots=True)
class Draws:
    """How each of R rows picks its token. Equal seed and position give equal randomness."""

    temperatures: Tensor  # [R] float32; 0 is greedy
    top_ps: Tensor  # [R] float32; 1 is off
    min_ps: Tensor  # [R] float32; 0 is off
    top_ks: Tensor  # [R] int32; 0 is off
    seeds_low: Tensor  # [R] int32, half of a 64-bit seed
    seeds_high: Tensor  # [R] int32
    positions: Tensor  # [R] int32


@dataclass(frozen=True, slots=True)
class Drafts:
    """For each of R rows of logits, the token that a sparse step proposed in its place."""

    tokens: Tensor  # [R] int32
    slots: Tensor  # [R] int32, the row of `logits` that it was drawn from; 0 if there is no draft
    logits: Tensor  # [slots, V]


@dataclass(frozen=True, slots=True)
class ProcessorTables:
    """What changes the logits of the sequences in S request slots."""

    marks: Tensor  # [S, V] int32
    biases: Tensor  # [S, BIAS_SLOTS] float32
    penalties: Tensor  # [S, 3] float32: repetition, presence and frequency
    earliest_ends: Tensor  # [S] int32, the first position that may hold a token that ends the row
    allowed: Tensor  # [S, ceil(V / 32)] int32, a bit for each token, the lowest first
