"""Finds the runs of pages that a step's spans share, and cuts them into work of equal size.

Rows that hold the same page at the same place have the same tokens up to there, since that is how
the prefix cache finds it. So the page tables alone tell the tree of prefixes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....kernels.layout import Tiling

Ints = NDArray[np.integer]  # of any width; they are narrowed when they are packed

MOST_LEVELS = 4  # such as a system prompt, a document, a question and its samples
SPLIT_COUNTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64])[:, None]
ITEM_TOKENS = 192  # starting an item and merging its part take as long as reading so many keys


class Runs(NamedTuple):
    """Runs of shared pages, and the spans that read each."""

    leaders: Ints  # [N], a request slot whose table has the run
    begins: Ints  # [N], in pages
    ends: Ints  # [N]
    readers: Ints  # [M], spans, those of run 0 first
    owners: Ints  # [M], the run that each reads
    covered: Ints  # [B], the first pages of each span, which its runs cover between them

    @property
    def saved_pages(self) -> int:
        return int(((self.ends - self.begins) * (np.bincount(self.owners) - 1)).sum())


class WorkList(NamedTuple):
    """The arrays of `PrefixWork`."""

    items: Ints
    member_rows: Ints
    member_parts: Ints
    part_counts: Ints


def find_runs(table: Ints, slots: Ints, limits: Ints, least: int) -> Runs | None:
    """Runs of at least `least` pages, among the first limits[b] of each table[slots[b]]."""
    covered, spans, levels, count = np.zeros_like(limits), np.arange(len(slots)), [], 0
    for _ in range(MOST_LEVELS):
        spans = spans[covered[spans] + least <= limits[spans]]
        pages = table[slots[spans], covered[spans] + least - 1]
        order = pages.argsort(kind="stable")
        is_repeat = np.diff(pages[order], prepend=-1) == 0
        is_shared = is_repeat | np.roll(is_repeat, -1)
        if not is_shared.any():
            break
        spans, is_leader = spans[order][is_shared], ~is_repeat[is_shared]
        owners, leaders = is_leader.cumsum() - 1, spans[is_leader]
        theirs = leaders[owners]
        most = np.minimum(limits[spans], limits[theirs])
        common = _common_pages(table, slots[spans], slots[theirs], covered[spans] + least, most)
        ends = np.minimum.reduceat(common, is_leader.nonzero()[0])
        levels.append((slots[leaders], covered[leaders], ends, spans, count + owners))
        covered[spans], count = ends[owners], count + len(leaders)
    if not levels:
        return None
    leaders, begins, ends, readers, owners = map(np.concatenate, zip(*levels, strict=True))
    return Runs(leaders, begins, ends, readers, owners, covered)


def list_work(
    runs: Runs,
    first_rows: Ints,
    counts: Ints,
    tokens: int,
    group: int,
    page_size: int,
    tiling: Tiling,
    most_parts: int,
) -> WorkList:
    """For spans of `counts` tokens from `first_rows`, in a step of so many `tokens`."""
    member_rows = _ranges(first_rows[runs.readers], counts[runs.readers])
    owners = runs.owners.repeat(counts[runs.readers])
    members, lengths = np.bincount(owners), runs.ends - runs.begins
    tiles = -(-members * group // tiling.pairs)
    splits = _split_counts(lengths * page_size, members, tiles, tiling.programs, most_parts)
    splits = np.minimum(splits, lengths)

    by_row, member_parts = member_rows.argsort(kind="stable"), np.empty_like(member_rows)
    own_parts = splits[owners]
    member_parts[by_row] = own_parts[by_row].cumsum() - own_parts[by_row]
    part_counts = np.bincount(member_rows, own_parts, minlength=tokens).astype(np.int32)

    # The tiles of one split are neighbours, so they run at once and share its keys in L2.
    run = np.arange(len(tiles)).repeat(tiles * splits)
    split, tile = np.divmod(_ranges(np.zeros_like(tiles), tiles * splits), tiles[run])
    end_pairs = members.cumsum() * group
    first_pair = (end_pairs - members * group)[run] + tile * tiling.pairs
    end_pair = np.minimum(first_pair + tiling.pairs, end_pairs[run])
    begin, end = (runs.begins[run] + lengths[run] * n // splits[run] for n in (split, split + 1))
    columns = first_pair, end_pair, runs.leaders[run], begin * page_size, end * page_size, split
    longest_first = (begin - end).argsort(kind="stable") if len(tiles) > 1 else slice(None)
    return WorkList(np.stack(columns, 1)[longest_first], member_rows, member_parts, part_counts)


def _common_pages(table: Ints, slots: Ints, others: Ints, least: Ints, most: Ints) -> Ints:
    """How many first pages each slot has in common with the other, known to be within bounds."""
    while (least < most).any():
        middle = (least + most + 1) // 2
        is_same = table[slots, middle - 1] == table[others, middle - 1]
        least, most = np.where(is_same, middle, least), np.where(is_same, most, middle - 1)
    return least


def _split_counts(
    lengths: Ints, members: Ints, tiles: Ints, programs: int, most_parts: int
) -> Ints:
    """For each run, so that the last program is done soonest."""
    longest = -(-lengths.max() // SPLIT_COUNTS)
    splits = -(-lengths // longest)  # [choices, N]
    costs = -(-(splits @ tiles) // programs) * (longest[:, 0] + ITEM_TOKENS)
    return splits[np.where(splits @ members <= most_parts, costs, np.inf).argmin()]


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """range(start, start + count) for each, end to end."""
    return np.arange(counts.sum(), dtype=np.int32) + (starts + counts - counts.cumsum()).repeat(
        counts
    )
