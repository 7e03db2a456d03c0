"""What the driver and a replica say to each other."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec.structs import replace

from ..jobs.rows import Result
from ..settings import Options
from ..stats import Stats

if TYPE_CHECKING:
    from ...models.model import Outline

EXCHANGE_S = 0.05  # between a replica's reports


class Orders(NamedTuple):
    model: str
    fingerprint: str  # of the driver's copy
    options: Options
    rows: int  # that it can expect
    threads: int | None

    @classmethod
    def of(
        cls, outline: "Outline", fingerprint: str, options: Options, rows: int, threads: int | None
    ) -> Self:
        """All that the driver settled is spelled out, since a replica may be on another machine."""
        folder, dtype = Path(outline.name).expanduser(), str(outline.dtype).removeprefix("torch.")
        name = str(folder.resolve()) if folder.is_dir() else outline.name
        placement = replace(options.placement, device=outline.device.type, dtype=dtype)
        return cls(name, fingerprint, replace(options, placement=placement), rows, threads)


class Report(NamedTuple):
    results: list[Result]
    room: int  # for more rows
    stats: Stats
    warnings: tuple[str, ...] = ()
