"""What makes two runs the same job: all that decides its output, and nothing else."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from ...models.model import Outline
from ..config.options import Options
from ..engine.loading import checkpoint_failures
from .source import Source


def identify(source: Source, outline: Outline, options: Options) -> dict[str, Any]:
    """As it reads back from JSON. Files count by their content, so they may move."""
    assert outline.checkpoint, "a file is run on a checkpoint"
    with checkpoint_failures(outline.name):
        model = outline.checkpoint.fingerprint()
    job = {
        "input": source.digest,
        "model": model,
        "limit": source.limit if source.is_cut_short else None,
        "shard": source.shard and str(source.shard),
        **vars(source.reading),
        "dtype": str(outline.dtype).removeprefix("torch."),
        **options.placement.precision,
        "mode": options.mode,
        **options.tuning,
        **asdict(options.sampling_over(outline.generation_config)),
    }
    return msgspec.json.decode(msgspec.json.encode(job))
