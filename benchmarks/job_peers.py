"""A whole greedy job in sparsegen, in transformers' `generate`, and one request at a time.

Needs transformers. Takes a workload that names a checkpoint; the default is cpu-gpt2.
"""

import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from sparsegen.runtime import Engine, Request
from sparsegen.runtime.bench.workloads import random_requests, read_workload
from sparsegen.runtime.engine.instruments import Instruments

Outputs = list[list[int]]


def with_sparsegen(engine: Engine, requests: list[Request]) -> Outputs:
    Instruments(engine).clear_cache()
    return [row.token_ids for row in sorted(engine.generate(requests), key=lambda row: row.line)]


def as_one_padded_batch(model: PreTrainedModel, requests: list[Request]) -> Outputs:
    prompts = [request.prompt_token_ids for request in requests]
    width, steps = max(map(len, prompts)), max(request.max_tokens for request in requests)
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts])
    generated = model.generate(
        ids, attention_mask=mask.to(model.device), max_new_tokens=steps, do_sample=False
    )
    pairs = zip(generated[:, width:].tolist(), requests, strict=True)
    return [row[: request.max_tokens] for row, request in pairs]


@torch.inference_mode()
def one_at_a_time(model: PreTrainedModel, requests: list[Request]) -> Outputs:
    outputs = []
    for request in requests:
        ids, cache, tokens = torch.tensor([request.prompt_token_ids], device=model.device), None, []
        for _ in range(request.max_tokens):
            step = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = step.logits.argmax(-1), step.past_key_values
            tokens.append(int(ids))
        outputs.append(tokens)
    return outputs


def main(name: str = "cpu-gpt2") -> None:
    workload = read_workload(name)
    engine = Engine.load(workload.model, temperature=0.0)
    decoder = engine.model.decoder
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=decoder.dtype)
    model.to(decoder.device).generation_config.update(eos_token_id=None, pad_token_id=0)
    requests = workload.requests(engine.model.vocabulary)
    runs: dict[str, Callable[[list[Request]], Outputs]] = {
        "sparsegen": lambda rows: with_sparsegen(engine, rows),
        "transformers, one padded batch": lambda rows: as_one_padded_batch(model, rows),
        "one request at a time": lambda rows: one_at_a_time(model, rows),
    }
    print(f"{name} on {engine.stats.device}, {engine.stats.settings['dtype']}")
    measured = []
    for label, run in runs.items():
        run(random_requests([(16, 4)] * 2, engine.model.vocabulary))
        began = time.perf_counter()
        outputs = run(requests)
        rate = sum(map(len, outputs)) / (time.perf_counter() - began)
        measured.append((rate, outputs))
        our_rate, our_outputs = measured[0]
        same = sum(ours == theirs for ours, theirs in zip(our_outputs, outputs, strict=True))
        print(f"{label}: {rate:,.1f} tokens/s; ours is {our_rate / rate:.1f}x; {same} equal rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
