"""How many pages fit beside the weights and a step's working memory."""

import psutil
import torch

from ...models.costs import activation_bytes, held_bytes, unpacked_weight_bytes
from ...models.decoder import Decoder
from ..config.settings import Capacity
from ..errors import SetupError
from ..scheduler.scheduler import Limits
from .cache_layout import CacheLayout
from .devices import release_memory

CPU_MEMORY_SHARE = 0.25
# For CUDA graphs, cuBLAS and the partial results of attention.
WORKSPACE_BYTES = 512 << 20
# Of the card, left free whatever others have taken, unless the engine's own share is larger still.
HEADROOM = 0.06


def working_bytes(decoder: Decoder, limits: Limits, most_drafts: int) -> int:
    """What a step may hold, apart from what its attention back ends do."""
    # Drafts keep their logits, and their check makes as many.
    copies = 2 * (most_drafts + 1) * (1 if decoder.ranks.size == 1 else 2)  # ranks join theirs
    logits = copies * limits.max_seqs * decoder.config.vocabulary * decoder.dtype.itemsize
    activations = limits.step_tokens * activation_bytes(decoder)
    return logits + activations + unpacked_weight_bytes(decoder) + WORKSPACE_BYTES


def card_share(free: float, total: float, held: float, utilization: float) -> float:
    """The bytes that an engine may add to those that it holds. Each engine has its own share."""
    return min(utilization * total - held, free - min(1 - utilization, HEADROOM) * total)


def count_pages(
    decoder: Decoder, layout: CacheLayout, capacity: Capacity, reserved_bytes: int, most_pages: int
) -> int:
    """The pages asked for, or else as many as fit, up to the most that could ever be used."""
    if decoder.device.type == "cuda":
        release_memory()
        free, total = torch.cuda.mem_get_info(decoder.device)
        usable = card_share(free, total, held_bytes(decoder), capacity.gpu_memory_utilization)
        free, usable = free - reserved_bytes, usable - reserved_bytes
    else:
        free = psutil.virtual_memory().available // decoder.ranks.size
        usable = free * CPU_MEMORY_SHARE

    least_bytes = layout.lanes * layout.page_bytes
    if capacity.kv_cache_tokens:
        pages = -(-capacity.kv_cache_tokens // layout.page_size)
        if pages * least_bytes > free:
            fitting = max(free, 0) // least_bytes * layout.page_size
            raise SetupError(
                f"a cache of {capacity.kv_cache_tokens:,} tokens does not fit in memory; "
                f"lower --kv-cache-tokens to {fitting:,} or less"
            )
        return pages * layout.lanes
    if usable < least_bytes:
        raise SetupError(
            "the weights leave no memory for the cache; raise --gpu-memory-utilization, lower "
            "--max-num-batched-tokens or --max-num-seqs, or use a smaller model"
        )
    return decoder.ranks.least(min(int(usable // layout.page_bytes), most_pages), decoder.device)
