"""Tensor parallelism: a rank's share of the weights, and the collectives that join the shares.

Products are split as in Megatron-LM (Shoeybi et al., 2019): the first of a pair by its outputs and
the second by its inputs, so that one sum over the ranks ends each pair.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp


class Ranks:
    """The ranks of one model, as one of them sees them. All make the same calls in one order."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        """group: a gloo or NCCL process group, unless there is one rank"""
        self.rank, self.size, self.group = rank, size, group

    def share(self, total: int, unit: int = 1) -> range:
        """Of a width, in whole units if every rank can have one."""
        unit = unit if total >= unit * self.size else 1
        units = -(-total // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, total))

    def heads(self, heads: int, width: int) -> range:
        """The channels of this rank's heads. If they are too few, neighbours have the same one."""
        first = heads * self.rank // self.size
        return range(first * width, (first + max(1, heads // self.size)) * width)

    def summed(self, parts: Tensor, dtype: torch.dtype) -> Tensor:
        """From this rank's parts [S, T, width], parts whose sum is that of all ranks'."""
        if self.size == 1:
            return parts
        own = parts if len(parts) == 1 else parts.sum(0, keepdim=True)
        return self._reduced(own.to(dtype), ReduceOp.SUM)

    def most(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else self._reduced(values.contiguous(), ReduceOp.MAX)

    def least(self, value: int, device: torch.device) -> int:
        return -int(self.most(torch.tensor([-value], device=device)))

    def joined(self, own: Tensor, dim: int, copies: int | None = None) -> Tensor:
        """The ranks' tensors side by side: of all, or of this one's run of `copies` neighbours."""
        copies, dim = copies or self.size, dim % own.ndim
        if copies == 1:
            return own
        every = own.new_empty(self.size, *own.shape)
        self.group._allgather_base(every.view(-1), own.contiguous().view(-1)).wait()
        first = self.rank // copies * copies
        return every[first : first + copies].movedim(0, dim).flatten(dim, dim + 1).contiguous()

    def broadcast(self, values: Tensor) -> None:
        """Overwrite a contiguous tensor with rank 0's. As bytes, since gloo has no FP8."""
        self.group.broadcast(values.view(-1).view(torch.uint8), 0).wait()

    def _reduced(self, values: Tensor, operation: Any) -> Tensor:
        self.group.allreduce([values], operation).wait()  # on a GPU, only the stream waits
        return values


ALONE = Ranks()
