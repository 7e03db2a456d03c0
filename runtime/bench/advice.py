"""Which mode to use for a file of prompts, from its timings."""

from statistics import median

from .report import Measurement

LEAST_NOISE = 0.03  # a few repeats may agree by chance


def advise(results: list[Measurement]) -> str:
    """One sentence. Of the modes within noise of the fastest, it takes the default, or else one
    that changes no outputs.
    """
    name = results[0].workload
    if len(results) == 1:
        return f"For {name}, only {_label(results[0])} was timed, so there is nothing to compare."
    fastest = min(results, key=_seconds)
    close = [result for result in results if _is_within_noise(result, fastest)]
    best = min(close, key=lambda row: (bool(row.flag), bool(row.changes_outputs), _seconds(row)))
    others = [result for result in results if result is not best]
    other = min(others, key=lambda row: (bool(row.flag), row.mode != "dense", _seconds(row)))

    choice = f"use {best.flag}: it" if best.flag else "use no mode flag: the default"
    if _is_within_noise(other, best):
        gain = f"is as fast as {_label(other)}, within the noise"
    else:
        gain = f"is {_seconds(other) / _seconds(best):.2f}x as fast as {_label(other)}"
    price = ", but it changes outputs, and `gen compare` measures by how much"
    return f"For {name}, {choice} {gain}{price if best.changes_outputs else ''}."


def _label(result: Measurement) -> str:
    return result.flag or "the default"


def _seconds(result: Measurement) -> float:
    return median(result.seconds)


def _is_within_noise(result: Measurement, faster: Measurement) -> bool:
    noise = max(LEAST_NOISE, result.spread, faster.spread)
    return _seconds(result) <= (1 + noise) * _seconds(faster)
