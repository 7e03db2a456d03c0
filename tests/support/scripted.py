"""A tiny model that writes what a test tells it to, as far as its row's masks allow."""

# ruff: noqa: RUF001

from contextlib import contextmanager

import tokenizers
import torch
import transformers

from .checkpoints import GROUPED, edit_json, save_byte_tokenizer

END = "<|eot|>"
# As in the published tokenizers: some markers are special, and others only added.
SPECIAL = [
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|python_tag|>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
]
ADDED = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜", "<｜tool▁sep｜>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<minimax:tool_call>", "</minimax:tool_call>"),
    *(f"<｜tool▁{word}▁{side}｜>" for word in ("call", "calls") for side in ("begin", "end")),
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ begun }}{% endif %}"
)


def save_scripted(folder, has_markers):
    """Without markers, it has to spell them out in bytes."""
    sizes = GROUPED | {"vocab_size": 320, "max_position_embeddings": 2048, "eos_token_id": 256}
    sizes["num_hidden_layers"] = 1  # the script decides what it says
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    codec.add_special_tokens([END, *SPECIAL] if has_markers else [END])
    codec.add_tokens(ADDED if has_markers else [])
    codec.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token=END, chat_template=TEMPLATE)
    return folder


@contextmanager
def scripted(kernels, tokens):
    """Each row's nth token is the script's, unless that is masked."""
    sample, firsts = kernels.sample, {}

    def favour(logits, draws):
        for row, seed, position in zip(logits, draws.seeds_low, draws.positions, strict=True):
            if (
                position > 0
                and (nth := position - firsts.setdefault(int(seed), int(position))) >= 0
            ):
                row[tokens[min(nth, len(tokens) - 1)]] += 1000
        return sample(logits, draws)

    kernels.sample = favour
    try:
        yield
    finally:
        kernels.sample = sample


def say(engine, text, begun="", **fields):
    """The result of a chat in which the model would write `text` and stop."""
    chat = {
        "messages": [{"role": "user", "content": "?"}],
        "chat_template_kwargs": {"begun": begun},
    }
    row = {"max_tokens": 1000} | ({} if "prompt" in fields else chat) | fields
    with scripted(engine.model.decoder.kernels, engine.model.tokenizer.encode(text + END)):
        [result] = engine.generate([row])
    return result
