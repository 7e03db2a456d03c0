"""What sparse reading costs a model on a kind of device. No time is measured, so a job's choices
are the same whenever it runs.
"""

from typing import NamedTuple

from ....models.model import Outline
from ....models.spec import DeltaNetSpec, ExpertsSpec, LatentAttentionSpec, LayerSpec
from ...config.settings import Breakeven

NEVER = Breakeven(step_tokens=0, row_tokens=0, sparse_share=1.0, shared_share=1.0)
# A matrix product does so many operations in the time that a byte is read.
PRODUCT_FLOPS = 220


class Pace(NamedTuple):
    """Of one kind of attention on a GPU."""

    layer_bytes: int  # read in the time that a layer's kernels for choosing blocks take to start
    sparse_share: float  # scoring and rectifying a token, over reading it densely
    attention_flops: int  # done in the time that a byte is read


# Fitted to decode steps of the 1.5b, 7b and v2-lite shapes on an H100. The cost of a layer is that
# of a single row.
GROUPED = Pace(48 << 20, sparse_share=0.2, attention_flops=160)
LATENT = Pace(192 << 20, sparse_share=0.65, attention_flops=80)


def breakeven_of(outline: Outline, kv_cache_dtype: str) -> Breakeven:
    """On a CPU, scoring the blocks takes longer than reading them all."""
    config = outline.config
    full = [mixer for mixer in config.mixers if not mixer.window]
    if outline.device.type == "cpu" or not full:
        return NEVER
    pace = LATENT if isinstance(full[0], LatentAttentionSpec) else GROUPED
    stored, plain = (
        sum(mixer.cache.stored_as(dtype).token_bytes(outline.dtype) for mixer in full)
        for dtype in (kv_cache_dtype, "auto")
    )
    flops = sum(
        2 * mixer.heads * (mixer.cache.keys.width + mixer.cache.value_dim) for mixer in full
    )
    # Rectification feeds every token through the weights a second time, as far as they cache.
    caching = config.layers[: config.caching_layers]
    rectifying = 2 * sum(_token_weights(layer, config.hidden) for layer in caching)
    return Breakeven(
        step_tokens=round(len(full) * pace.layer_bytes / stored),
        row_tokens=round(rectifying / PRODUCT_FLOPS / stored),
        # Its summaries and its arithmetic are no less for a cache in FP8.
        sparse_share=round(min(1.0, pace.sparse_share * plain / stored), 3),
        shared_share=round(min(1.0, flops / pace.attention_flops / stored), 3),
    )


def _token_weights(layer: LayerSpec, hidden: int) -> int:
    """Roughly, since no weights need be loaded."""
    mixer, width = layer.mixer, 0
    for mlp in layer.mlps:
        if isinstance(mlp, ExpertsSpec):
            width += mlp.routing.chosen * mlp.width + (mlp.shared.width if mlp.shared else 0)
        else:
            width += mlp.width
    if isinstance(mixer, DeltaNetSpec):
        return hidden * (mixer.sizes.channels + 2 * mixer.heads * mixer.value_dim + 3 * width)
    cached = sum(tensor.heads * tensor.width for tensor in mixer.cache.tensors)
    return hidden * (mixer.heads * (mixer.query_dim + mixer.value_dim) + cached + 3 * width)
