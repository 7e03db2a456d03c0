"""YAML data: decoding presets, model shapes and benchmark workloads."""

from pathlib import Path
from typing import Literal


def shipped(kind: Literal["decoding", "shapes", "workloads"]) -> dict[str, Path]:
    return {path.stem: path for path in sorted((Path(__file__).parent / kind).glob("*.yaml"))}
