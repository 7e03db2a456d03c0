import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support.command import read_rows

ROOT = Path(__file__).parent.parent
FOLDERS = ("cli", "kernels", "models", "presets", "runtime")


def test_the_wheel_holds_every_source_file_and_runs_elsewhere(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    sources = {f"sparsegen/{path.relative_to(tree)}" for path in tree.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, tree]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
        wheel.extractall(site)

    shutil.copy(ROOT / "examples/prompts.jsonl", tmp_path)
    code = f"import sparsegen.cli.app as app; assert {str(site)!r} in app.__file__; app.main()"
    command = [sys.executable, "-c", code, "run", "prompts.jsonl", "--limit", "1"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert read_rows(tmp_path / "prompts.out.jsonl")[0]["text"] == "The capital of France is Paris."
