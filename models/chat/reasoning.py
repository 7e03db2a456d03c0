"""Tells a model's reasoning from its answer. Texts here still have their special tokens."""

import re
from enum import Enum, auto

from .formats import ReasoningFormat


class Stage(Enum):
    UNDECIDED = auto()  # the model may open its reasoning, or answer at once
    REASONING = auto()
    ANSWERING = auto()


def stage_after(prompt: str, form: ReasoningFormat, may_have_begun: bool) -> Stage:
    """may_have_begun: the prompt may go on past the opener, which else has to be its end"""
    prompt = prompt.rstrip()
    if prompt.endswith(form.answer_opener or form.closer):
        return Stage.ANSWERING
    _, opener, begun = prompt.rpartition(form.opener)
    is_open = opener and (not begun or (may_have_begun and form.closer not in begun))
    return Stage.REASONING if is_open else Stage.UNDECIDED


def split_reasoning(
    text: str, form: ReasoningFormat, stage: Stage, is_bound: bool
) -> tuple[str | None, str]:
    """The reasoning, and the rest. Reasoning that is never closed takes all of the text.

    is_bound: a grammar wrote the answer, so any marker in it is the answer's own text
    """
    if is_bound and stage is Stage.ANSWERING:
        return None, text
    # Some models go straight to their thoughts, and write only the closer.
    skips_opener = not (is_bound or form.next_message or stage is Stage.ANSWERING) and (
        form.closer in text and form.opener not in text.partition(form.closer)[0]
    )
    if (stage is Stage.REASONING or skips_opener) and not text.lstrip().startswith(form.opener):
        text = form.opener + text
    opener, closer, following = map(re.escape, (form.opener, form.closer, form.next_message))
    block = re.compile(rf"\s*+{opener}(.*?)(?:{closer}(?:{following})?|\Z)", re.DOTALL)
    thoughts, at = [], 0
    while not (is_bound and thoughts) and (found := block.match(text, at)):
        thoughts.append(found[1])
        at = found.end()
    rest = text[at:]
    if form.next_message and not is_bound and form.opener in rest:  # after a word to the user
        thoughts += block.findall(rest)
        rest = block.sub("", rest)
    return "\n".join(filter(None, map(str.strip, thoughts))) or None, rest


def without_framing(text: str, form: ReasoningFormat) -> str:
    return "\n".join(filter(None, re.split(form.framing, text))) if form.framing else text
