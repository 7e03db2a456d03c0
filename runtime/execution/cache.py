"""The cache's memory: how many pages fit, and the tensors that hold them."""

from collections.abc import Iterable
from dataclasses import replace

import psutil
import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.layout import PagedKV
from ...models.batch import Plane
from ...models.config import DecoderConfig
from ...models.costs import activation_bytes, widening_bytes
from ...models.decoder import Decoder
from ..devices import release_memory
from ..errors import SetupError
from ..planning.scheduler import Limits
from ..settings import Capacity
from .indexing import SCORED_QUERIES
from .unpacking import unpacking_bytes

CPU_MEMORY_SHARE = 0.25
# For CUDA graphs, cuBLAS and the partial results of attention.
WORKSPACE_BYTES = 512 << 20
FILLED_PAGES = 256  # at a time


def entry_planes(config: DecoderConfig, kv_cache_dtype: str) -> list[Plane]:
    """The model's planes as they are stored. FP8 has a scale for each token and head."""
    if kv_cache_dtype == "auto":
        return config.planes
    codes = [replace(plane, dtype=torch.uint8) for plane in config.planes]
    return codes + [replace(p, name=f"{p.name}_scales", width=1, dtype=torch.float) for p in codes]


def token_bytes(planes: list[Plane], dtype: torch.dtype, layers: int) -> float:
    """What a token takes in these planes, in a model of so many layers."""
    return sum(
        (plane.layers or layers)
        * (plane.heads * plane.width / plane.tokens_per_entry)
        * (plane.dtype or dtype).itemsize
        for plane in planes
    )


class Cache:
    """Each plane is [layers, pages, heads, entries in a page, width], and starts uninitialised."""

    def __init__(
        self,
        decoder: Decoder,
        planes: list[Plane],
        pages: int,
        page_size: int,
        seats: int,
        width: int,
    ) -> None:
        config, device = decoder.config, decoder.device
        self.page_size = page_size
        self.planes: dict[str, Tensor] = {
            plane.name: torch.empty(
                plane.layers or config.layers,
                pages + 1,
                plane.heads,
                page_size // plane.tokens_per_entry,
                plane.width,
                dtype=plane.dtype or decoder.dtype,
                device=device,
            )
            for plane in planes
        }
        self.table = torch.zeros(seats + 1, width, dtype=torch.int32, device=device)
        self.layers = self._views("k", "k" if config.latent else "v", config.value_dim)
        self.indexers = self._views("index", "index") if config.indexer else []

    def scales(self, plane: str) -> Tensor | None:
        return self.planes.get(f"{plane}_scales")

    def fill_randomly(self, decoder: Decoder) -> None:
        """With no large copy: the allocator would carve something lasting out of it, and pin it."""
        for declared in decoder.config.planes:
            plane, scales = self.planes[declared.name], self.scales(declared.name)
            for first in range(0, plane.shape[1], FILLED_PAGES):
                pages = slice(first, first + FILLED_PAGES)
                values = torch.randn_like(plane[0, pages], dtype=decoder.dtype)
                if scales is not None:
                    values, scales[:, pages] = fp8.quantize_rows(values)
                plane[:, pages] = values

    def _views(self, keys: str, values: str, value_dim: int | None = None) -> list[PagedKV]:
        k, v = self.planes[keys], self.planes[values][..., :value_dim]
        scales = self.scales(keys), self.scales(values)
        return [
            PagedKV(k[at], v[at], self.table, *(None if s is None else s[at] for s in scales))
            for at in range(len(k))
        ]


def needs_unpacking(config: DecoderConfig, planes: Iterable[str]) -> bool:
    """Whether long spans read a plain copy of the cache. With an indexer, each query picks."""
    return not config.indexer and (config.latent is not None or "k_scales" in planes)


def _working_bytes(
    decoder: Decoder, planes: list[Plane], limits: Limits, max_len: int, most_drafts: int
) -> int:
    """What a step may hold beside the weights and the cache."""
    config, element_bytes = decoder.config, decoder.dtype.itemsize
    # Drafts keep their logits, and their check makes as many.
    copies = 2 * (most_drafts + 1) * (1 if decoder.ranks.size == 1 else 2)  # ranks join theirs
    total = copies * limits.seats * config.vocabulary * element_bytes
    total += limits.step_tokens * activation_bytes(decoder) + widening_bytes(decoder)
    if needs_unpacking(config, (plane.name for plane in planes)):
        total += unpacking_bytes(config, max_len, element_bytes)
    if config.indexer:
        total += 3 * SCORED_QUERIES * max_len * torch.float32.itemsize
    return total + WORKSPACE_BYTES


def count_pages(
    decoder: Decoder,
    planes: list[Plane],
    page_size: int,
    capacity: Capacity,
    limits: Limits,
    max_len: int,
    most_drafts: int,
    reserved_bytes: int = 0,
) -> int:
    """The pages asked for, or else as many as fit and could ever be used."""
    page_bytes = int(token_bytes(planes, decoder.dtype, decoder.config.layers) * page_size)
    if decoder.device.type == "cuda":
        release_memory()
        free, total = torch.cuda.mem_get_info(decoder.device)
        free -= _working_bytes(decoder, planes, limits, max_len, most_drafts) + reserved_bytes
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
    pages = min(int(usable // page_bytes), limits.seats * (-(-max_len // page_size) + 1))
    return decoder.ranks.least(pages, decoder.device)
