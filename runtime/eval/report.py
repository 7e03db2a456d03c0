"""What `gen eval` found: the harness's own output for each mode."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..io.writing import replacing

FORMAT = 1


class Outcome(NamedTuple):
    """Of one mode."""

    mode: str
    device: str
    settings: dict[str, Any]
    elapsed_s: float  # in the engine
    output_tokens: int
    sparse_tokens: int  # decoded from a part of the cache
    prefill_read_fraction: float
    harness: dict[str, Any]  # what `simple_evaluate` returned


class Line(NamedTuple):
    task: str
    metric: str
    scores: list[tuple[float, float | None]]  # for each mode, with its standard error


class Report(NamedTuple):
    model: str
    modes: dict[str, Outcome]  # by preset, in the order in which they ran

    def lines(self) -> Iterator[Line]:
        results = [outcome.harness["results"] for outcome in self.modes.values()]
        for task, figures in results[0].items():
            for key in figures:  # a score's is "metric,filter"
                metric, comma, kept_by = key.partition(",")
                if comma and not metric.endswith("_stderr") and _is_number(figures[key]):
                    errors = (each[task].get(f"{metric}_stderr,{kept_by}") for each in results)
                    scores = [
                        (each[task][key], error if _is_number(error) else None)
                        for each, error in zip(results, errors, strict=True)
                    ]
                    yield Line(task, metric if kept_by == "none" else key, scores)

    def save(self, path: Path) -> None:
        """The first mode's output is at the top, where the harness's own tools look for it."""
        from lm_eval.utils import handle_non_serializable

        modes = {}
        for name, outcome in self.modes.items():
            own = outcome._asdict()
            output = own.pop("harness")
            modes[name] = own | {
                key: output[key] for key in ("results", "samples") if key in output
            }
        first = next(iter(self.modes.values())).harness
        document = {"format": FORMAT, "model": self.model, **first, "modes": modes}
        text = json.dumps(document, indent=2, default=handle_non_serializable)
        with replacing(path) as file:
            file.write(text.encode() + b"\n")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
