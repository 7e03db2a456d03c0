"""KL against position, where drift shows, and against speed."""

from pathlib import Path

from ..io.reports import plain_label
from .report import Report


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    drift, trade = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    arms = [(name, arm) for name, arm in report.modes.items() if name != "dense"]
    for name, arm in arms + ([("noise floor", report.noise_floor)] if report.noise_floor else []):
        ends, kls = zip(*((part.last, part.kl_mean) for part in arm.by_position), strict=True)
        [line] = drift.plot(ends, kls, marker="o", label=plain_label(name))
        if speed := report.speed_of(arm):
            trade.plot(speed, arm.kl_mean, "o", color=line.get_color())
            trade.vlines(speed, *arm.kl_interval or (0, 0), color=line.get_color())
    trade.axvline(1, color="grey", linestyle="--")
    trade.set_xlim(0, 1.1 * max(report.speed_of(arm) or 1 for arm in report.modes.values()))
    drift.set_xscale("log", base=2)
    drift.xaxis.set_major_formatter("{x:,.0f}")
    speed_label = f"speed of {report.timed_part}, over dense"
    for axes, label in ((drift, "tokens after the prompt"), (trade, speed_label)):
        axes.set(xlabel=label, ylabel="KL from dense (nats a token)", ylim=0)
        axes.grid(alpha=0.3)
    figure.suptitle(plain_label(f"{report.model} on {report.device}"), fontsize=10)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=120)
