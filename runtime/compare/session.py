"""One `gen compare`, from its arms and rows to the files that it saves."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..config.options import Options
from ..errors import SetupError
from ..io.reading import Reading
from ..io.reports import check_destinations
from ..io.source import read_all
from ..io.writing import write_json, writing_to
from ..requests.rows import Request, Result
from .arms import fastest_within, save_preset
from .plot import save_plot
from .report import Report
from .scoring import RULES


@dataclass(frozen=True, kw_only=True)
class Session:
    model: str
    other_models: list[str]  # NAME or NAME@REVISION
    arms: list[Options]  # dense first; every model runs them all
    source: Path | None  # "-" is standard input; None stands for the built-in tasks
    reading: Reading
    limit: int | None
    rule: str | None  # by which a row's answer is matched
    max_kl: float | None
    preset_file: Path | None  # for the arm that `max_kl` chooses
    report_file: Path | None
    plot_file: Path | None

    def run(
        self, on_stage: Callable[[str], None], on_report: Callable[[Report], None]
    ) -> tuple[Report, Options | None]:
        """Returns the report, and the arm that was saved as a preset."""
        check_destinations(self.source, self.plot_file, self.report_file, self.preset_file)
        rows = self._read_rows()
        # These bring in torch, which a mistake in the flags or the file need not wait for.
        from .checkpoints import place_arms
        from .comparison import Comparison

        (outline, dense, _), *others = arms = place_arms(self.model, self.other_models, self.arms)
        if outline.config.top_tokens and not others:
            on_stage("This model's own indexer is its only mode; FP8 flags would add an arm.")
        with tempfile.TemporaryFile() as spool:
            on_stage("Running dense" + ("" if self.source else " on the built-in tasks"))
            comparison = Comparison(
                outline,
                dense,
                rows,
                spool,
                rule=self.rule,
                limit=self.limit,
                has_other_models=bool(self.other_models),
            )
            report = comparison.report
            try:
                for arm in others:
                    on_stage(f"Running {arm.options.name}")
                    comparison.add_arm(arm)
                on_stage("Running dense again, for the noise floor")
                comparison.add_noise_floor()
                if self.max_kl is not None:
                    report.chosen = fastest_within(report, self.max_kl)
            finally:
                # What was measured before a failure is kept.
                on_report(report)
                if self.report_file:
                    write_json(self.report_file, report)
        chosen = next((arm.options for arm in arms if arm.options.name == report.chosen), None)
        if chosen and self.preset_file:
            save_preset(self.preset_file, chosen, report)
        if self.plot_file:
            with writing_to(self.plot_file):
                save_plot(report, self.plot_file)
        return report, chosen

    def _read_rows(self) -> list[Request | Result] | None:
        if self.rule is not None and self.rule not in RULES:
            raise SetupError(f"--score is one of {', '.join(RULES)}, not {self.rule!r}")
        if self.source is None:
            if self.rule or self.reading != Reading():
                raise SetupError(
                    "--score, --prompt-field, --chat and --system need a file of prompts"
                )
            return None
        rows = read_all(None if self.source == Path("-") else self.source, self.reading, self.limit)
        if self.rule and all(row.meta.get("answer") is None for row in rows):
            raise SetupError("--score was given, but no row has a field named answer")
        return rows
