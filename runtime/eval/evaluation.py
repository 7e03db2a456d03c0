"""Runs the harness's tasks in each of several modes, on weights that are loaded once."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.options import Options, check_flags_apply, check_one_precision
from ..engine.stats import merge_stats
from ..errors import SetupError, refuse_repeated_names
from ..io.formats.tables import require
from ..io.writing import check_writable
from .report import Outcome, Report

if TYPE_CHECKING:
    from ..engine.core import Engine


def resolve_modes(presets: list[str], settings: dict[str, Any]) -> list[Options]:
    if len(presets) < 2:
        return [Options.for_job(presets[0] if presets else None, settings)]
    modes = [Options.resolve(preset, settings) for preset in presets]
    check_flags_apply(modes, settings)
    check_one_precision(modes)
    refuse_repeated_names([options.name for options in modes], "modes", "rename one's file")
    return modes


@dataclass(frozen=True)
class Evaluation:
    model: str
    modes: list[Options]
    tasks: list[str]
    task_folders: list[Path]
    harness_options: dict[str, Any]  # keywords of `simple_evaluate`
    report_file: Path | None

    def run(self, on_stage: Callable[[str], None], on_report: Callable[[Report], None]) -> None:
        """The file is written after each mode, so a later failure does not lose it."""
        if any(self.modes[0].placement.lora):
            raise SetupError("a task cannot choose an adapter; pass --lora PATH without a name")
        require("lm_eval", "eval", "gen eval")
        if self.report_file:
            check_writable(self.report_file)

        from ..engine.core import Engine, check_options
        from ..engine.loading import load_weights, read_outline
        from ..engine.precision import settle_precision
        from ..modes.table import settle_mode
        from ..worker.devices import release_memory
        from .tasks import find_tasks

        manager, names = find_tasks(self.tasks, self.task_folders)
        placement = self.modes[0].placement
        outline = read_outline(self.model, placement)
        modes = [settle_precision(settle_mode(each, outline), outline) for each in self.modes]
        for options in modes:
            check_options(outline, options)
        model, report = load_weights(outline, modes[0].placement), Report(outline.name, {})
        for options in modes:
            on_stage(f"Evaluating in {options.name} mode")
            release_memory()
            report.modes[options.name] = self._outcome(
                Engine(model, options), tasks=names, task_manager=manager
            )
            if self.report_file:
                report.save(self.report_file)
        on_report(report)

    def _outcome(self, engine: "Engine", **tasks: Any) -> Outcome:
        from lm_eval.evaluator import simple_evaluate

        from .model import EngineLM

        model = EngineLM(engine)
        try:
            output = simple_evaluate(model=model, **tasks, **self.harness_options)
        except SetupError:
            raise
        except Exception as error:  # a task's file, data set or metric may raise anything
            raise SetupError(f"the harness failed: {type(error).__name__}: {error}") from error
        assert output, "the first process of the harness gets the results"
        stats = engine.stats
        return Outcome(
            mode=stats.mode,
            device=stats.device,
            settings=stats.settings,
            elapsed_s=sum(call.elapsed_s for call in model.calls),
            output_tokens=sum(call.output_tokens for call in model.calls),
            sparse_tokens=sum(call.sparse_tokens for call in model.calls),
            prefill_read_fraction=merge_stats(model.calls or [stats]).prefill_read_fraction,
            harness=dict(output),
        )
