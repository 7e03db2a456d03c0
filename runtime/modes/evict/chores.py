"""What the budget's scheduler asks of its back end. Pages are listed by cache group."""

from typing import NamedTuple


class Offload(NamedTuple):
    """A chunk of a prompt that outgrows the cache is copied to the host."""

    first: int  # its first position
    pages: dict[int, list[int]]


class Compaction(NamedTuple):
    """An eviction: a sequence's survivors are packed into pages that are its alone."""

    slot: int
    entries: int  # to choose from
    from_host: bool  # else they are in `pages`
    pages: dict[int, list[int]]
    new_pages: dict[int, list[int]]


class OverHost(NamedTuple):
    """A span's earlier entries are on the host."""

    span: int  # its place in the plan
