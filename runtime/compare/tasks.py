"""Seeded long-context tasks, for a comparison without a file of prompts.

They are plain completions, which base and chat models can both do. The long text is Python's
language reference, which every installation has.
"""

import random
from pydoc_data.topics import topics
from typing import NamedTuple

from ...models.costs import attention_channels, token_weights
from ...models.decoder import Decoder
from ...models.tokenizer import Tokenizer
from ..engine.core import Engine
from ..engine.instruments import Instruments
from ..errors import SetupError
from ..requests.rows import Request
from .cases import Case
from .scoring import Answer


class Size(NamedTuple):
    rows: int
    prompt: int
    output: int


LARGEST = {"cuda": Size(48, 32_768, 256), "cpu": Size(12, 4096, 96)}
PREFILL_FLOPS = {"cuda": 8e15, "cpu": 6e12}  # of one arm: about half a minute, or less
SHORTEST_PROMPT = 512
VAULTS = ["amber", "birch", "coral", "dune", "ember", "frost"]
CUE_TOKENS = 8


class Tasks:
    def __init__(self, tokenizer: Tokenizer, size: Size, seed: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._draws = random.Random(seed)
        # Topics repeat whole sections of each other, and a repeat is too easy to continue.
        paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
        text = self._encode("\n\n".join(dict.fromkeys(paragraphs)))
        self._text = text * -(-2 * (size.prompt + size.output) // len(text))
        self._start = tokenizer.encode("")

    def retrieval(self) -> tuple[list[int], list[int], Answer | None]:
        codes = {vault: self._draws.randrange(10**6, 10**7) for vault in VAULTS}
        lines = [f"\n\nThe code of the {vault} vault is {codes[vault]}.\n\n" for vault in VAULTS]
        asked = self._draws.choice(VAULTS)
        # The first token comes from dense prefill, so the question stops short of the code.
        ending = f"\n\nQ: What is the code of the {asked} vault?\nA: The code of the {asked} vault"
        prompt = self._hide(list(map(self._encode, lines)), self._encode(ending))
        return prompt, [], Answer([str(codes[asked])], "contains")

    def copying(self) -> tuple[list[int], list[int], Answer | None]:
        words = sorted(set(filter(str.isalpha, topics["types"].lower().split())))
        listed = " ".join(self._draws.choices(words, k=self._size.output + CUE_TOKENS))
        passage = self._encode(listed)[: self._size.output + CUE_TOKENS]
        cue, rest = passage[:CUE_TOKENS], passage[CUE_TOKENS:]
        hidden = self._encode("\n\nThe pass phrase:\n") + passage + self._encode("\n\n")
        prompt = self._hide([hidden], self._encode("\n\nThe pass phrase, once more:\n") + cue)
        whole_words = self._tokenizer.continuation(prompt, rest).split()[1:-1]
        return prompt, rest, Answer([" ".join(whole_words[:16])], "contains")

    def continuation(self) -> tuple[list[int], list[int], Answer | None]:
        output = self._size.output
        tokens = self._start + self._excerpt(self._size.prompt + output - len(self._start))
        return tokens[:-output], tokens[-output:], None

    def _hide(self, pieces: list[list[int]], ending: list[int]) -> list[int]:
        """A prompt with the pieces at random places in the first three quarters of a text."""
        text = self._excerpt(self._size.prompt - sum(map(len, [self._start, *pieces, ending])))
        self._draws.shuffle(pieces)
        places = sorted((self._draws.randint(0, len(text) * 3 // 4) for _ in pieces), reverse=True)
        for place, piece in zip(places, pieces, strict=True):
            text[place:place] = piece
        return self._start + text + ending

    def _excerpt(self, tokens: int) -> list[int]:
        start = self._draws.randrange(len(self._text) - tokens)
        return self._text[start : start + tokens]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation([], text)


def builtin_cases(engine: Engine, limit: int | None, max_tokens: int | None) -> list[Case]:
    """End-of-sequence is ignored, so that every arm does the same work."""
    assert engine.model.tokenizer, "a checkpoint comes with a tokenizer"
    size = _fitting_size(engine.model.decoder, Instruments(engine).longest_row, max_tokens)
    tasks = Tasks(engine.model.tokenizer, size, engine.stats.settings["seed"])
    kinds = (tasks.retrieval, tasks.copying, tasks.continuation)
    cases = []
    for index in range(size.rows if limit is None else min(size.rows, limit)):
        build = kinds[index % len(kinds)]
        prompt, reference, answer = build()
        request = Request(
            id=f"{build.__name__}-{index // len(kinds) + 1}",
            line=index + 1,
            prompt_token_ids=prompt,
            max_tokens=size.output,
            ignore_eos=True,
        )
        cases.append(Case(request, reference, answer, build.__name__))
    return cases


def _fitting_size(decoder: Decoder, max_len: int, max_tokens: int | None) -> Size:
    """The longest prompts that allow a row of each task, then as many rounds of them as fit."""
    config, device = decoder.config, decoder.device.type
    largest, weights = LARGEST[device], token_weights(decoder)
    channels = sum(map(attention_channels, config.mixers))
    output = min(largest.output, max_len // 8) if max_tokens is None else max_tokens
    prompt, least = min(largest.prompt, max_len - output), max(SHORTEST_PROMPT, 2 * output)
    if prompt < least:
        raise SetupError(
            f"the built-in tasks need rows of {least + output:,} tokens, and at most "
            f"{min(max_len, largest.prompt + output):,} fit; lower --max-tokens, or give a file"
        )

    def rounds(tokens: int) -> int:
        flops = tokens * (2 * weights + tokens * channels)
        return int(PREFILL_FLOPS[device] / (3 * flops))

    while not rounds(prompt) and prompt > least:
        prompt = max(least, prompt * 7 // 8)
    return Size(min(largest.rows, 3 * max(1, rounds(prompt))), prompt, output)
