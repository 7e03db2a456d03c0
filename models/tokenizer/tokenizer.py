"""Text to token ids and back, by the checkpoint's tokenizer.json."""

import re
from functools import cache, cached_property, lru_cache
from itertools import islice

from ..chat import ChatTemplate
from ..checkpoint import Checkpoint
from .loading import load_codec

# Some tokenizers drop a text's leading space, so a continuation is decoded behind a few tokens.
CONTEXT_TOKENS = 6
FALLBACK_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# GPT-2's alphabet: a printable byte stands for itself, and the others are numbered from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)
}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._codec = load_codec(checkpoint)
        self.template = ChatTemplate(checkpoint)
        self.size: int = max(self._codec.get_vocab().values()) + 1
        self.end_token = self._codec.token_to_id(self.template.special_tokens.get("eos_token", ""))
        added = self._codec.get_added_tokens_decoder().items()
        self.added_ids = {token.content: token_id for token_id, token in added}
        # Those that a result's text leaves out, by their own text.
        self.special_ids = {token.content: token_id for token_id, token in added if token.special}
        self._special = frozenset(self.special_ids.values())
        self.spell, self.text_bytes = cache(self._spell), cache(self._text_bytes)
        self.encode_marker = lru_cache(maxsize=256)(self._encode_marker)
        decoder = self._codec.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["a", "Ġ", "b"]) == "a b"
        self._has_byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text], add_special_tokens=True)[0]

    def encode_all(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """On all cores, and without holding the interpreter's lock."""
        encodings = self._codec.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def encode_continuation(self, prompt: list[int], text: str) -> list[int]:
        """The tokens that add `text` to `prompt`; alone, it may get a leading space."""
        context = self._codec.decode(self._context(prompt))
        before, whole, alone = self.encode_all([context, context + text, text], False)
        return whole[len(before) :] if whole[: len(before)] == before else alone

    def continuation(
        self, prompt: list[int], tokens: list[int], keeps_special: bool = False
    ) -> str:
        """The text that `tokens` add to `prompt`."""
        decode, skips = self._codec.decode, not keeps_special
        for context in (self._context(prompt), self._anchor):
            before, whole = decode(context, skips), decode(context + tokens, skips)
            # Else stray bytes have spoilt the context's last character.
            if whole.startswith(before):
                return whole[len(before) :]
        return decode(tokens, skips)

    def special_among(self, tokens: list[int]) -> str:
        """A pattern for the texts of those that are special."""
        texts = filter(None, map(self._codec.id_to_token, self._special.intersection(tokens)))
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"

    def token_bytes(self, token_id: int) -> bytes:
        """What the token stands for, special or not. It may be a part of a character."""
        piece = self._codec.id_to_token(token_id) or ""
        if self._is_byte_level and set(piece) <= BYTE_OF_CHARACTER.keys():
            return bytes(map(BYTE_OF_CHARACTER.__getitem__, piece))
        if self._has_byte_fallback and (byte := FALLBACK_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self.spell(token_id).encode()

    def to_json(self) -> str:
        return self._codec.to_str()

    @cached_property
    def _anchor(self) -> list[int]:
        """A word, to decode behind where no prompt can serve."""
        if self._codec.token_to_id("a") is None:  # a vocabulary of whole words may lack it
            return [next(token for token in range(self.size) if token not in self._special)]
        return self.encode_all(["a"], add_special_tokens=False)[0]

    def _encode_marker(self, text: str) -> list[int]:
        """As within a text, where no space is put before it."""
        before, whole, alone = self.encode_all(["\n", "\n" + text, text], False)
        return whole[len(before) :] if whole[: len(before)] == before else alone

    def _spell(self, token: int) -> str:
        """One token's text, special or not, with any leading space."""
        anchor = self._anchor
        before, whole = (self._codec.decode(ids, False) for ids in (anchor, [*anchor, token]))
        return whole.removeprefix(before)

    def _text_bytes(self, token: int) -> bytes:
        """What the token adds to a result's text."""
        return b"" if token in self._special else self.token_bytes(token)

    def _context(self, prompt: list[int]) -> list[int]:
        """The prompt's last tokens that have text, from a character's start."""
        spoken = filter(self.text_bytes, reversed(prompt))
        context = [*islice(spoken, CONTEXT_TOKENS)][::-1]
        for start in range(len(context)):
            # Half a character would join the new bytes and change them.
            if "\ufffd" not in self._codec.decode(context[start:]):
                return context[start:]
        return self._anchor if context else []
