"""How much of each prompt another row has already paid for."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Row(NamedTuple):
    prompt: int
    steps: int  # of decoding
    shared: int = 0  # the prompt's first tokens, which a row of at least as many steps has too


def share_prefixes(prompts: Sequence[Sequence[int]], steps: Sequence[int]) -> list[Row]:
    """Each token of the prompts' prefix tree is left to one row: the longest to decode over it."""
    tokens = [np.array(prompt, np.int32) for prompt in prompts]
    # In sorted order, a prompt's longest match is with a neighbour. Rows leave that list from the
    # fewest steps to the most, each sharing what it has in common with those that stay.
    order = sorted(range(len(tokens)), key=lambda row: tokens[row].tobytes())
    after: dict[int | None, int | None] = dict(pairwise([None, *order, None]))
    before = {right: left for left, right in after.items()}
    common: dict[int | None, int] = {None: 0, order[0]: 0}  # with the row before
    common |= {right: _common(tokens[left], tokens[right]) for left, right in pairwise(order)}
    rows = {}
    for row in sorted(order, key=lambda row: steps[row]):
        left, right = before[row], after[row]
        rows[row] = Row(len(tokens[row]), steps[row], max(common[row], common[right]))
        after[left], before[right] = right, left
        common[right] = min(common[row], common[right])
    return [rows[row] for row in range(len(rows))]


def _common(left: NDArray[np.int32], right: NDArray[np.int32]) -> int:
    length = min(len(left), len(right))
    return int(np.append(left[:length] != right[:length], True).argmax())
