"""Writes the rows on which the docs measure quality: long real texts, each with its continuation.

    python benchmarks/real_texts.py texts.jsonl

Prose is from Debian's /usr/share/common-licenses; code and docs are Python's own.
"""

import argparse
import inspect
import json
import platform
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from sparsegen.cli.flags import DEFAULT_MODEL

PYTHON_OF_THE_DOCS = "3.11.7"  # even a patch release changes some of the texts
LICENCES = Path("/usr/share/common-licenses")
REFERENCE_TOKENS = 320
SHIFT_TOKENS = 8  # between the starts of a text's copies, so that they share no prefix
TEXTS = {  # and the tokens of each that make the prompt
    "prose: GPL 3": ((LICENCES / "GPL-3").read_text(), 6500),
    "prose: GFDL 1.3": ((LICENCES / "GFDL-1.3").read_text(), 4100),
    "code: argparse": (inspect.getsource(argparse), 6000),
    "code: statistics": (inspect.getsource(statistics), 4500),
    "docs: special names": (topics["specialnames"], 5500),
    "docs: types": (topics["types"], 5000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--copies", type=int, default=1, choices=range(1, 17), metavar="1..16")
    arguments = parser.parse_args()
    if (version := platform.python_version()) != PYTHON_OF_THE_DOCS:
        print(
            f"Four texts are from Python {version}, and the docs' are from {PYTHON_OF_THE_DOCS}. "
            "Figures measured on them may differ.",
            file=sys.stderr,
        )
    tokenizer = Tokenizer.from_pretrained(DEFAULT_MODEL)
    with arguments.output.open("w") as file:
        for name, (text, tokens) in TEXTS.items():
            starts = [start for start, _ in tokenizer.encode(text).offsets]
            for shift in range(0, arguments.copies * SHIFT_TOKENS, SHIFT_TOKENS):
                start, cut, end = (
                    starts[shift + n] for n in (0, tokens, tokens + REFERENCE_TOKENS)
                )
                row = {"id": name, "prompt": text[start:cut], "reference": text[cut:end]}
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
