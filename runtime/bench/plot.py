"""Step time against context length, a line for each mode."""

from importlib.util import find_spec
from pathlib import Path

from ..errors import SetupError
from .report import Report


def check_plot(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib; install it, or this package's `plot` extra")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"--plot writes .png, .svg or .pdf, not {path.name}")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result.workload for result in report.results))
    figure = Figure(figsize=(5 * len(workloads), 3.6), layout="constrained")
    for index, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(1, len(workloads), index)
        for result in report.results:
            if result.workload == workload and (curve := result.step_ms_by_context):
                label = result.mode.replace("$", r"\$")
                axes.plot(list(curve), list(curve.values()), marker="o", label=label)
        axes.set_title(f"{workload} on {report.device}", parse_math=False, fontsize=10)
        axes.set(xlabel="context (tokens)", ylabel="ms per decode step", xlim=0, ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
