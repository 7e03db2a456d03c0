"""A job's identity: all that decides its output, and nothing else. It is stored with its rows."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from ..config.options import Options
from ..config.settings import Placement, Prefill, Sampling
from .source import Source

if TYPE_CHECKING:
    from ...models.model import Outline

Identity = dict[str, Any]
FORMAT_1 = {"began_in_format": 1}  # stays with such a job when its files are written anew
# In the identity of an `auto` job that decides from its rows' tools and the like, if any has them.
PREAMBLES = "counts_preambles"


def identify(source: Source, outline: "Outline", fingerprint: str, options: Options) -> Identity:
    """As it reads back from JSON. Files count by their content, so they may move.

    It has a date only if one was asked for, and so matches a job that began on any day.
    """
    identity = {
        "input": source.digest,
        "model": fingerprint,
        "hf_overrides": options.placement.hf_overrides,
        "lora": outline.adapters.fingerprints,
        "limit": source.limit if source.is_cut_short else None,
        "shard": source.shard and str(source.shard),
        **vars(source.reading),
        "template": source.template and source.template.source,
        "dtype": str(outline.dtype).removeprefix("torch."),
        **options.placement.precision,
        "mode": options.mode,
        "sparse_prefill": options.prefill.sparse_prefill,
        "prefill_density": options.prefill.prefill_density,
        **options.tuning,
        **({"breakeven": options.breakeven} if options.breakeven else {}),
        **asdict(options.sampling_over(outline.generation_config)),
    }
    max_len = options.capacity.max_model_len or outline.config.context
    if factors := outline.config.longrope_factors(max_len):
        identity["longrope_factors"] = factors
    # Only under `auto` does the plan decide any output.
    if source.has_preambles and options.mode == "auto":
        identity[PREAMBLES] = True
    if identity["date"] is None:
        del identity["date"]
    return msgspec.json.decode(msgspec.json.encode(identity))


def began_in_format_1(stored: Identity) -> bool:
    """That format recorded no date."""
    return "date" not in stored or FORMAT_1.items() <= stored.items()


def changed_settings(stored: Identity, identity: Identity) -> dict[str, Any]:
    """With their stored values. One that only one side has is of another mode, or is newer."""
    # A job that says nothing of FP8, of a shard or of a newer option was run without it.
    usual = {name: value for name, value in asdict(Sampling()).items() if name != "date"}
    unset = {"shard": None, "template": None, "hf_overrides": {}, "lora": {}}
    unset |= {"rectify_newest": False}
    unset |= {"sparse_prefill": Prefill().sparse_prefill, "prefill_density": None}
    stored = usual | Placement().precision | unset | stored
    return {name: value for name, value in stored.items() if identity.get(name, value) != value}
