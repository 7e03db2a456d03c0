"""Text to token ids and back, by the checkpoint's tokenizer.json."""

import re
from collections.abc import Callable
from functools import cache

import tokenizers
from tokenizers.decoders import DecodeStream

from .chat import ChatTemplate
from .checkpoint import Checkpoint
from .errors import CheckpointError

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
        path = checkpoint.require("tokenizer.json")
        try:
            self._codec = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"tokenizer.json cannot be read: {error}") from None
        # Some files were saved with these on, and would cut or pad prompts without a word.
        self._codec.no_truncation()
        self._codec.no_padding()
        self.template = ChatTemplate(checkpoint)
        self.size: int = max(self._codec.get_vocab().values()) + 1
        self.end_token = self._codec.token_to_id(self.template.special_tokens.get("eos_token", ""))
        self.spell = cache(self._spell)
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

    def continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add to `prompt`, without special tokens."""
        context = self._context(prompt)
        before, whole = self._codec.decode(context), self._codec.decode(context + tokens)
        return whole[len(before) :] if whole.startswith(before) else self._codec.decode(tokens)

    def streamer(self, prompt: list[int]) -> Callable[[int], str]:
        """A function from each next token to the text that it completes."""
        stream = DecodeStream(self._context(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self._codec, token) or ""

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

    def _spell(self, token: int) -> str:
        """One token's text, special or not, with any leading space."""
        [anchor] = self.encode_all(["a"], add_special_tokens=False)
        before, whole = (self._codec.decode(ids, False) for ids in (anchor, [*anchor, token]))
        return whole.removeprefix(before)

    def _context(self, prompt: list[int]) -> list[int]:
        context = prompt[-CONTEXT_TOKENS:]
        # Half a character would join the new bytes and change them.
        return [] if "\ufffd" in self._codec.decode(context) else context
