"""Runs the arms of a comparison, with one engine and one copy of the weights alive at a time."""

from typing import BinaryIO

from msgspec.structs import replace

from ...models.model import Outline
from ..config.options import Options
from ..engine.core import Engine
from ..engine.instruments import Instruments, Script
from ..errors import RowError, SetupError
from ..requests.adapters import warn_if_none_is_chosen
from ..requests.rows import Failure, Request, Result
from .cases import Case, read_case
from .checkpoints import Arm
from .fidelity import DenseStates, Fidelity
from .holding import HeldWeights
from .outcome import FreeRun, judge
from .report import LeftOut, Outcome, Report
from .tasks import builtin_cases

# A short job is timed on its second run: the first compiles kernels and captures graphs.
SHORT_JOB_S = {"cuda": 120, "cpu": 2}
WARM_UP_TOKENS = 40  # past a rectification


class Comparison:
    def __init__(
        self,
        outline: Outline,
        dense: Options,
        rows: list[Request | Result] | None,
        spool: BinaryIO,
        *,
        rule: str | None = None,
        limit: int | None = None,
        has_other_models: bool = False,
    ) -> None:
        """Runs the dense arm. Without `rows`, on at most `limit` built-in tasks."""
        assert outline.tokenizer, "a checkpoint comes with a tokenizer"
        self._outline, self._tokenizer, self._dense_options = outline, outline.tokenizer, dense
        self._weights = HeldWeights()
        self._left_out: list[LeftOut] = []
        engine = self._engine(Arm(outline, dense))
        if rows is None:
            self._cases = builtin_cases(engine, limit, dense.sampling.get("max_tokens"))
        else:
            self._cases = [case for row in rows if (case := self._read(row, engine, rule))]
        warn_if_none_is_chosen((case.request.lora_name for case in self._cases), outline)
        self._dense = self._run_dense(engine)

        scripts = [
            Script(
                result.line, case.prompt, case.reference or result.token_ids, case.request.lora_name
            )
            for case, result in zip(self._cases, self._dense.results, strict=True)
        ]
        if not any(script.fed for script in scripts):
            raise SetupError("there are no tokens to compare; raise --max-tokens")
        self._states = DenseStates(engine, scripts, spool, as_logits=has_other_models)
        stats = self._dense.stats
        self.report = Report(
            model=stats.model,
            device=stats.device,
            backend=stats.backend,
            rows=stats.rows,
            scored_rows=sum(case.answer is not None for case in self._cases),
            prompt_tokens=stats.prompt_tokens,
            left_out=sorted(self._left_out, key=lambda row: row.line),
            modes={dense.name: self._judge(self._dense, self._states.against_itself(), 0)},
        )

    def add_arm(self, arm: Arm) -> None:
        outcome = self._measure(arm, is_timed=True)
        if arm.is_of_other_model:
            outcome.model, outcome.revision = arm.outline.name, arm.options.placement.revision
        self.report.modes[arm.options.name] = outcome

    def add_noise_floor(self) -> None:
        """Dense in other batches and chunks, which changes nothing but the rounding."""
        options, used = self._dense_options, self._dense.stats.settings
        capacity = replace(
            options.capacity,
            max_num_seqs=-(-min(used["max_num_seqs"], len(self._cases)) * 2 // 3),
            max_num_batched_tokens=-(-used["max_num_batched_tokens"] * 3 // 4),
        )
        arm = Arm(self._outline, replace(options, capacity=capacity))
        outcome = self._measure(arm, is_timed=False)
        self.report.noise_floor = replace(outcome, speedup=None, job_speedup=None)

    def _engine(self, arm: Arm) -> Engine:
        return Engine(self._weights.of(arm.outline, arm.options.placement), arm.options)

    def _read(self, row: Request | Result, engine: Engine, rule: str | None) -> Case | None:
        if isinstance(row, Result):
            self._leave_out([row])
            return None
        try:
            return read_case(row, engine, rule)
        except RowError as error:
            self._left_out.append(LeftOut(row.line or 0, Failure(error.code, str(error))))
            return None

    def _leave_out(self, results: list[Result]) -> None:
        self._left_out += [LeftOut(row.line, row.error) for row in results if row.error]

    def _run_dense(self, engine: Engine) -> FreeRun:
        """Rows that fail are left out, and the others timed again without them."""
        while self._cases:
            run = self._run_timed(engine)
            if not run.stats.failed_rows:
                return run
            self._leave_out(run.results)
            pairs = zip(self._cases, run.results, strict=True)
            self._cases = [case for case, result in pairs if not result.error]
        causes = [f"; line {row.line}: {row.error.message}" for row in self._left_out[:1]]
        raise SetupError("".join(["there is no row to compare", *causes]))

    def _measure(self, arm: Arm, is_timed: bool) -> Outcome:
        engine = self._engine(arm)
        run = self._run_timed(engine) if is_timed else self._run_cold(engine)
        for result in run.results:
            if result.error:
                raise SetupError(f"{arm.options.name}, line {result.line}: {result.error.message}")
        # The prompts are still in this arm's own prefix cache.
        fidelity = self._states.against(engine)
        return self._judge(run, fidelity, engine.stats.sparse_tokens)

    def _run_timed(self, engine: Engine) -> FreeRun:
        device = self._outline.device.type
        if device == "cuda":
            longest = max(self._cases, key=lambda case: len(case.prompt)).request
            list(engine.generate([replace(longest, max_tokens=WARM_UP_TOKENS, ignore_eos=True)]))
        run = self._run_cold(engine)
        return self._run_cold(engine) if run.stats.elapsed_s < SHORT_JOB_S[device] else run

    def _run_cold(self, engine: Engine) -> FreeRun:
        Instruments(engine).clear_cache()
        results = engine.generate(case.request for case in self._cases)
        return FreeRun(sorted(results, key=lambda result: result.line), engine.stats)

    def _judge(self, run: FreeRun, fidelity: Fidelity, fed_sparse_tokens: int) -> Outcome:
        return judge(self._cases, self._dense, run, fidelity, fed_sparse_tokens, self._tokenizer)
