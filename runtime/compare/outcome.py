"""From what an arm did to its figures."""

from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from ...models.tokenizer import Tokenizer
from ..engine.stats import Stats
from ..requests.rows import Result
from .cases import Case
from .fidelity import Fidelity, mean
from .intervals import paired_interval, token_mean_interval
from .report import DivergentRow, Outcome

DIVERGENT_ROWS = 3
TOKENS_BEFORE, TOKENS_AFTER = 16, 40


class FreeRun(NamedTuple):
    results: list[Result]  # in the order of the cases
    stats: Stats

    @property
    def decode_rate(self) -> float | None:
        stats = self.stats
        return stats.decode_tokens / stats.decode_s if stats.decode_tokens else None

    def marks(self, cases: list[Case]) -> list[bool]:
        pairs = zip(cases, self.results, strict=True)
        return [case.answer.is_in(result.text) for case, result in pairs if case.answer]


def judge(
    cases: list[Case],
    dense: FreeRun,
    run: FreeRun,
    fidelity: Fidelity,
    fed_sparse_tokens: int,
    tokenizer: Tokenizer,
) -> Outcome:
    stats, rate, dense_rate = run.stats, run.decode_rate, dense.decode_rate
    marks, dense_marks = run.marks(cases), dense.marks(cases)
    tasks = [case.task for case in cases if case.answer]
    divergent = [
        _divergent_row(case, expected, result, mean(kl), tokenizer)
        for case, expected, result, kl in zip(
            cases, dense.results, run.results, fidelity.kl, strict=True
        )
        if result.token_ids != expected.token_ids
    ]
    kl, agrees = map(np.concatenate, fidelity)
    return Outcome(
        mode=stats.mode,
        settings=stats.settings,
        seconds=stats.elapsed_s,
        decode_tokens_per_s=rate,
        speedup=rate / dense_rate if rate and dense_rate else None,
        job_speedup=dense.stats.elapsed_s / stats.elapsed_s,
        kv_read_fraction=stats.kv_read_fraction,
        prefill_read_fraction=stats.prefill_read_fraction,
        output_tokens=stats.output_tokens,
        sparse_tokens=stats.sparse_tokens,
        acceptance=stats.acceptance,
        tokens_per_round=stats.tokens_per_round,
        fed_tokens=len(kl),
        fed_sparse_tokens=fed_sparse_tokens,
        kl_mean=mean(kl),
        kl_interval=token_mean_interval(fidelity.kl),
        top1_agreement=mean(agrees),
        top1_interval=token_mean_interval(fidelity.agrees),
        by_position=fidelity.by_position(),
        exact_match=1 - len(divergent) / len(cases),
        first_divergence=median(row.first_divergence for row in divergent) if divergent else None,
        mean_output_tokens=stats.output_tokens / len(cases),
        divergent_rows=sorted(divergent, key=lambda row: -row.kl_mean)[:DIVERGENT_ROWS],
        score=fmean(marks) if marks else None,
        score_change=fmean(marks) - fmean(dense_marks) if marks else None,
        score_change_interval=None if run is dense else paired_interval(dense_marks, marks),
        task_scores={
            task: fmean(mark for own, mark in zip(tasks, marks, strict=True) if own == task)
            for task in dict.fromkeys(tasks)
            if task
        },
        peak_row_tokens=stats.peak_row_tokens,
        evictions=stats.evictions,
    )


def _divergent_row(
    case: Case, dense: Result, other: Result, kl: float, tokenizer: Tokenizer
) -> DivergentRow:
    pairs = list(zip(dense.token_ids, other.token_ids, strict=False))
    same = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
    shared = case.prompt + dense.token_ids[:same]
    return DivergentRow(
        id=dense.id,
        kl_mean=kl,
        first_divergence=same,
        before=tokenizer.continuation(shared[:-TOKENS_BEFORE], shared[-TOKENS_BEFORE:]),
        dense=tokenizer.continuation(shared, dense.token_ids[same:][:TOKENS_AFTER]),
        other=tokenizer.continuation(shared, other.token_ids[same:][:TOKENS_AFTER]),
    )
