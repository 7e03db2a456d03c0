"""Stop strings: the token at which a sample's text first holds one, and where that text is cut."""

import codecs

from ...models.tokenizer import Tokenizer

UNREADABLE = "\ufffd"
Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopStrings:
    """Follows one sample.

    Only the whole output, decoded at once, says what the text is: a stray byte changes even the
    characters before it. That is too slow for every token. So the tokens' bytes are searched as
    they come, and the output is decoded to confirm a find.
    """

    def __init__(
        self, stops: list[str], tokenizer: Tokenizer, tokens: list[int], min_tokens: int
    ) -> None:
        """tokens: the prompt, in the list that the output will be appended to"""
        self._stops, self._tokenizer = stops, tokenizer
        self._tokens, self._prompt = tokens, len(tokens)
        self._earliest_end = len(tokens) + min_tokens
        self._longest = max(map(len, stops))
        self._wants_unreadable = UNREADABLE in "".join(stops)
        self._decode, self._recent = Utf8Decoder("replace").decode, ""
        self._always_confirms = False

    def is_completed_by(self, token: int) -> bool:
        """For each token in turn, once it has been appended."""
        before, added = len(self._recent), self._decode(self._tokenizer.text_bytes(token))
        recent = self._recent + added
        self._recent = recent[-self._longest :]
        if self._wants_unreadable and UNREADABLE in added:
            self._always_confirms = True  # tokenizers differ in how many they write
        if len(self._tokens) <= self._earliest_end:
            return False
        if not self._always_confirms and self._first(recent, before) is None:
            return False
        return self.cut(self._finished_text(len(self._tokens))) is not None

    def cut(self, text: str) -> int | None:
        """Where the first stop starts, of those that end after the first `min_tokens` tokens."""
        if len(self._tokens) <= self._earliest_end:
            return None
        # An unfinished character, of up to three bytes, can hide the text before it.
        ends = range(self._earliest_end, max(self._earliest_end - 4, self._prompt), -1)
        return self._first(text, max((len(self._finished_text(end)) for end in ends), default=0))

    def _finished_text(self, end: int) -> str:
        """Without what later bytes may yet make a character of."""
        prompt, output = self._tokens[: self._prompt], self._tokens[self._prompt : end]
        return self._tokenizer.continuation(prompt, output).rstrip(UNREADABLE)

    def _first(self, text: str, spared: int) -> int | None:
        """Where it starts, among the stops that end past the first `spared` characters."""
        found = (stop for stop in self._stops if stop in text)
        starts = [text.find(stop, max(spared - len(stop) + 1, 0)) for stop in found]
        return min((start for start in starts if start >= 0), default=None) if starts else None


def special_stop_tokens(stops: list[str], tokenizer: Tokenizer | None) -> set[int]:
    """The text leaves special tokens out, so a stop that spells one must be met by its id."""
    special = tokenizer.special_ids if tokenizer else {}
    return {special[stop] for stop in stops if stop in special}
