"""Setting what is made today against what the release stored."""

import json
from pathlib import Path

import pytest

FIXTURES = Path(__file__).resolve().with_name("fixtures")


def read_json(path):
    return json.loads(path.read_bytes())


def assert_holds(actual, released, tolerance=0.0, where="$"):
    """All that was released is there. An object may have gained fields, but not a row's `meta`."""
    if isinstance(released, dict) and not where.endswith(".meta"):
        for name, value in released.items():
            assert name in actual, f"{where}.{name} is lost"
            assert_holds(actual[name], value, tolerance, f"{where}.{name}")
    elif isinstance(released, list):
        assert len(actual) == len(released), where
        for index, pair in enumerate(zip(actual, released, strict=True)):
            assert_holds(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(released, float):
        assert actual == pytest.approx(released, abs=tolerance, rel=0), where
    else:
        assert actual == released, where
