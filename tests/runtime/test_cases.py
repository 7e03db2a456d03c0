"""Faults that other engines have shipped. Expected values are those of transformers 5.17."""

import itertools
import shutil

import pytest
import tokenizers
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from sparsegen.runtime import Engine, Request, SetupError
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.loading import load_weights, read_outline
from sparsegen.runtime.worker.memory import WORKSPACE_BYTES
from support.checkpoints import GPT2, GROUPED, SMOL, copy_real, edit_json
from support.engines import generate, load, prompts, token_ids

CHAT = Request(
    messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=20
)
CHAT_IDS = [504, 3575, 282, 4649, 314, 7042, 30, 2]
DAYS = Request(prompt="Monday, Tuesday, Wednesday,", max_tokens=8)
DAYS_IDS = [3635, 11, 3217, 11, 3909, 11, 3502, 11]


@pytest.fixture(scope="module")
def gpt2():
    return load(GPT2)


def test_the_start_token_is_added_once(tmp_path):
    path = str(copy_real(SMOL, tmp_path) / "tokenizer.json")
    codec = tokenizers.Tokenizer.from_file(path)
    codec.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    codec.save(path)
    engine = load(tmp_path)
    [result] = generate(engine, [CHAT])
    assert (result.prompt_tokens, result.token_ids) == (37, CHAT_IDS)
    assert (result.text, result.finish_reason) == ("The capital of France is Paris.", "stop")
    assert engine.model.tokenizer.encode("Hi") == [1, 26843]


def test_end_tokens_from_the_generation_config(tmp_path):
    edit_json(copy_real(SMOL, tmp_path) / "generation_config.json", eos_token_id=[2, 30])
    stopped, ignoring = generate(load(tmp_path), [CHAT, replace(CHAT, ignore_eos=True)])
    assert (stopped.token_ids, stopped.finish_reason) == (CHAT_IDS[:7], "stop")
    assert stopped.text == "The capital of France is Paris"
    assert (len(ignoring.token_ids), ignoring.finish_reason) == (20, "length")


def test_a_stop_string_that_is_a_special_token():
    [result] = generate(load(SMOL), [replace(CHAT, ignore_eos=True, stop=["<|im_end|>"])])
    assert (result.token_ids, result.finish_reason) == (CHAT_IDS, "stop")
    assert result.text == "The capital of France is Paris."


def test_a_stop_string_inside_tokens(gpt2):
    [result] = generate(gpt2, [replace(DAYS, stop=["never", "day, Sat"])])
    assert (result.text, result.finish_reason) == (" Thursday, Fri", "stop")
    assert result.token_ids == DAYS_IDS[:5]


def test_a_character_split_over_tokens(gpt2):
    rows = [
        Request(prompt="😀😀😀😀", max_tokens=n, stop=stop)
        for n, stop in [(4, None), (3, None), (4, "😀")]
    ]
    whole, split, stopped = generate(gpt2, rows)
    assert (whole.token_ids, whole.text) == ([47249, 222, 47249, 222], "😀😀")
    assert split.text == "😀\ufffd"
    assert (stopped.token_ids, stopped.text) == ([47249, 222], "")


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt": ""}, "empty_prompt"),
        ({"messages": []}, "empty_prompt"),
        ({"prompt_token_ids": [50257]}, "invalid_token"),
        ({"prompt_token_ids": [5, -1]}, "invalid_token"),
        ({"prompt_token_ids": [1.5]}, "invalid_request"),
        ({"prompt": " a" * 1024}, "prompt_too_long"),
        ({"prompt": "x\ud83d"}, "invalid_request"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "invalid_request"),
        ({"prompt": "a", "temperature": float("nan")}, "invalid_request"),
        ({"prompt": "a", "stop": [""]}, "invalid_request"),
        ({"prompt": "a", "min_tokens": 9, "max_tokens": 8}, "invalid_request"),
        ({"prompt": "a", "continue_final_message": True}, "invalid_request"),
        ({"messages": [{"role": "user"}]}, "invalid_request"),
        ({"messages": [{"role": "user", "content": "a"}]}, "chat_template"),
    ],
)
def test_a_bad_row_fails_alone(gpt2, fields, code):
    bad, good = generate(gpt2, [Request(**fields), replace(DAYS, max_tokens=1)])
    assert (bad.error.code, good.token_ids) == (code, DAYS_IDS[:1])


def test_past_the_position_table(gpt2):
    long, days = generate(gpt2, [Request(prompt=" a" * 1020, max_tokens=50), DAYS])
    assert (long.text, long.finish_reason, days.token_ids) == (" a a a a", "length", DAYS_IDS)


def test_a_row_that_can_never_fit():
    rows = [Request(prompt=" a" * 600), Request(prompt=" a" * 254, max_tokens=9), DAYS]
    never, outgrown, days = generate(load(GPT2, kv_cache_tokens=256), rows)
    assert never.error.code == outgrown.error.code == "cache_too_small"
    assert "600" in never.error.message and "256" in never.error.message
    assert days.token_ids == DAYS_IDS


def test_preemption_loses_no_state(gpt2):
    rows = [replace(DAYS, temperature=1.0, seed=seed, max_tokens=30) for seed in range(1, 9)]
    small, roomy = load(GPT2, kv_cache_tokens=192), token_ids(gpt2, rows)
    assert token_ids(small, rows) == roomy
    assert small.stats.preemptions > 0 == gpt2.stats.preemptions
    assert token_ids(gpt2, rows[-1:]) == roomy[-1:]
    assert len({tuple(tokens) for tokens in roomy}) == 8


def test_logprobs_are_taken_before_temperature(gpt2):
    [result] = generate(gpt2, [replace(DAYS, temperature=0.5, max_tokens=1, logprobs=2)])
    assert (result.token_ids, result.top_logprobs[0][0].token) == ([3635], " Thursday")
    assert result.logprobs == pytest.approx([-0.2329], abs=1e-4)


def test_a_prompt_is_scored_without_generating(gpt2):
    [result] = generate(gpt2, [replace(DAYS, max_tokens=0, prompt_logprobs=0)])
    expected = [None, -2.2927, -6.5634, -0.3844, -0.7622, -0.2198]
    assert result.prompt_logprobs == pytest.approx(expected, abs=2e-4)
    assert (result.token_ids, gpt2.stats.output_tokens) == ([], 0)


@pytest.mark.gpu
def test_scoring_stays_within_the_memory_budget():
    shape = GROUPED | {
        "model_type": "llama",
        "vocab_size": 151_936,
        "max_position_embeddings": 1024,
    }
    options = Options.resolve("dense", {"kv_cache_tokens": 1 << 16})
    outline = read_outline("wide", options.placement, shape)
    engine = Engine(load_weights(outline, options.placement), options)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    results = generate(engine, prompts(*[1000] * 32), prompt_logprobs=5, max_tokens=0)
    assert [len(result.prompt_logprobs) for result in results] == [1000] * 32
    assert torch.cuda.max_memory_allocated() - held < WORKSPACE_BYTES


def test_no_stop_counts_before_min_tokens(gpt2):
    rows = [replace(DAYS, stop="day", min_tokens=n) for n in (0, 1, 3, 8)]
    assert [(result.text, result.finish_reason) for result in generate(gpt2, rows)] == [
        (" Thurs", "stop"),
        (" Thursday, Fri", "stop"),
        (" Thursday, Friday, Satur", "stop"),
        (" Thursday, Friday, Saturday, Sunday,", "length"),
    ]


def test_numeric_range(gpt2):
    rows = [replace(DAYS, temperature=1e-38), replace(DAYS, temperature=1.0, top_p=1e-9)]
    assert token_ids(gpt2, rows) == [DAYS_IDS] * 2
    assert token_ids(load(GPT2, dtype="float16"), [replace(DAYS, temperature=1e-4)]) == [DAYS_IDS]


@pytest.mark.parametrize("preset", ["dense", "lossless"])
def test_top_p_0_draws_only_the_likeliest_token(tiny, preset):
    engine, rows = load(tiny("llama"), preset=preset, max_tokens=12), prompts(5, 9)
    assert token_ids(engine, rows, temperature=50.0, top_p=0.0) == token_ids(engine, rows)


def test_a_chat_row_gets_the_jobs_date_and_no_word_none(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    source = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(source)
    messages = [{"role": "assistant", "content": None}, {"role": "user", "content": "a"}]
    rows = [Request(messages=messages), Request(prompt="29 Feb 2024||a")]
    chat, plain = generate(load(folder, date="2024-02-29", max_tokens=8), rows)
    assert (chat.prompt_tokens, chat.token_ids) == (14, plain.token_ids)


def test_vocabulary_padded_beyond_the_tokenizer(tmp_path):
    path = copy_real(GPT2, tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["wte.weight"] = torch.cat([tensors["wte.weight"], torch.zeros(47, 768)])
    path.unlink()
    save_file(tensors, path)
    edit_json(tmp_path / "config.json", vocab_size=50_304)
    assert token_ids(load(tmp_path), [DAYS]) == [DAYS_IDS]


def test_a_partial_block_is_not_rounded_away(tiny):
    rows, settings = prompts(10), {"max_tokens": 50, "temperature": 0.0, "ignore_eos": True}
    engine = load(tiny("llama"), preset="resa", **settings)
    dense = load(tiny("llama"), preset="dense", **settings)
    assert token_ids(engine, rows) == token_ids(dense, rows)
    assert (engine.stats.sparse_tokens, engine.stats.kv_read_fraction) == (0, 1.0)


def test_unseeded_repeats_differ_and_a_rerun_does_not(tiny):
    engine, rows = load(tiny("llama"), temperature=1.0, max_tokens=12), prompts(5) * 2
    first, second = token_ids(engine, rows)
    assert first != second
    assert token_ids(engine, rows) == [first, second]
    other_job = load(tiny("llama"), temperature=1.0, max_tokens=12, seed=1)
    assert token_ids(other_job, rows)[0] != first
    assert token_ids(other_job, rows, seed=5) == token_ids(engine, rows[:1], seed=5) * 2


def test_overflowing_logits_fail_their_row_alone(tiny):
    engine = load(tiny("llama"), max_tokens=4)
    expected = token_ids(engine, [[1, 2]])
    engine.model.decoder.vocabulary.embedding[255] = torch.inf
    broken, good = generate(engine, [[255], [1, 2]])
    assert (broken.error.code, [good.token_ids]) == ("non_finite_logits", expected)


def test_requests_stream_and_an_abandoned_job_frees_the_engine(tiny):
    engine = load(tiny("llama"), max_tokens=2)
    expected = token_ids(engine, prompts(40))
    results = engine.generate(Request(prompt=f"{n}") for n in itertools.count())
    assert next(results).finish_reason == "length"
    with pytest.raises(SetupError, match="still generating"):
        next(engine.generate([]))
    results.close()
    assert engine.cache.pool.available == engine.cache.pool.capacity
    assert token_ids(engine, prompts(40)) == expected
    assert token_ids(engine, prompts(40), max_tokens=0) == [[]]
