"""Settings, their limits, and the order in which their sources count."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..presets import shipped
from .errors import SetupError, log

T = TypeVar("T")
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Share = Annotated[float, Meta(gt=0, le=1)]
StopString = Annotated[str, Meta(min_length=1, max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-1e9, le=1e9)]
MOST_RIVALS = 20  # the likeliest tokens that are reported beside a logprob
Rivals = Annotated[int, Meta(ge=0, le=MOST_RIVALS)]
Mode = Literal["dense", "sparse", "lossless", "evict"]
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
    top_p: Share = 1.0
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
    logprobs: Rivals | None = None
    prompt_logprobs: Rivals | None = None
    response_format: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] = 0  # 0 is off; -1: what fits

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Sparsity(Settings, frozen=True):
    selector: Literal["lowbit", "minmax"]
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

    @property
    def block_layout(self) -> tuple[int, int, int]:
        return self.block_size, self.sink_blocks, self.local_blocks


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


class Placement(Settings, frozen=True):
    revision: str | None = None
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    backend: Literal["auto", "triton", "torch"] = "auto"
    quantization: Literal["fp8"] | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=64)] = 1

    @property
    def precision(self) -> dict[str, Any]:
        """The settings that quantise, which change the output."""
        return {"quantization": self.quantization, "kv_cache_dtype": self.kv_cache_dtype}


def fp8_flags(settings: dict[str, Any]) -> list[str]:
    """The flags that quantise as these settings do."""
    names = (name for name in Placement().precision if settings.get(name) == "fp8")
    return [f"--{name.replace('_', '-')} fp8" for name in names]


SETTING_NAMES = {name for group in Settings.__subclasses__() for name in group.__struct_fields__}


class Preset(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A preset file."""

    format: Literal[1] = 1
    description: str = ""
    mode: Mode
    sparsity: dict[str, Any] = {}
    eviction: dict[str, Any] = {}
    sampling: dict[str, Any] = {}


class Options(Struct, frozen=True, kw_only=True):
    """A preset with the flags laid over it."""

    name: str
    mode: Mode
    sparsity: Sparsity
    eviction: Eviction
    sampling: dict[str, Any]  # only what was set: the checkpoint supplies the rest
    capacity: Capacity
    placement: Placement
    is_default: bool = False  # no mode was asked for, so the model may decide

    @property
    def tuning(self) -> dict[str, Any]:
        """The settings that the mode has a use for."""
        own = self.eviction if self.mode == "evict" else self.sparsity
        return {} if self.mode == "dense" else msgspec.structs.asdict(own)

    @classmethod
    def resolve(cls, preset: str | Path | None, flags: dict[str, Any]) -> Self:
        if preset is None:
            return msgspec.structs.replace(cls.resolve("sparse", flags), is_default=True)
        if unknown := set(flags) - SETTING_NAMES:
            raise SetupError(f"there is no setting named {unknown.pop()!r}")
        flags = {name: value for name, value in flags.items() if value is not None}
        stored = read_preset(preset)
        try:
            # Not strict: YAML reads 1e-3 as a string.
            whole = read_preset("sparse").sparsity | stored.sparsity
            sparsity = msgspec.convert(whole, Sparsity, strict=False)
            whole = read_preset("evict").eviction | stored.eviction
            eviction = msgspec.convert(whole, Eviction, strict=False)
            msgspec.convert(stored.sampling, Sampling, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"preset {preset}: {explain(error)}") from None
        for name, kind in (("quantization", "weights"), ("kv_cache_dtype", "cache")):
            if flags.get(name, "fp8") not in ("fp8", getattr(Placement(), name)):
                raise SetupError(f"{name} {flags[name]!r} is not supported; for the {kind}, fp8 is")
        try:
            Sampling().updated(flags)
            sampling = {name: flags[name] for name in Sampling.__struct_fields__ if name in flags}
            return cls(
                name=Path(preset).stem,
                mode=stored.mode,
                sparsity=sparsity.updated(flags),
                eviction=eviction.updated(flags),
                sampling=stored.sampling | sampling,
                capacity=Capacity().updated(flags),
                placement=Placement().updated(flags),
            )
        except msgspec.ValidationError as error:
            raise SetupError(f"bad setting {explain(error)}") from None

    @classmethod
    def for_job(cls, preset: str | Path | None, flags: dict[str, Any]) -> Self:
        """As `resolve`, for flags that are meant for this preset alone."""
        options = cls.resolve(preset, flags)
        check_eviction_flags([options], flags)
        if idle := (flags.keys() & Sparsity.__struct_fields__) - options.tuning.keys():
            log.warning("%s mode has no use for %s", options.mode, ", ".join(sorted(idle)))
        return options

    def sampling_over(self, generation_config: dict[str, Any]) -> Sampling:
        """The job's sampling: these options, else the checkpoint's, else greedy."""
        suggested = {"max_tokens": generation_config.get("max_new_tokens")}
        suggested["repetition_penalty"] = generation_config.get("repetition_penalty")
        if generation_config.get("do_sample") is not False:
            suggested |= {name: generation_config.get(name) for name in ("top_p", "top_k", "min_p")}
            usual = 1.0 if generation_config.get("do_sample") else None
            suggested["temperature"] = generation_config.get("temperature", usual)
        try:
            return Sampling().updated(suggested | self.sampling)
        except msgspec.ValidationError as error:
            raise SetupError(f"generation_config.json: {explain(error)}") from None


def check_eviction_flags(modes: list[Options], flags: dict[str, Any]) -> None:
    """A budget that nothing keeps would be found out only when memory ran short."""
    given = [name for name in Eviction.__struct_fields__ if flags.get(name) is not None]
    if given and all(options.mode != "evict" for options in modes):
        raise SetupError(f"--{given[0].replace('_', '-')} is a setting of eviction; add --evict")


def explain(error: msgspec.ValidationError) -> str:
    """The error with its field first: "top_p: Expected `float` <= 1.0"."""
    problem, _, field = str(error).partition(" - at `$.")
    return f"{field.rstrip('`')}: {problem}" if field else problem


def read_yaml(name: str | Path, named: dict[str, Path], kind: str, schema: type[T]) -> T:
    """One of the `named` files, or else the user's own file."""
    path = named.get(str(name), Path(name))
    if not path.is_file():
        raise SetupError(f"{kind} {name} is no file, and none of: {', '.join(named)}")
    try:
        return msgspec.yaml.decode(path.read_bytes(), type=schema, strict=False)
    except (msgspec.DecodeError, OSError) as error:
        raise SetupError(f"{kind} {name}: {error}") from None


def read_preset(name: str | Path) -> Preset:
    return read_yaml(name, shipped("decoding"), "preset", Preset)
