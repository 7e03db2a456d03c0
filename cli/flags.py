"""Flags that several commands share. None means "not given": the runtime knows the defaults."""

import inspect
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from ..runtime.io.reading import Reading

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _flag(kind: Any, text: str, *names: str, **options: Any) -> Any:
    return Annotated[kind | None, Option(*names, help=text, show_default=False, **options)]


Model = Annotated[
    str, Option("-m", "--model", envvar="GEN_MODEL", metavar="NAME", help="Hub name or folder.")
]
ReportFile = Annotated[Path | None, Option(metavar="FILE", help="Save the report.")]

# The flags of every command that runs an engine.
SHARED: dict[str, Any] = {
    "revision": _flag(str, "Branch, tag or commit on the hub."),
    "hf_overrides": _flag(str, "Entries to lay over the model's config.json.", metavar="JSON"),
    "dtype": _flag(str, "auto, float32 (or float), float16 (or half) or bfloat16."),
    "device": _flag(str, "auto, cpu, cuda or cuda:N."),
    "backend": _flag(str, "auto (Triton on a GPU, else torch), triton or torch."),
    "quantization": _flag(
        str, "fp8: convert the layers' weights at load. fp8-w8a8: their inputs too.", metavar="KIND"
    ),
    "kv_cache_dtype": _flag(str, "auto (the model's) or fp8."),
    "tensor_parallel_size": _flag(
        int, "Split the model over this many devices.", "--tensor-parallel-size", "-tp", metavar="N"
    ),
    "lora": _flag(
        list[str],
        "A PEFT adapter for all rows, or one of several that a row's lora_name chooses.",
        metavar="[NAME=]PATH",
    ),
    "trust_remote_code": _flag(bool, "Accepted, but no code is ever run.", "--trust-remote-code"),
    # Mode
    "sparse": _flag(bool, "Read a part of the cache at long context.", "--sparse"),
    "dense": _flag(bool, "Run the model as it was trained.", "--dense"),
    "lossless": _flag(bool, "Draft sparsely, and keep what a dense pass accepts.", "--lossless"),
    "evict": _flag(bool, "Keep each row's cache to --kv-budget, by deleting entries.", "--evict"),
    "preset": _flag(
        list[str], "A preset's name or file; see `gen presets`.", metavar="NAME_OR_FILE"
    ),
    # Input
    "prompt_field": _flag(
        str, "The field that holds the prompt.  [default: prompt]", metavar="NAME"
    ),
    "chat": _flag(bool, "Send a plain prompt as a user turn.", "--chat"),
    "system": _flag(str, "System message for rows without one; implies --chat."),
    "chat_template": _flag(Path, "A Jinja template in place of the model's.", metavar="FILE"),
    "date": _flag(str, "The day that a chat template takes for today.", metavar="YYYY-MM-DD"),
    "limit": _flag(int, "Take only the first N rows.", min=0, metavar="N"),
    # Sampling
    "max_tokens": _flag(int, "Most tokens to generate for a row.  [default: 256]"),
    "temperature": _flag(float, "0 is greedy."),
    "top_p": _flag(float, "Sample from the likeliest tokens of this total mass."),
    "top_k": _flag(int, "Sample from this many of the likeliest tokens."),
    "min_p": _flag(float, "Drop tokens below this share of the likeliest one's probability."),
    "repetition_penalty": _flag(float, "Above 1, against tokens of the prompt and the output."),
    "presence_penalty": _flag(float, "Taken off the logit of a token that is in the output."),
    "frequency_penalty": _flag(float, "Taken off it for each time that it is there."),
    "min_tokens": _flag(int, "Let no row stop before this many tokens."),
    "logprobs": _flag(int, "Report logprobs, with the K likeliest tokens.", metavar="K"),
    "seed": _flag(int, "For rows without a seed of their own.  [default: 0]"),
    "stop": _flag(list[str], "End a row at this text; may be repeated."),
    "ignore_eos": _flag(bool, "Go on past end-of-sequence tokens.", "--ignore-eos"),
    "return_prompt_token_ids": _flag(
        bool, "Add the prompt's tokens to each result.", "--return-prompt-token-ids"
    ),
    # Reasoning and tools
    "reasoning_parser": _flag(
        str, "Split reasoning from the answer: auto, or a format's name.", metavar="NAME"
    ),
    "thinking_token_budget": _flag(int, "Close the reasoning after this many tokens.", metavar="N"),
    "reasoning_effort": _flag(str, "For the chat template: none, low, medium or high."),
    "tools": _flag(Path, "A JSON list of the tools that the model may call.", metavar="FILE"),
    "tool_choice": _flag(str, "auto, none, required or a tool's name.  [default: auto]"),
    "tool_call_parser": _flag(str, "The calls' format.  [default: the model's]", metavar="NAME"),
    "enable_auto_tool_choice": _flag(
        bool, "Accepted: it always is.", "--enable-auto-tool-choice", hidden=True
    ),
    # Constraints
    "json_schema": _flag(Path, "Hold each answer to this JSON schema.", metavar="FILE"),
    "regex": _flag(str, "Hold each answer to this regular expression.", metavar="PATTERN"),
    "choice": _flag(list[str], "Make each answer one of these texts; to be repeated."),
    # Sparse
    "sparse_ratio": _flag(float, "Share of the blocks that a step reads."),
    "block_size": _flag(int, "Tokens in a block: a power of two, 4 to 256."),
    "min_blocks": _flag(int, "Read at least this many blocks."),
    "local_blocks": _flag(int, "Always read this many of the latest blocks."),
    "sink_blocks": _flag(int, "Always read this many of the first blocks."),
    "rectify_every": _flag(int, "Tokens between dense passes; 0: never."),
    "rectify_newest": _flag(
        bool,
        "Those passes feed the newest token too, and so save a step.",
        "--rectify-newest/--no-rectify-newest",
    ),
    "sparse_from": _flag(int, "Decode densely below this context length."),
    "selector": _flag(str, "How blocks are chosen: lowbit, buckets or minmax."),
    "key_bits": _flag(int, "Bits of a key in the low-bit copy: 1, 2 or 4."),
    "scale_tokens": _flag(int, "Tokens that share that copy's scales: a power of two, 16 to 256."),
    "draft_tokens": _flag(int, "Drafts in a round of --lossless, up to 31; 0: as many as pay."),
    # Sparse prefill
    "sparse_prefill": _flag(
        float, "Long prompts read the blocks that hold this share of attention.", metavar="SHARE"
    ),
    "sparse_prefill_from": _flag(int, "Prefill a shorter prompt densely.  [default: 4096]"),
    # Eviction
    "kv_budget": _flag(int, "Entries that a row may hold under --evict.  [default: 2048]"),
    "evict_every": _flag(int, "Tokens between evictions; 0: 128, or a quarter of a small budget."),
    "evict_by": _flag(str, "score, or age: keep only the first and the latest tokens."),
    "evict_window": _flag(int, "Latest tokens, which stay and whose queries judge; 0: 32."),
    "evict_pooling": _flag(str, "Of the logits of a group of heads: max or mean."),
    "evict_smoothing": _flag(int, "Neighbours that share the most attention among them; odd."),
    "evict_mix": _flag(float, "Weight of attention in the score; the rest is redundancy's."),
    "protected_tokens": _flag(int, "First tokens, which are never evicted."),
    "compress_prompts": _flag(
        bool, "Keep to the budget while a prompt is read, too.", "--compress-prompts"
    ),
    # Capacity
    "max_model_len": _flag(int, "Most tokens in a row, prompt included."),
    "max_num_seqs": _flag(int, "Most rows that run at once."),
    "max_num_batched_tokens": _flag(int, "Most tokens in a step."),
    "gpu_memory_utilization": _flag(float, "Share of the GPU to fill.  [default: 0.94]"),
    "kv_cache_tokens": _flag(int, "Size of the cache, instead of what fits."),
    "no_prefix_caching": _flag(bool, "Share no prompt prefixes.", "--no-prefix-caching"),
    "enable_prefix_caching": _flag(bool, "Share them, as is usual.", "--enable-prefix-caching"),
    "enforce_eager": _flag(bool, "Use no CUDA graphs.", "--enforce-eager"),
}


FILE_FLAGS = ("json_schema", "tools", "chat_template")  # the setting is the file's text


def with_shared(command: Callable[..., None], without: Container[str] = ()) -> Callable[..., None]:
    """Typer reads flags from a signature; this one's `**shared` stands for those of SHARED."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in SHARED.items()
        if name not in without
    ]
    vars(command)["__signature__"] = inspect.Signature([*own, *shared])
    return command


def engine_settings(shared: dict[str, Any]) -> dict[str, Any]:
    """Those of the shared flags that are the engine's settings and were given."""
    from ..runtime.config.settings import SETTING_NAMES
    from ..runtime.config.spellings import SPELLINGS

    given = {name: value for name, value in shared.items() if value is not None}
    warn_of_escapes("--stop", given.get("stop", []))
    warn_of_escapes("--system", [given.get("system", "")])
    given |= {name: _read(name, given[name]) for name in FILE_FLAGS if name in given}
    given["prefix_caching"] = not shared["no_prefix_caching"]
    return {name: value for name, value in given.items() if name in SETTING_NAMES | SPELLINGS}


def chosen_presets(shared: dict[str, Any]) -> list[str]:
    modes = [mode for mode in ("dense", "sparse", "lossless", "evict") if shared[mode]]
    return list(dict.fromkeys(modes + (shared["preset"] or [])))


def one_preset(shared: dict[str, Any]) -> str | None:
    """A mode may be named beside a preset of that mode."""
    from ..runtime.config.options import read_preset
    from ..runtime.errors import SetupError

    presets = chosen_presets(shared)
    others, chosen = presets[:-1], presets[-1] if presets else None
    if chosen and others not in ([], [read_preset(chosen).mode]):
        raise SetupError(f"gen run takes one mode, but got {', '.join(others)} and {chosen}")
    return chosen


def reading(shared: dict[str, Any]) -> "Reading":
    from ..runtime.io.reading import Reading

    return Reading(shared["prompt_field"] or "prompt", bool(shared["chat"]), shared["system"])


def _read(name: str, path: Path) -> str:
    from ..runtime.errors import SetupError

    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--{name.replace('_', '-')} takes a file in UTF-8: {error}") from None


def warn_of_escapes(flag: str, texts: list[str]) -> None:
    """The shell passes '\\n' on as two characters, and they are taken as they come."""
    from ..runtime.errors import log

    for text in texts:
        if re.search(r"\\[nrt]", text):
            log.warning(
                "%s has a backslash and a letter where a line feed or a tab may be meant; for "
                "those, type it in bash or zsh as $'%s'",
                flag,
                text[:60],
            )
