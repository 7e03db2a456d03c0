"""What the driver and a replica say to each other."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec.structs import replace

from ...config.options import Options
from ...engine.stats import Stats
from ...requests.rows import Result
from .. import watchdog
from ..watchdog import Timeouts

if TYPE_CHECKING:
    from ....models.model import Outline
    from .cluster import Cluster

LEAST_EXCHANGE_S = 0.05
MOST_EXCHANGES = 200  # a second, of all replicas; each takes over a millisecond of the driver


class ReplicaConfig(NamedTuple):
    model: str
    fingerprint: str  # of the driver's copy
    options: Options
    rows: int  # that it can expect
    threads: int | None = None
    exchange_s: float = LEAST_EXCHANGE_S  # between its replies
    timeouts: Timeouts = watchdog.TIMEOUTS
    adapter_fingerprints: dict[str, str] = {}

    @classmethod
    def of(
        cls, outline: "Outline", fingerprint: str, options: Options, rows: int, cluster: "Cluster"
    ) -> Self:
        """All that the driver settled is spelled out, since a replica may be on another machine."""
        folder, dtype = Path(outline.name).expanduser(), str(outline.dtype).removeprefix("torch.")
        name = str(folder.resolve()) if folder.is_dir() else outline.name
        # A branch may move on the hub before a replica, or its replacement, has loaded.
        commit = outline.checkpoint.commit if outline.checkpoint else None
        lora = {adapter.name: adapter.pinned_source for adapter in outline.adapters}
        placement = replace(
            options.placement, device=outline.device.type, dtype=dtype, revision=commit, lora=lora
        )
        return cls(
            model=name,
            fingerprint=fingerprint,
            options=replace(options, placement=placement),
            rows=-(-rows // cluster.replicas),
            threads=cluster.threads,
            exchange_s=max(LEAST_EXCHANGE_S, cluster.replicas / MOST_EXCHANGES),
            timeouts=watchdog.TIMEOUTS,
            adapter_fingerprints=outline.adapters.fingerprints,
        )


class Reply(NamedTuple):
    """A replica's answer to every call."""

    results: list[Result]
    room: int  # for more rows
    stats: Stats | None  # None while it loads
    warnings: tuple[str, ...] = ()
