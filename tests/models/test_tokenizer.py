import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import CheckpointError
from sparsegen.models.tokenizer import Tokenizer
from support.checkpoints import GPT2, SMOL, edit_json
from support.vocabularies import byte_fallback, byte_level, saved


def test_a_continuation_keeps_its_leading_space_and_prompts_are_never_cut(tmp_path):
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    codec.enable_truncation(2)
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert tokenizer.encode("a b a") == [0, 1, 0]
    assert tokenizer.spell(1) == " b"
    assert tokenizer.continuation([0], [1, 1]) == " b b"
    assert tokenizer.text_bytes(1) == b" b"


def test_a_reference_that_goes_on_with_a_word_gets_no_space(tmp_path):
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "b": 2}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    codec.decoder = tokenizers.decoders.Metaspace()
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert tokenizer.encode("b a") == [0, 2, 0, 1]
    assert tokenizer.encode_continuation([0, 1], "b a") == [2, 0, 1]


@pytest.mark.parametrize(("build", "start"), [(byte_level, ""), (byte_fallback, "<s> ")])
def test_the_bytes_of_a_texts_tokens_spell_it(tmp_path, build, start):
    tokenizer = Tokenizer(Checkpoint(str(saved(build(), tmp_path))))
    text = "aéb a 😀\n" + "".join(map(chr, range(256)))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == (start + text).encode()
    assert tokenizer.token_bytes(2) == b"</s>"
    assert tokenizer.token_bytes(tokenizer.size) == b""


def load(codec, folder):
    return Tokenizer(Checkpoint(str(saved(codec, folder))))


@pytest.mark.parametrize("build", [byte_level, byte_fallback])
def test_a_continuation_is_what_it_adds_to_the_whole_text(tmp_path, build):
    tokenizer, codec = load(build(), tmp_path), build()
    texts = st.lists(st.sampled_from(["a", " b", " ", "\n", "é", "😀", "—", "</s>"])).map("".join)

    @given(texts, texts)
    def check(before, after):
        prompt = tokenizer.encode(before)
        [output] = tokenizer.encode_all([after], add_special_tokens=False)
        whole = codec.decode(prompt) + tokenizer.continuation(prompt, output)
        assert whole == codec.decode(prompt + output)

    check()


def entry(content, special=True, **flags):
    return {"content": content, "special": special, "normalized": False} | flags


def listing(first, *entries):
    return {"added_tokens_decoder": dict(enumerate(entries, first))}


LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
RAW = listing(0, *map(entry, ["<unk>", "<s>", "</s>"]))
SIZE = byte_fallback().get_vocab_size()
NEW = listing(SIZE, entry("<|end|>", rstrip=True), entry("<think>", special=False))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("settings", "added"),
    [
        (LLAMA, None),
        (LLAMA | {"legacy": True}, None),
        (LLAMA | {"legacy": False, "add_prefix_space": False}, None),
        (LLAMA | RAW, None),
        (LLAMA | {"eos_token": entry("</s>", normalized=True) | {"__type": "AddedToken"}}, None),
        (LLAMA | NEW, None),
        (PLAIN, None),
        (PLAIN | RAW, None),
        (PLAIN | NEW, None),
        (PLAIN | {"pad_token": "<pad>", "additional_special_tokens": ["<|end|>", "ab"]}, None),
        (PLAIN | {"eos_token": "<|end|>"}, {"<think>": SIZE, "<|end|>": SIZE + 1}),
    ],
)
def test_ids_are_those_of_transformers(tmp_path, normalized, model_type, settings, added):
    edit_json(tmp_path / "config.json", model_type=model_type)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    if added:
        (tmp_path / "added_tokens.json").write_text(json.dumps(added))
    tokenizer = load(byte_fallback(normalized), tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ["a b", " a  b", "a</s>b", "a </s> b", "<s>a", "<think>ab<|end|> a<pad>é😀\n"]:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.continuation([], ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_tokenizers_give_the_ids_of_transformers(name):
    text = " Hi<|endoftext|> <|im_end|>\n é😀 123"
    expected = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    assert Tokenizer(Checkpoint(name)).encode(text) == expected


def test_a_malformed_token_is_blamed_on_its_file(tmp_path):
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"3": {}})
    with pytest.raises(CheckpointError, match="tokenizer_config"):
        load(byte_level(), tmp_path)


def test_a_vocabulary_of_words_needs_no_unknown_token(tmp_path):
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({"up": 0, "down": 1}))
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(str(tmp_path)))
    assert (tokenizer.continuation([0], [1]), tokenizer.spell(1)) == (" down", " down")
