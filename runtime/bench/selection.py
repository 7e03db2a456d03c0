"""From what a user asked of `gen bench` to the workloads to run."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...models.model import Outline
from ..config.options import Options, check_flags_apply, check_one_precision
from ..errors import SetupError
from ..io.reading import Reading
from ..io.source import read_all
from ..modes.table import settle_mode
from ..requests.rows import Request, Result
from .workloads import Workload, read_workload

USUAL = {"cuda": "quick-gpu", "cpu": "cpu-gpt2"}
MODE_FLAGS = ("dense", "sparse", "lossless", "evict")


@dataclass(frozen=True)
class Choice:
    names: list[str]
    presets: Sequence[str | None]  # None: the default mode
    settings: dict[str, Any]
    model: str | None
    shape: str | None
    sizes: dict[str, int | None]  # input_len, output_len and num_prompts
    repeats: int | None
    apart: bool
    source: Path | None
    reading: Reading
    limit: int | None
    default_model: str

    @property
    def is_empty(self) -> bool:
        return not (
            self.names or self.model or self.shape or self.source or any(self.sizes.values())
        )

    def modes(self, workload: Workload) -> list[Options]:
        """The workload's sampling counts above a preset's, so that modes do the same work."""
        settings = workload.sampling | {"kv_cache_tokens": workload.kv_cache_tokens} | self.settings
        density = {"prefill_density": settings.pop("prefill_density", None)}
        # A density is for the modes that prefill sparsely, or else it makes them all do so.
        takes = [Options.resolve(name, settings).prefill.is_sparse for name in self.presets]
        modes = [
            Options.resolve(name, settings | density if own or not any(takes) else settings)
            for name, own in zip(self.presets, takes, strict=True)
        ]
        check_flags_apply(modes, settings)
        check_one_precision(modes)
        return modes

    def flag(self, options: Options, outline: Outline) -> str:
        """That asks `gen run` for one of the modes: none, if it is the model's default."""
        settings = self.settings | {"prefill_density": options.prefill.prefill_density}
        default = settle_mode(Options.resolve(None, settings), outline)
        if (options.name, options.tuning) == (default.name, default.tuning):
            return ""
        preset = next(name for name in self.presets if name and Path(name).stem == options.name)
        return f"--{preset}" if preset in MODE_FLAGS else f"--preset {shlex.quote(preset)}"

    def workloads(self, device_type: str) -> dict[str, Workload]:
        if self.model and self.shape:
            raise SetupError("give --model or --shape, not both")
        if self.source and (self.names or self.apart or any(self.sizes.values())):
            raise SetupError(
                "a file of prompts is timed as one whole job: it takes --limit and --max-tokens, "
                "but no --workload, --apart, --random-cache or lengths"
            )
        if not self.source and (self.limit is not None or "max_tokens" in self.settings):
            raise SetupError("without a file of prompts, use --num-prompts and --output-len")
        names = [USUAL[device_type]] if self.is_empty else self.names
        if not names:
            name = self.source.name if self.source else "custom"
            return {name: self._changed(Workload(model=self.default_model))}
        workloads = {}
        for name in names:
            stored = read_workload(name)
            workload = self._changed(stored)
            # Figures under a workload's own name are always comparable.
            is_same = replace(workload, repeats=stored.repeats, apart=stored.apart) == stored
            workloads[Path(name).name.removesuffix(".yaml") + ("" if is_same else "*")] = workload
        return workloads

    def requests(self) -> list[Request] | None:
        if self.source is None:
            return None
        requests = []
        for row in read_all(self.source, self.reading, self.limit):
            if isinstance(row, Result):
                raise SetupError(
                    f"line {row.line} cannot be timed: {row.error and row.error.message}"
                )
            requests.append(row)
        if not requests:
            raise SetupError(f"{self.source} has no rows")
        return requests

    def _changed(self, workload: Workload) -> Workload:
        if self.model or self.shape:
            workload = replace(workload, model=self.model, shape=self.shape)
        if workload.kv_cache_tokens:
            workload = workload.updated({"kv_cache_tokens": self.settings.get("kv_cache_tokens")})
        return workload.updated(self.sizes | {"repeats": self.repeats, "apart": self.apart or None})
