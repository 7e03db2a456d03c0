"""Logprobs in the shapes of OpenAI's two endpoints."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..requests.rows import TopLogprob

if TYPE_CHECKING:
    from ...models.tokenizer import Tokenizer


class Scored(NamedTuple):
    """A prompt or a sample. A prompt's first token has no scores."""

    text: str
    token_ids: list[int]
    logprobs: Sequence[float | None] | None
    top_logprobs: Sequence[list[TopLogprob] | None] | None

    def positions(self) -> Iterator[tuple[int, float | None, list[TopLogprob] | None]]:
        none = [None] * len(self.token_ids)
        return zip(self.token_ids, self.logprobs or none, self.top_logprobs or none, strict=True)


def chat_logprobs(sample: Scored, tokenizer: "Tokenizer") -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        utf8 = list(tokenizer.token_bytes(token))
        return {"token": tokenizer.spell(token), "logprob": logprob, "bytes": utf8}

    content = [
        entry(token, logprob)
        | {"top_logprobs": [entry(other.token_id, other.logprob) for other in top or []]}
        for token, logprob, top in sample.positions()
    ]
    return {"content": content}


def text_logprobs(parts: list[Scored], tokenizer: "Tokenizer") -> dict[str, Any]:
    """Of the parts' texts joined: any echoed prompt, and the sample."""
    tokens, logprobs, tops, offsets, start = [], [], [], [], 0
    for part in parts:
        for token, logprob, top in part.positions():
            tokens.append(_name(tokenizer.token_bytes(token)))
            logprobs.append(logprob)
            tops.append(_alternatives(top, tokenizer) if top else None)
        pieces = map(tokenizer.token_bytes, part.token_ids)
        offsets += [start + offset for offset in text_offsets(part.text, pieces)]
        start += len(part.text)
    return {
        "tokens": tokens,
        "token_logprobs": logprobs,
        "top_logprobs": tops if any(tops) else None,
        "text_offset": offsets,
    }


def text_offsets(text: str, pieces: Iterable[bytes]) -> Iterator[int]:
    """For each token's bytes, the character of `text` in which they begin.

    A token that the text leaves out, being special or past a stop, takes no room.
    """
    decoder, at = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for piece in pieces:
        if piece and not 0x80 <= piece[0] < 0xC0:  # it cannot complete a character
            at = _after(text, at, decoder.decode(b"", final=True))
        yield at
        at = _after(text, at, decoder.decode(piece))


def _after(text: str, at: int, characters: str) -> int:
    """Where the text goes on, if it has these characters next."""
    # Some tokenizers drop a text's first space, and some replace each byte of a broken run.
    for form in (characters, characters.removeprefix(" "), "\ufffd" * len(characters.encode())):
        if form.startswith(seen := text[at : at + len(form)]):
            return at + len(seen)
    return at


def _name(piece: bytes) -> str:
    """A part of a character is spelled in bytes, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _alternatives(top: list[TopLogprob], tokenizer: "Tokenizer") -> dict[str, float]:
    """Where two tokens have the same bytes, the less likely goes by its id, as in vLLM."""
    named: dict[str, float] = {}
    for other in top:
        name = _name(tokenizer.token_bytes(other.token_id))
        named[f"token_id:{other.token_id}" if name in named else name] = other.logprob
    return named
