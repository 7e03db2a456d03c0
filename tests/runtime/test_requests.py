"""What a program may give an engine, and the options that shape a prompt or its text."""

import re
import shutil

import numpy as np
import pytest
import tokenizers
import torch

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.config.settings import Placement
from sparsegen.runtime.engine.loading import read_outline
from support.checkpoints import edit_json, oracle, oracle_logits
from support.engines import load, prompts, token_ids
from support.scripted import END, say


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny("llama"), max_tokens=np.int64(3), return_prompt_token_ids=True)


def in_order(engine, requests):
    return sorted(engine.generate(requests), key=lambda result: result.line)


def test_a_text_is_a_prompt_and_a_dict_is_a_row(engine):
    row = {"prompt": "ab", "id": "x", "max_new_tokens": 2, "topic": 1, "meta": {"k": 2}}
    usual, text, read = in_order(engine, [Request(prompt="ab"), "ab", row])
    assert (text.token_ids, read.token_ids) == (usual.token_ids, usual.token_ids[:2])
    assert (text.id, read.id, read.meta) == (2, "x", {"k": 2, "topic": 1})
    assert [result.token_ids for result in engine.generate("ab")] == [usual.token_ids]


def test_a_bad_dict_fails_alone_and_keeps_its_data(engine):
    rows = [{"prompt": "a", "id": "x", "best_of": 2, "topic": 1}, {"n": "few"}, {"topic": 1}, "a"]
    refused, mistyped, empty, good = in_order(engine, rows)
    assert (refused.id, refused.meta, refused.error.code) == ("x", {"topic": 1}, "unsupported")
    assert (mistyped.error.message[:2], "one of prompt" in empty.error.message) == ("n:", True)
    assert good.error is None


def test_numpys_integers_are_integers(engine):
    plain = {"prompt_token_ids": [5, 6], "seed": 4, "max_tokens": 9, "n": 2, "line": 7}
    plain |= {"logit_bias": {9: 2.0}, "stop_token_ids": [1], "temperature": 1}
    scalars = {name: np.int32(value) for name, value in plain.items() if isinstance(value, int)}
    inside = {"prompt_token_ids": [*np.array([5, 6])], "logit_bias": {np.int64(9): np.float32(2)}}
    arrays = {"prompt_token_ids": np.array([5, 6]), "stop_token_ids": np.array([1], np.uint8)}
    [expected] = engine.generate([Request(**plain)])
    for changes in (scalars, inside, arrays):
        for row in (plain | changes, Request(**plain | changes)):
            [result] = engine.generate([row])
            assert (result, type(result.line)) == (expected, int)


@pytest.mark.parametrize(("side", "kept"), [(None, "cd"), ("left", "cd"), ("right", "ab")])
def test_either_side_is_truncated_and_echoed(engine, side, kept):
    row = {"prompt": "abcd", "truncate_prompt_tokens": 2, "truncation_side": side, "echo": True}
    cut, short = in_order(engine, [row, kept])
    assert (cut.prompt_token_ids, cut.text) == (short.prompt_token_ids, kept + short.text)


def test_special_tokens_are_added_as_asked(speaker, tmp_path):
    folder = shutil.copytree(speaker(False), tmp_path / "model")
    codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    codec.post_processor = tokenizers.processors.TemplateProcessing(f"{END} $A", None, [(END, 256)])
    codec.save(str(folder / "tokenizer.json"))
    forms = {"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}]}
    rows = [form | {"add_special_tokens": adds} for form in forms for adds in (None, False, True)]
    results = in_order(load(folder, max_tokens=0, return_prompt_token_ids=True), rows)
    starts = [result.prompt_token_ids[0] == 256 for result in results]
    assert starts == [True, False, True, False, False, True]


def test_special_tokens_stay_in_the_text_if_asked(speaker):
    engine = load(speaker(True))
    texts = [say(engine, "a[ARGS]b", skip_special_tokens=skips).text for skips in (True, False)]
    assert texts == ["ab", "a[ARGS]b"]


def test_a_jobs_template_is_not_idle_without_a_word(tiny, caplog):
    engine = load(tiny("llama"), chat_template="{{ 1 }}", max_tokens=1)
    token_ids(engine, [[1]])
    assert caplog.text == ""
    list(engine.generate(["a", "b"]))
    assert caplog.text.count("add --chat") == 1


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 900.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 900.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 900.0}),
        ('{"rope_theta": 20.0}', {"rope_type": "linear", "factor": 3.0, "rope_theta": 20.0}),
    ],
)
def test_an_override_is_as_good_as_an_edited_config(tiny, tmp_path, overrides, rope):
    edited = shutil.copytree(tiny("llama-linear"), tmp_path / "model")
    edit_json(edited / "config.json", rope_parameters=rope)
    [prompt] = prompts(100)
    [tokens] = token_ids(
        load(tiny("llama-linear"), hf_overrides=overrides), [prompt], max_tokens=20
    )
    assert torch.equal(
        oracle_logits(oracle(edited), prompt, tokens).argmax(1), torch.tensor(tokens)
    )
    assert [tokens] != token_ids(load(tiny("llama-linear")), [prompt], max_tokens=20)


@pytest.mark.parametrize(
    ("name", "overrides", "meant"),
    [
        (
            "llama",
            {"rope_scalling": {}, "xyzzy": 1},
            {"rope_scalling": "rope_scaling", "xyzzy": ""},
        ),
        ("llama", {"rope_theta": 9.0, "use_cache": False, "torch_dtype": "float16"}, {}),
        ("gemma3-wrapped", {"rope_local_base_freq": 9.0, "text_config": {"use_cache": False}}, {}),
        (
            "gemma3-wrapped",
            {"text_config": {"sliding_windw": 5}},
            {"sliding_windw": "sliding_window"},
        ),
    ],
)
def test_an_override_that_nothing_reads_is_warned_of(tiny, caplog, name, overrides, meant):
    folder = str(tiny(name))
    caplog.clear()
    read_outline(folder, Placement(device="cpu", hf_overrides=overrides))
    warning = r"sets '(\w+)' to no effect.*read it(?:; did you mean '(\w+)')?"
    assert dict(re.findall(warning, caplog.text)) == meant


def test_an_override_reaches_a_wrappers_text_half(tiny):
    overrides = {"sliding_window": 5, "text_config": {"max_position_embeddings": 99}}
    config = Checkpoint(str(tiny("gemma3-wrapped")), None, overrides).read_json("config.json")
    wanted = {"sliding_window": 5, "max_position_embeddings": 99, "hidden_size": 64}
    assert config["text_config"].items() >= wanted.items()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"regex": "a", "choice": ["a"]}, "one constraint, but got --regex and --choice"),
        ({"regex": "("}, "regex parse error"),
        ({"json_schema": "{"}, "--json-schema is not valid JSON"),
        ({"hf_overrides": "[1]"}, "hf_overrides: Expected `object`"),
        ({"chat_template": "{% if %}"}, "--chat-template: the given chat template is broken"),
        ({"chat_template": "chatml.jinja"}, "give its text"),
        ({"reasoning_effort": "much"}, "reasoning_effort"),
    ],
)
def test_a_bad_setting_stops_the_job(tiny, settings, words):
    with pytest.raises(SetupError, match=words):
        load(tiny("llama"), **settings)
