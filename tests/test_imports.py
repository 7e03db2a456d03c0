"""The rules of docs/architecture.md on who may import whom."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A part may import those before it. The longest name that matches a module is its part.
ORDER = [
    "presets",
    "kernels",
    "models",
    "runtime.errors",
    "runtime.config",
    "runtime.scheduler",
    "runtime.requests",
    "runtime.worker",
    "runtime.modes",
    "runtime.parallel",
    "runtime.engine",
    "runtime.parallel.replicas",
    "runtime.io",
    "runtime.bench",
    "runtime.compare",
    "runtime.eval",
    "runtime",
    "cli",
]
ENGINE_PARTS = ("runtime.scheduler", "runtime.worker", "runtime.modes", "runtime.parallel")
BACK_ENDS = {
    *(
        f"runtime.worker.attention.{name}"
        for name in ("dense", "unpacked", "latent", "indexed", "shared_prefix", "sparse_prefill")
    ),
    "runtime.worker.states",
    "runtime.modes.sparse.backend",
    "runtime.modes.evict.backend",
}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def read_modules():
    for top in {part.split(".")[0] for part in ORDER}:
        for path in (ROOT / top).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            yield name, ast.parse(path.read_text())


def imported_by(module, tree):
    package = "sparsegen." + module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


TREES = dict(read_modules())
IMPORTS = [
    (module, name.removeprefix("sparsegen."))
    for module, tree in TREES.items()
    for name in imported_by(module, tree)
    if name.startswith("sparsegen.")
]


def imports(importers, imported, but=()):
    """The imports of some packages by others."""
    return [
        (module, name)
        for module, name in IMPORTS
        if within(module, *importers) and within(name, *imported) and not within(name, *but)
    ]


def test_imports_run_one_way():
    def level(module):
        return ORDER.index(max((part for part in ORDER if within(module, part)), key=len))

    assert len(IMPORTS) > 500
    assert [(module, name) for module, name in IMPORTS if level(name) > level(module)] == []


def test_the_scheduler_knows_no_model_and_the_worker_no_request():
    assert imports(["runtime.scheduler"], ["models", "kernels"]) == []
    assert imports(["runtime.worker"], ["runtime.requests"]) == []


def test_no_back_end_names_another():
    declaring = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and node.name.endswith("Backend")
    }
    assert declaring == BACK_ENDS | {"runtime.worker.attention.backend"}
    assert imports(BACK_ENDS, BACK_ENDS) == []


def test_only_the_table_of_modes_names_eviction():
    outside = [m for m, _ in imports(ORDER, ["runtime.modes.evict"]) if ".evict." not in m]
    assert outside == ["runtime.modes.table"]


def test_bench_and_compare_are_clients_of_the_engine():
    clients, allowed = (
        ["runtime.bench", "runtime.compare"],
        ["runtime.worker.devices", "runtime.modes.table"],
    )
    assert imports(clients, ENGINE_PARTS, but=allowed) == []
    reached = {
        node.attr
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if within(module, *clients) and isinstance(node, ast.Attribute)
        if isinstance(node.value, ast.Name) and node.value.id == "engine"
    }
    assert reached == {"generate", "stats", "model"}


def test_the_command_line_only_parses_and_prints():
    assert (
        imports(
            ["cli"],
            ["kernels", "models", "runtime.engine", *ENGINE_PARTS],
            but=["runtime.engine.stats"],
        )
        == []
    )


def test_flags_settings_and_the_scheduler_need_no_torch():
    modules = ["cli.app", "runtime.config.options", "runtime.scheduler.scheduler"]
    code = "".join(f"import sparsegen.{module}; " for module in modules)
    code += "import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
