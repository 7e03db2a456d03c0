"""A token's logprob and the likeliest tokens', in one pass over the logits.

A row is folded into columns, and each keeps its best logit. The likeliest token is the best of
some column, so finding the next one takes only that column's few logits again.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...layout import LEAST_LOGPROB
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, launch, power_of_two

COLUMNS = 4096
LEAST = tl.constexpr(LEAST_LOGPROB)
FLOOR = tl.constexpr(-1e30)  # keeps a column of ruled-out tokens from making NaN


def report_logprobs(logits: Tensor, tokens: Tensor, top: int, out: Tensor) -> None:
    """Write each row's report: its token's logprob, then `top` pairs of a logprob and an id.

    logits: [R, V], each row contiguous
    tokens: [R] int32; one that is not below V, or is negative, gets LEAST_LOGPROB
    out:    [R, at least 1 + 2 * top] float32; of equal logits, either may come first
    """
    rows, vocabulary = logits.shape
    columns = min(COLUMNS, power_of_two(vocabulary))
    launch(
        _report, (rows,), card_of(logits.device),
        logits, logits.stride(0), tokens, top, out, out.stride(0),
        VOCABULARY=vocabulary, COLUMNS=columns, DEPTH=power_of_two(ceil_div(vocabulary, columns)),
        num_warps=16, num_stages=3,
    )  # fmt: skip


@triton.jit(do_not_specialize=["top"])
def _report(
    logits: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    top: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    logits, out = logits + row * stride, out + row * out_stride
    best, mass = tl.full([COLUMNS], FLOOR, tl.float32), tl.zeros([COLUMNS], tl.float32)
    await_inputs()
    for start in tl.range(0, VOCABULARY, COLUMNS, loop_unroll_factor=4):
        x = tl.load(logits + start + columns, start + columns < VOCABULARY, float("-inf"))
        ratio = tl.exp2(-tl.abs(x - best) * LOG2_E)  # of the smaller to the larger
        mass = tl.where(x > best, mass * ratio + 1.0, mass + ratio)
        best = tl.maximum(best, x)
    peak = tl.max(best, 0)
    log_sum = peak + tl.log(tl.sum(mass * tl.exp2((best - peak) * LOG2_E), 0))

    token = tl.load(tokens + row)
    chosen = tl.load(logits + token, (token >= 0) & (token < VOCABULARY), float("-inf"))
    tl.store(out, tl.maximum(chosen - log_sum, LEAST))
    last_value, last_id = float("inf"), -1
    for place in range(top):
        value, column = tl.max(best, 0, return_indices=True)
        ids = column + tl.arange(0, DEPTH) * COLUMNS
        x = tl.maximum(tl.load(logits + ids, ids < VOCABULARY, FLOOR).to(tl.float32), FLOOR)
        # Equal logits are taken by column, and within one by id.
        is_again = (value == last_value) & (column == last_id % COLUMNS)
        is_left = (x == value) & (ids < VOCABULARY) & (ids > tl.where(is_again, last_id, -1))
        last_value, last_id = value, tl.min(tl.where(is_left, ids, VOCABULARY - 1), 0)
        is_left = (ids < VOCABULARY) & ((x < value) | (is_left & (ids > last_id)))
        best = tl.where(columns == column, tl.max(tl.where(is_left, x, float("-inf")), 0), best)
        tl.store(out + 1 + 2 * place, tl.maximum(value - log_sum, LEAST))
        tl.store(out + 2 + 2 * place, last_id.to(tl.float32))
