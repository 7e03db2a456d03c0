"""A sample's text and its stop, token by token, against decoding it all at once."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.tokenizer import Tokenizer
from sparsegen.runtime.config.settings import Sampling
from sparsegen.runtime.requests.continuation import Continuation
from support.vocabularies import byte_fallback, byte_level, saved

PIECES = ["a", "b", " ", "\n", "é", "😀", "\ufffd"]


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(Checkpoint(str(saved(request.param(), tmp_path_factory.mktemp("tokenizer")))))


def any_ids(tokenizer):
    """Whole characters, parts of them, special tokens, and ids that the tokenizer lacks."""
    characters = tokenizer.encode_all([*PIECES, "aéb", "éé", "</s>"], add_special_tokens=False)
    whole = [*characters, *(ids[1:] for ids in characters)]
    parts = st.sampled_from(sorted({token for ids in whole for token in ids}))
    single = (parts | st.integers(0, tokenizer.size + 1)).map(lambda token: [token])
    runs = st.lists(st.sampled_from(characters) | st.sampled_from(whole) | single, max_size=12)
    return runs.map(lambda runs: [token for run in runs for token in run]).filter(len)


def stops_of(pieces):
    stop = st.lists(st.sampled_from(pieces), min_size=1, max_size=3).map("".join)
    return st.lists(stop, min_size=1, max_size=3)


def sample_of(tokenizer, prompt, output, **options):
    sequence = SimpleNamespace(tokens=[*prompt], prompt=len(prompt), limit=len(prompt + output))
    outline = SimpleNamespace(tokenizer=tokenizer, dtype=torch.float32)
    continuation = Continuation(sequence, Sampling(**options), frozenset(), outline, None)
    assert any(map(continuation.take, output))
    return continuation.sample()


def test_any_ids_stop_where_their_whole_text_first_holds_a_stop(tokenizer):
    @settings(max_examples=400)
    @given(any_ids(tokenizer), any_ids(tokenizer), stops_of(PIECES))
    def check(prompt, output, stops):
        for end in range(1, len(output) + 1):
            text = tokenizer.continuation(prompt, output[:end])
            # The text may end in a character that is not finished yet.
            if any(stop in text.rstrip("\ufffd") for stop in stops):
                break
        cut = min((text.index(stop) for stop in stops if stop in text), default=None)
        sample = sample_of(tokenizer, prompt, output, stop=stops)
        assert (sample.token_ids, sample.text) == (output[:end], text[:cut])
        assert sample.finish_reason == ("length" if cut is None else "stop")

    check()


def test_no_stop_counts_that_ends_within_min_tokens(tokenizer):
    readable = PIECES[:-1]
    texts = st.lists(st.sampled_from(readable), min_size=1, max_size=12).map("".join)

    @settings(max_examples=200)
    @given(texts, stops_of(readable), st.integers(0, 12))
    def check(written, stops, min_tokens):
        [prompt, output] = tokenizer.encode_all(["a", written], add_special_tokens=False)

        def text_of(count):
            return b"".join(map(tokenizer.token_bytes, output[:count])).decode(errors="ignore")

        for end in range(1, len(output) + 1):
            text = text_of(end)
            places = range(len(text_of(min_tokens)) + 1, len(text) + 1)
            starts = [at - len(s) for at in places for s in stops if text[:at].endswith(s)]
            if starts:
                break
        sample = sample_of(tokenizer, prompt, output, stop=stops, min_tokens=min_tokens)
        assert (sample.token_ids, sample.text) == (output[:end], text[: min(starts, default=None)])

    check()


def test_the_output_is_not_decoded_for_every_token(tokenizer, monkeypatch):
    calls, decode = [], tokenizer.continuation
    monkeypatch.setattr(tokenizer, "continuation", lambda *ids: calls.append(1) or decode(*ids))
    prompt, output = tokenizer.encode_all(["a", "😀\n" * 500 + "z"], add_special_tokens=False)
    assert sample_of(tokenizer, prompt, output, stop="z").finish_reason == "stop"
    assert len(calls) == 2  # to confirm the stop, and for the result
