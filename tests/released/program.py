"""A user's program, which names everything that is public. It must run unchanged for ever."""

from pathlib import Path

from sparsegen.runtime import Engine, Request, Result, SetupError

PLACEMENT = {
    "revision": "main",
    "device": "cpu",
    "dtype": "float32",
    "backend": "torch",
    "quantization": None,
    "kv_cache_dtype": "auto",
    "tensor_parallel_size": 1,
}
CAPACITY = {
    "max_model_len": 400,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "gpu_memory_utilization": 0.9,
    "kv_cache_tokens": 4096,
    "prefix_caching": False,
    "enforce_eager": True,
}
SAMPLING = {
    "max_tokens": 10,
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 50,
    "min_p": 0.01,
    "seed": 7,
    "n": 2,
    "min_tokens": 2,
    "stop": ["zz"],
    "stop_token_ids": [10],
    "ignore_eos": True,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "logit_bias": {101: 2.0},
    "logprobs": 1,
    "prompt_logprobs": 1,
    "response_format": {"type": "text"},
    "chat_template_kwargs": {"separator": "#"},
    "continue_final_message": True,
    "truncate_prompt_tokens": 6,
}
SPARSITY = {
    "selector": "lowbit",
    "key_bits": 4,
    "scale_tokens": 16,
    "sparse_ratio": 0.25,
    "block_size": 4,
    "min_blocks": 5,
    "local_blocks": 2,
    "sink_blocks": 1,
    "rectify_every": 4,
    "sparse_from": 32,
    "draft_tokens": 3,
}
EVICTION = {
    "kv_budget": 64,
    "evict_every": 8,
    "evict_by": "score",
    "evict_window": 8,
    "evict_pooling": "mean",
    "evict_smoothing": 1,
    "evict_mix": 0.5,
    "protected_tokens": 2,
    "compress_prompts": True,
}
ENGINES = {
    "sampled": {"preset": "dense", **SAMPLING},
    "sparse": SPARSITY,  # a sparse setting asks for the mode
    "resa": {"preset": "resa", "block_size": 4},
    "lossless": {"preset": "lossless", **SPARSITY},
    "evict": {"preset": "evict", **EVICTION},
    "fp8": {"preset": "dense", "quantization": "fp8"},
}
STORY = (
    "It rained for a week, and the river rose over the low road. The baker moved her flour "
    "upstairs, the school shut early, and by Sunday the only way into town was by"
)
CHAT = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two,"}]


def main(model: Path) -> dict:
    """What the program saw, as plain data."""
    seen = {}
    for name, settings in ENGINES.items():
        engine = Engine.load(model, **PLACEMENT | CAPACITY | {"max_tokens": 12} | settings)
        seen[name] = job(engine, [Request(prompt=STORY)])
        engine.close()

    engine = Engine.load(model=str(model), preset=None, device="cpu", max_tokens=4)
    abandoned = engine.generate(requests=(Request(prompt=word) for word in STORY.split()))
    next(abandoned)
    abandoned.close()
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    requests = [
        Request(messages=CHAT, id="chat", meta={"topic": "numbers"}, **SAMPLING),
        Request(prompt_token_ids=[72, 105], line=20),
        Request(prompt="Is it wet?", response_format=schema, max_tokens=8),
        Request(prompt="Rain.", prompt_logprobs=0, max_tokens=0),
        Request(prompt="", id=["any", "value"]),
    ]
    seen["requests"] = job(engine, requests)
    seen["made by hand"] = read_result(Result(id="a", line=1, text="b", token_ids=[98]))

    try:
        Engine.load(model, top_p=2)
    except SetupError as error:
        seen["refusal names the setting"] = "top_p" in str(error)
    return seen


def job(engine, requests):
    results = sorted(engine.generate(requests), key=lambda result: result.line)
    assert all(isinstance(result, Result) for result in results)
    return {"results": list(map(read_result, results)), "stats": read_stats(engine.stats)}


def read_result(result):
    return read_sample(result) | {
        "id": result.id,
        "line": result.line,
        "prompt_tokens": result.prompt_tokens,
        "prompt_logprobs": result.prompt_logprobs,
        "prompt_top_logprobs": read_tops(result.prompt_top_logprobs),
        "samples": result.samples and list(map(read_sample, result.samples)),
        "meta": result.meta,
        "error": result.error and {"code": result.error.code, "says": bool(result.error.message)},
    }


def read_sample(sample):
    return {
        "text": sample.text,
        "token_ids": sample.token_ids,
        "finish_reason": sample.finish_reason,
        "logprobs": sample.logprobs,
        "top_logprobs": read_tops(sample.top_logprobs),
    }


def read_tops(tops):
    return tops and [top and [[x.token_id, x.token, x.logprob] for x in top] for top in tops]


# These follow from the job alone.
COUNTS = """rows failed_rows truncated_rows resumed_rows prompt_tokens output_tokens sparse_tokens
    blocks_skipped draft_rounds acceptance tokens_per_round dense_rows evictions compressed_prompts
    offloaded_prompts replica_deaths backend"""
# These may differ with the machine or the release, so only their types are kept.
MEASURES = """format model mode settings device cached_prompt_tokens load_s elapsed_s
    output_tokens_per_s decode_s decode_tokens kv_read_fraction dense_reads rectifications
    eviction_s peak_row_tokens preemptions steps graph_steps peak_memory_bytes input_lines job
    results_sha256"""


def read_stats(stats):
    counts = {name: getattr(stats, name) for name in COUNTS.split()}
    return counts | {name: type(getattr(stats, name)).__name__ for name in MEASURES.split()}
