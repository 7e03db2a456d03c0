"""Write rows for `gen compare` in which a question at the end asks for a code hidden in a text.

python benchmarks/retrieval_rows.py --rows 24 --tokens 2048 > retrieval.jsonl
"""

import argparse
import json

from sparsegen.cli.flags import DEFAULT_MODEL
from sparsegen.runtime.compare.tasks import Size, Tasks
from sparsegen.runtime.config.settings import Placement
from sparsegen.runtime.engine.loading import read_outline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tokenizer = read_outline(options.model, Placement()).tokenizer
    assert tokenizer, "a checkpoint comes with a tokenizer"
    tasks = Tasks(tokenizer, Size(options.rows, options.tokens, output=0), options.seed)
    for _ in range(options.rows):
        prompt, _, answer = tasks.retrieval()
        assert answer, "retrieval has an answer"
        print(json.dumps({"prompt_token_ids": prompt, "answer": answer.accepted[0]}))


if __name__ == "__main__":
    main()
