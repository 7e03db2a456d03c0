"""What a layer keeps of a sequence."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class CacheTensor:
    """One kind of entry: keys, values, their scales, or summaries of them."""

    name: str
    heads: int
    width: int
    tokens_per_entry: int = 1
    dtype: torch.dtype | None = None  # None: the model's

    def token_bytes(self, model_dtype: torch.dtype) -> float:
        itemsize = (self.dtype or model_dtype).itemsize
        return self.heads * self.width * itemsize / self.tokens_per_entry


@dataclass(frozen=True)
class CacheSpec:
    """All of a layer's tensors are indexed by the same page id. The first holds the keys, "k".

    A recurrent layer has no tensors, and a window of 1: all that it knows of the past is a state.
    """

    tensors: tuple[CacheTensor, ...]
    value_dim: int  # with no tensor "v", the values are so many leading channels of the keys
    window: int | None = None  # the latest tokens that a query sees; None for all
    state: tuple[int, ...] = ()  # the float32 values in each of its contiguous pieces
    lender: int | None = None  # an earlier layer whose tensors it reads, having none of its own

    @property
    def state_bytes(self) -> int:
        return sum(self.state) * torch.float32.itemsize

    @property
    def keys(self) -> CacheTensor:
        return self.tensors[0]

    def token_bytes(self, model_dtype: torch.dtype) -> float:
        return sum(tensor.token_bytes(model_dtype) for tensor in self.tensors)

    def stored_as(self, kv_cache_dtype: str) -> "CacheSpec":
        """FP8 has a scale for each token and head."""
        if kv_cache_dtype == "auto":
            return self
        codes = [replace(tensor, dtype=torch.uint8) for tensor in self.tensors]
        scales = [replace(t, name=f"{t.name}_scales", width=1, dtype=torch.float32) for t in codes]
        return replace(self, tensors=(*codes, *scales))
