"""The cache's memory: how many pages fit, and the tensors that hold them."""

from collections.abc import Iterable
from dataclasses import replace

import psutil
import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.layout import PagedKV
from ...models.batch import CacheTensor
from ...models.config import DecoderConfig
from ...models.costs import activation_bytes, widening_bytes
from ...models.decoder import Decoder
from ..config.settings import Capacity
from ..errors import SetupError
from ..scheduler.scheduler import Limits
from .attention.indexed import SCORED_QUERIES
from .attention.unpacked import unpacking_bytes
from .devices import release_memory

CPU_MEMORY_SHARE = 0.25
# For CUDA graphs, cuBLAS and the partial results of attention.
WORKSPACE_BYTES = 512 << 20
FILLED_PAGES = 256  # at a time


def entry_tensors(config: DecoderConfig, kv_cache_dtype: str) -> list[CacheTensor]:
    """The model's tensors as they are stored. FP8 has a scale for each token and head."""
    if kv_cache_dtype == "auto":
        return config.tensors
    codes = [replace(tensor, dtype=torch.uint8) for tensor in config.tensors]
    return codes + [replace(p, name=f"{p.name}_scales", width=1, dtype=torch.float) for p in codes]


def token_bytes(tensors: list[CacheTensor], dtype: torch.dtype, layers: int) -> float:
    """What a token takes in these tensors, in a model of so many layers."""
    return sum(
        (tensor.layers or layers)
        * (tensor.heads * tensor.width / tensor.tokens_per_entry)
        * (tensor.dtype or dtype).itemsize
        for tensor in tensors
    )


class Cache:
    """Each tensor is [layers, pages, heads, entries in a page, width], and starts uninitialised."""

    def __init__(
        self,
        decoder: Decoder,
        tensors: list[CacheTensor],
        pages: int,
        page_size: int,
        request_slots: int,
        width: int,
    ) -> None:
        config, device = decoder.config, decoder.device
        self.page_size = page_size
        self.tensors: dict[str, Tensor] = {
            tensor.name: torch.empty(
                tensor.layers or config.layers,
                pages + 1,
                tensor.heads,
                page_size // tensor.tokens_per_entry,
                tensor.width,
                dtype=tensor.dtype or decoder.dtype,
                device=device,
            )
            for tensor in tensors
        }
        self.table = torch.zeros(request_slots + 1, width, dtype=torch.int32, device=device)
        self.layers = self._views("k", "k" if config.latent else "v", config.value_dim)
        self.indexers = self._views("index", "index") if config.indexer else []

    def scales(self, tensor: str) -> Tensor | None:
        return self.tensors.get(f"{tensor}_scales")

    def fill_randomly(self, decoder: Decoder) -> None:
        """With no large copy: the allocator would carve something lasting out of it, and pin it."""
        for declared in decoder.config.tensors:
            tensor, scales = self.tensors[declared.name], self.scales(declared.name)
            for first in range(0, tensor.shape[1], FILLED_PAGES):
                pages = slice(first, first + FILLED_PAGES)
                values = torch.randn_like(tensor[0, pages], dtype=decoder.dtype)
                if scales is not None:
                    values, scales[:, pages] = fp8.quantize_rows(values)
                tensor[:, pages] = values

    def _views(self, keys: str, values: str, value_dim: int | None = None) -> list[PagedKV]:
        k, v = self.tensors[keys], self.tensors[values][..., :value_dim]
        scales = self.scales(keys), self.scales(values)
        return [
            PagedKV(k[at], v[at], self.table, *(None if s is None else s[at] for s in scales))
            for at in range(len(k))
        ]


def needs_unpacking(config: DecoderConfig, tensors: Iterable[str]) -> bool:
    """Whether long spans read a plain copy of the cache. With an indexer, each query picks."""
    return not config.indexer and (config.latent is not None or "k_scales" in tensors)


def _working_bytes(
    decoder: Decoder, tensors: list[CacheTensor], limits: Limits, max_len: int, most_drafts: int
) -> int:
    """What a step may hold beside the weights and the cache."""
    config, element_bytes = decoder.config, decoder.dtype.itemsize
    # Drafts keep their logits, and their check makes as many.
    copies = 2 * (most_drafts + 1) * (1 if decoder.ranks.size == 1 else 2)  # ranks join theirs
    total = copies * limits.request_slots * config.vocabulary * element_bytes
    total += limits.step_tokens * activation_bytes(decoder) + widening_bytes(decoder)
    if needs_unpacking(config, (tensor.name for tensor in tensors)):
        total += unpacking_bytes(config, max_len, element_bytes)
    if config.indexer:
        total += 3 * SCORED_QUERIES * max_len * torch.float32.itemsize
    return total + WORKSPACE_BYTES


def count_pages(
    decoder: Decoder,
    tensors: list[CacheTensor],
    page_size: int,
    capacity: Capacity,
    limits: Limits,
    max_len: int,
    most_drafts: int,
    reserved_bytes: int = 0,
) -> int:
    """The pages asked for, or else as many as fit and could ever be used."""
    page_bytes = int(token_bytes(tensors, decoder.dtype, decoder.config.layers) * page_size)
    if decoder.device.type == "cuda":
        release_memory()
        free, total = torch.cuda.mem_get_info(decoder.device)
        free -= _working_bytes(decoder, tensors, limits, max_len, most_drafts) + reserved_bytes
        usable = free - (1 - capacity.gpu_memory_utilization) * total
    else:
        free = psutil.virtual_memory().available // decoder.ranks.size
        usable = free * CPU_MEMORY_SHARE

    if capacity.kv_cache_tokens:
        pages = -(-capacity.kv_cache_tokens // page_size)
        if pages * page_bytes > free:
            raise SetupError(
                f"a cache of {capacity.kv_cache_tokens:,} tokens does not fit in memory; "
                f"lower --kv-cache-tokens to {max(free, 0) // page_bytes * page_size:,} or less"
            )
        return pages
    if usable < page_bytes:
        raise SetupError(
            "the weights leave no memory for the cache; raise --gpu-memory-utilization, lower "
            "--max-num-batched-tokens or --max-num-seqs, or use a smaller model"
        )
    pages = min(int(usable // page_bytes), limits.request_slots * (-(-max_len // page_size) + 1))
    return decoder.ranks.least(pages, decoder.device)
