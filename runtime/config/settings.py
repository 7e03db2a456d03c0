"""The groups of settings, and their limits."""

import datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Share = Annotated[float, Meta(gt=0, le=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-1e9, le=1e9)]
MOST_TOP_LOGPROBS = 20  # the likeliest tokens that are reported beside a logprob
TopCount = Annotated[int, Meta(ge=0, le=MOST_TOP_LOGPROBS)]
Mode = Literal["auto", "dense", "sparse", "lossless", "evict"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
CONSTRAINT_FIELDS = ("response_format", "structured_outputs")
# In tokens. Each is cut to a quarter of a budget that is smaller than four of it.
USUAL_INTERVAL, USUAL_WINDOW = 128, 32


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def updated(self, changes: dict[str, Any]) -> Self:
        """A checked copy with those of `changes` that are its fields and are set."""
        own = {name: changes[name] for name in self.__struct_fields__ if name in changes}
        own = {name: value for name, value in own.items() if value is not None}
        return (
            msgspec.convert(msgspec.structs.asdict(self) | own, type(self), strict=False)
            if own
            else self
        )


class Sampling(Settings, frozen=True):
    max_tokens: Count = 256
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0  # 0 keeps only the likeliest token
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0  # 0 and -1 are off
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    n: Annotated[int, Meta(ge=1, le=1024)] = 1
    min_tokens: Count = 0
    stop: StopString | Annotated[list[StopString], Meta(max_length=256)] = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=4096)] = []
    ignore_eos: bool = False
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=2000)] = {}
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    response_format: dict[str, Any] = {}
    structured_outputs: dict[str, Any] = {}
    tools: Annotated[list[dict[str, Any]], Meta(max_length=1024)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_call_parser: str = "auto"
    reasoning_parser: str | None = None  # None: `auto`, but only for rows that need one
    thinking_token_budget: Annotated[int, Meta(ge=-1, lt=2**31)] = -1  # -1 is off
    reasoning_effort: Effort | None = None
    chat_template: Annotated[str, Meta(pattern=r"\S")] | None = None  # None is the model's
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None: to a plain prompt, and not to messages
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] = 0  # 0 is off; -1: what fits
    truncation_side: Literal["left", "right"] = "left"  # that loses tokens
    skip_special_tokens: bool = True
    echo: bool = False
    return_prompt_token_ids: bool = False
    date: str | None = None  # a chat template's today, as YYYY-MM-DD; None is the clock's

    def __post_init__(self) -> None:
        if self.date is not None:
            try:
                msgspec.convert(self.date, datetime.date)
            except msgspec.ValidationError:
                raise ValueError(f"date: {self.date[:40]!r} is no day as YYYY-MM-DD") from None

    def for_row(self, given: dict[str, Any]) -> Self:
        """As `updated`, but quick, for the fields that a row has set.

        A row's constraint, of either kind, takes the place of the job's.
        """
        if not (own := {name: value for name, value in given.items() if name in SAMPLING_NAMES}):
            return self
        if not own.keys().isdisjoint(CONSTRAINT_FIELDS):
            own = {name: {} for name in CONSTRAINT_FIELDS} | own
        checked = msgspec.convert(own, type(self), strict=False)
        return msgspec.structs.replace(self, **{name: getattr(checked, name) for name in own})

    @property
    def asks_for_more_than_text(self) -> bool:
        shapes = self.response_format or self.structured_outputs or self.tools or self.echo
        reasons = self.reasoning_parser or self.reasoning_effort or self.thinking_token_budget >= 0
        return bool(shapes or reasons or not self.skip_special_tokens)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Sparsity(Settings, frozen=True):
    selector: Literal["lowbit", "buckets", "minmax"]
    key_bits: Literal[1, 2, 4]
    scale_tokens: Literal[16, 32, 64, 128, 256]
    sparse_ratio: Share
    block_size: Literal[4, 8, 16, 32, 64, 128, 256]
    min_blocks: Count
    local_blocks: Positive  # the block being written has no summary, so it is always read
    sink_blocks: Count
    rectify_every: Count  # 0: never
    sparse_from: Count
    draft_tokens: Annotated[int, Meta(ge=0, le=31)]  # of lossless decoding; 0: adaptive
    rectify_newest: bool = False  # the pass feeds the newest token too, in place of a sparse step

    @property
    def block_layout(self) -> tuple[int, int, int]:
        return self.block_size, self.sink_blocks, self.local_blocks


class Prefill(Settings, frozen=True):
    sparse_prefill: Share = 1.0  # of a head's estimated attention mass; 1 is off
    sparse_prefill_from: Count = 4096  # a shorter prompt is read densely
    prefill_density: Share | None = None  # of the blocks, in its place: for random weights

    @property
    def is_sparse(self) -> bool:
        return self.sparse_prefill < 1 or self.prefill_density is not None

    @property
    def in_use(self) -> dict[str, Any]:
        own = msgspec.structs.asdict(self).items() if self.is_sparse else ()
        return {name: value for name, value in own if value is not None}


def prefills_sparsely(settings: dict[str, Any]) -> bool:
    """Of the settings that stats and reports hold."""
    return "sparse_prefill" in settings


class Breakeven(Struct, frozen=True, kw_only=True):
    """What `auto` decides from, in tokens of one row's cache that take as long to read."""

    step_tokens: Count  # what a sparse step costs on top, whatever its rows
    row_tokens: Count  # and what each of its rows does
    sparse_share: Annotated[float, Meta(ge=0, le=1)]  # the cost of a token that it skips
    shared_share: Annotated[float, Meta(ge=0, le=1)]  # and of one that very many rows share


class Eviction(Settings, frozen=True):
    kv_budget: Positive  # entries that a row may hold in each head and layer
    evict_every: Count  # 0: the usual
    evict_by: Literal["score", "age"]
    evict_window: Annotated[int, Meta(ge=0, le=64)]  # the latest tokens judge, and stay; 0: usual
    evict_pooling: Literal["max", "mean"]
    evict_smoothing: Annotated[int, Meta(ge=1, le=255)]
    evict_mix: Annotated[float, Meta(ge=0, le=1)]  # importance's share; the rest is redundancy's
    protected_tokens: Count
    compress_prompts: bool

    def __post_init__(self) -> None:
        if self.evict_smoothing % 2 == 0:
            raise ValueError("evict_smoothing: a width that is centred on a token must be odd")

    @property
    def interval(self) -> int:
        return self.evict_every or max(1, min(USUAL_INTERVAL, self.kv_budget // 4))

    @property
    def window(self) -> int:
        return self.evict_window or max(1, min(USUAL_WINDOW, self.kv_budget // 4))

    @property
    def survivors(self) -> int:
        """Of an eviction, protected ones included."""
        return self.kv_budget - self.interval

    def candidates(self, entries: int) -> range:
        return range(self.protected_tokens, entries - self.window)


class Capacity(Settings, frozen=True):
    """None is worked out from the model and the device."""

    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: Annotated[int, Meta(ge=1, le=8192)] | None = None
    max_num_batched_tokens: Annotated[int, Meta(ge=1, le=131_072)] | None = None
    gpu_memory_utilization: Share = 0.94
    kv_cache_tokens: Positive | None = None
    prefix_caching: bool = True
    enforce_eager: bool = False


W8A8 = "fp8-w8a8"  # FP8 weights and activations


class Placement(Settings, frozen=True):
    revision: str | None = None
    hf_overrides: dict[str, Any] = {}  # laid over config.json
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    backend: Literal["auto", "triton", "torch"] = "auto"
    quantization: Literal["fp8", "fp8-w8a8"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=64)] = 1
    # By name. The one with an empty name serves the rows that choose none.
    lora: Annotated[dict[str, str], Meta(max_length=256)] = {}

    @property
    def precision(self) -> dict[str, Any]:
        """The settings that quantise, which change the output."""
        return {"quantization": self.quantization, "kv_cache_dtype": self.kv_cache_dtype}


def fp8_flags(settings: dict[str, Any]) -> list[str]:
    """The flags that quantise as these settings do."""
    names = (name for name in Placement().precision if settings.get(name) in ("fp8", W8A8))
    return [f"--{name.replace('_', '-')} {settings[name]}" for name in names]


SAMPLING_NAMES = frozenset(Sampling.__struct_fields__)
SETTING_NAMES = {name for group in Settings.__subclasses__() for name in group.__struct_fields__}


def explain(error: msgspec.ValidationError) -> str:
    """The error with its field first: "top_p: Expected `float` <= 1.0"."""
    problem, _, field = str(error).partition(" - at `$.")
    return f"{field.rstrip('`')}: {problem}" if field else problem
