"""Which of a prompt's tokens are prefilled sparsely, and where a chunk of them may end.

Queries choose their keys together, in blocks that are numbered from the prompt's start. No chunk
cuts such a block, so a step's token budget changes no result.
"""

from typing import NamedTuple

from .plan import Span


class SparsePrefill(NamedTuple):
    shortest: int  # prompt
    block: int  # tokens; a page is whole blocks

    def sparse_tokens(self, prompt: int) -> int:
        """The first ones. At least a block at the end reads everything: a question is there."""
        return max(prompt // self.block - 1, 0) * self.block if prompt >= self.shortest else 0

    def cut(self, span: Span, sparse_tokens: int) -> Span:
        """It may leave nothing."""
        if span.start + span.length >= sparse_tokens:
            return span
        return span._replace(length=span.length - span.length % self.block)

    def pairs(self, start: int, end: int) -> int:
        """Of a query and a key that it may choose, for the blocks between these positions."""
        return (end - start) * (start + end + self.block) // 2
