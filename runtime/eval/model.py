"""An engine as a model of lm-evaluation-harness, which answers as its `hf` back end does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from tqdm import tqdm

from ...models.errors import TemplateError
from ..engine.core import Engine
from ..engine.stats import Stats
from ..errors import RowError, SetupError
from ..requests.failures import Warnings
from ..requests.rows import Request, Result, Score
from ..requests.scored_texts import MOST_CONTINUATIONS, MOST_SIZE, start_token

USUAL_MAX_TOKENS = 256
# From a task's `generation_kwargs`, which have transformers' names, to a request's fields.
GENERATION_NAMES = {
    "max_gen_toks": "max_tokens",
    "min_new_tokens": "min_tokens",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
}


class EngineLM(TemplateLM):
    """Pass it to `lm_eval.simple_evaluate` as the model. Raises SetupError if a request fails."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        if not isinstance(engine, Engine) or engine.model.tokenizer is None:
            raise SetupError("EngineLM takes an engine, as in EngineLM(Engine.load(name))")
        self._engine, self._text = engine, engine.model.tokenizer
        self._warnings = Warnings()
        self.max_length = engine.max_len
        self.calls: list[Stats] = []  # one for each kind of request that was served

    @property
    def eot_token_id(self) -> int:
        end = self._text.end_token
        return self.prefix_token_id if end is None else end

    @property
    def prefix_token_id(self) -> int:
        try:
            return start_token(self._engine.model)
        except RowError as error:
            raise SetupError(str(error)) from None

    @property
    def tokenizer_name(self) -> str:
        return self._engine.model.name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a chat template has written the start token already
            start = self._text.template.special_tokens.get("bos_token")
            add_special_tokens = not (start and string.startswith(start))
        return self._text.encode_all([string], add_special_tokens)[0]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        sampling = self._engine.intake.sampling
        options = not add_generation_prompt, sampling.date, sampling.chat_template
        try:
            return self._text.template.render(chat_history, sampling.chat_template_kwargs, *options)
        except TemplateError as error:
            raise SetupError(str(error)) from None

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        """A question's choices come one by one, and go to the engine as one row."""
        by_prompt: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, ((_, text), context, tokens) in enumerate(requests):
            if not 0 < len(tokens) <= self.max_length:
                raise SetupError(
                    f"the continuation {text[:60]!r} has {len(tokens):,} tokens after its "
                    f"context, and must have 1 to {self.max_length:,}"
                )
            kept = self._last_tokens(context, self.max_length + 1 - len(tokens))
            by_prompt[tuple(kept)].append(index)
        size = max(1, min(MOST_CONTINUATIONS, MOST_SIZE // (self.max_length + 1)))
        groups = [
            (prompt, indices[first : first + size])
            for prompt, indices in by_prompt.items()
            for first in range(0, len(indices), size)
        ]
        rows = (
            Request(
                prompt_token_ids=list(prompt),
                score_continuations=[requests[index][2] for index in indices],
                truncate_prompt_tokens=0,
            )
            for prompt, indices in groups
        )
        answers = [(0.0, False)] * len(requests)
        for row, result in self._results(rows, len(groups), "Scoring"):
            for index, score in zip(groups[row][1], _scores(result), strict=True):
                answers[index] = score.logprob, score.greedy
                self.cache_hook.add_partial("loglikelihood", requests[index][0], answers[index])
        return answers

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        filled = [index for index, request in enumerate(requests) if request.args[0]]
        rows = (
            Request(prompt="", score_continuations=[self.tok_encode(requests[index].args[0])])
            for index in filled
        )
        answers = [0.0] * len(requests)
        for row, result in self._results(rows, len(filled), "Scoring texts"):
            index, [score] = filled[row], _scores(result)
            answers[index] = score.logprob
            self.cache_hook.add_partial(
                "loglikelihood_rolling", requests[index].args, score.logprob
            )
        return answers

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        rows = (self._generation(*request.args) for request in requests)
        answers = [""] * len(requests)
        for index, result in self._results(rows, len(requests), "Generating"):
            # Decoded without its prompt, as by `hf`: some tokenizers then drop a leading space.
            text = self._text.continuation([], result.token_ids)
            answers[index] = postprocess_generated_text(text, result.meta["until"], None)
            self.cache_hook.add_partial("generate_until", requests[index].args, answers[index])
        return answers

    def _generation(self, context: str, given: dict[str, Any]) -> Request:
        asked: dict[str, Any] = dict(normalize_gen_kwargs(given, USUAL_MAX_TOKENS))
        stops = [*asked.pop("until"), self._text.template.special_tokens.get("eos_token")]
        stops = list(filter(None, stops))
        asked.setdefault("temperature", 1.0 if asked.pop("do_sample") else 0.0)
        if asked.pop("num_beams", 1) != 1:
            raise SetupError("a task asks for beam search, which is not supported")
        for name in sorted(asked.keys() - GENERATION_NAMES.keys()):
            self._warnings.once(f"the task's generation setting {name!r} has no effect")
        if asked["max_gen_toks"] >= self.max_length:
            raise SetupError(
                f"a task generates up to {asked['max_gen_toks']:,} tokens, which leaves no room "
                f"for a prompt in a context of {self.max_length:,}; lower its max_gen_toks"
            )
        room = self.max_length - asked["max_gen_toks"]
        return Request(
            prompt_token_ids=self._last_tokens(self.tok_encode(context), room),
            stop=stops,
            n=1,
            truncate_prompt_tokens=0,
            meta={"until": stops},
            **{own: asked[name] for name, own in GENERATION_NAMES.items() if name in asked},
        )

    def _last_tokens(self, context: list[int], room: int) -> list[int]:
        if len(context) > room:
            self._warnings.once(f"some prompts lose their start, to fit {self.max_length:,} tokens")
        return context[-room:] or [self.prefix_token_id]

    def _results(
        self, rows: Iterable[Request], count: int, title: str
    ) -> Iterator[tuple[int, Result]]:
        """Each with its row's index, as they finish."""
        with tqdm(desc=title, total=count, unit="row", disable=None) as bar:
            for result in self._engine.generate(rows):
                if error := result.error:
                    raise SetupError(f"a request failed with {error.code}: {error.message}")
                bar.update()
                yield result.line - 1, result
        self.calls.append(self._engine.stats)


def _scores(result: Result) -> list[Score]:
    assert result.continuations, "the row asked for scores"
    return result.continuations
