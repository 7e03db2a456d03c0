"""Step time against context length, a line for each mode."""

from pathlib import Path

from ..io.reports import plain_label
from .report import Report


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result.workload for result in report.results))
    figure = Figure(figsize=(5 * len(workloads), 3.6), layout="constrained")
    for index, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(1, len(workloads), index)
        for result in report.results:
            if result.workload == workload and (curve := result.step_ms_by_context):
                label = plain_label(result.mode)
                axes.plot(list(curve), list(curve.values()), marker="o", label=label)
        axes.set_title(plain_label(f"{workload} on {report.device}"), fontsize=10)
        axes.set(xlabel="context (tokens)", ylabel="ms per decode step", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
