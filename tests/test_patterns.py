"""Before Python 3.11.5, a possessive repeat kept the characters of a turn that had failed.

See https://github.com/python/cpython/issues/106052. An atomic group gives them back.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
REPEATED_GROUP = re.compile(r"\)(?:[*+?]|\{[\d,]+\})\+")


def test_a_group_that_repeats_possessively_is_atomic():
    lines = [
        line
        for folder in ("cli", "models", "runtime")
        for path in (ROOT / folder).rglob("*.py")
        for line in path.read_text().splitlines()
        if REPEATED_GROUP.search(line)
    ]
    assert lines
    assert [line for line in lines if len(REPEATED_GROUP.findall(line)) > line.count("(?>")] == []
