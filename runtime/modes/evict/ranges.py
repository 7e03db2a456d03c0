"""Which slots of a sequence's cache hold which of its tokens, once some have been evicted."""

from typing import NamedTuple


class Chunk(NamedTuple):
    tokens: range  # places in the text
    slots: range  # fewer than the tokens after an eviction, in which each head chose its own


class ChunkRanges:
    """Chunks in order, with no gap in either range. After FlowCache's range tracker."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.seen = 0  # where the last chunk's tokens end
        self.free = 0  # and its slots

    @property
    def evicted(self) -> int:
        """A token of the last chunk has the slot of its position less this."""
        return self.seen - self.free

    def register(self, tokens: int, capacity: int) -> None:
        """Give the next `tokens` a slot each."""
        if self.free + tokens > capacity:
            raise ValueError(f"{tokens} tokens do not fit behind {self.free} in {capacity} slots")
        self._append(tokens, tokens)

    def compact(self, candidates: range, survivors: int) -> None:
        """Merge the chunks in these slots into one, and close the gap behind it.

        Heads keep different tokens, so only the merged chunk has a length that holds for all.
        """
        if not 0 <= survivors <= len(candidates):
            raise ValueError(f"{survivors} cannot survive of {len(candidates)}")
        first, stop = self._position(candidates.start), self._position(candidates.stop)
        first = first if candidates.start else 0  # a chunk with no slots may come before slot 0
        sizes = [(first, candidates.start), (stop - first, survivors)]
        sizes.append((self.seen - stop, self.free - candidates.stop))
        self.chunks, self.seen, self.free = [], 0, 0
        for tokens, slots in sizes:
            if tokens:
                self._append(tokens, slots)

    def _position(self, slot: int) -> int:
        """Of the token in a slot, which must be the same in every head."""
        if slot == self.free:
            return self.seen
        for tokens, slots in self.chunks:
            if slot in slots and (slot == slots.start or len(slots) == len(tokens)):
                return tokens[slot - slots.start]
        raise ValueError(f"slot {slot} holds no one token")

    def _append(self, tokens: int, slots: int) -> None:
        seen, free = self.seen + tokens, self.free + slots
        self.chunks.append(Chunk(range(self.seen, seen), range(self.free, free)))
        self.seen, self.free = seen, free
