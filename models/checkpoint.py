"""A checkpoint's files, in a folder or on the Hugging Face hub. Only data is ever read."""

import hashlib
import json
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError

if TYPE_CHECKING:
    from .hub import Snapshot

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
MODELOPT_FILE = "hf_quant_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_ADVICE = (
    "merge it into its base model with PEFT's merge_and_unload() and give the result, or load the "
    "base model with the adapter's folder as --lora (in Python, lora=)"
)
PICKLES = (".bin", ".ckpt", ".pt", ".pth")
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
PROBES, PROBE_BYTES = 1024, 16 << 10
DOWNLOAD_THREADS = 8


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        overrides: dict[str, Any] | None = None,
        config_file: str = "config.json",
    ) -> None:
        """overrides: laid over config.json"""
        self.name = name
        self.revision = revision
        self._overrides, self._config_file = overrides, config_file
        self._folder = Path(name).expanduser()

    @property
    def commit(self) -> str | None:
        """The hub commit that all of its files come from; None for a folder."""
        return self._snapshot.commit if self._snapshot else None

    def find(self, filename: str) -> Path | None:
        """The file on this machine, fetched if need be; None if the checkpoint has none."""
        if self._snapshot:
            return self._snapshot.find(filename)
        path = self._folder / filename
        return path if path.is_file() else None

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        if self._snapshot:
            raise CheckpointError(f"it has no {filename}, on the hub or in this machine's cache")
        if filename == "config.json" and self.find(ADAPTER_CONFIG_FILE):
            raise CheckpointError("it is an adapter; pass it with --lora, and its base with -m")
        raise CheckpointError(f"the folder has no {filename}")

    def read_json(self, filename: str, required: bool = False) -> dict[str, Any]:
        content = self._stored_json(filename, required)
        if filename == "config.json" and self._overrides:
            return _overridden(content, self._overrides)
        return content

    def stored_config(self) -> dict[str, Any]:
        """config.json without the overrides."""
        return self._stored_json("config.json", required=True)

    def _stored_json(self, filename: str, required: bool) -> dict[str, Any]:
        path = self.require(filename) if required else self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise CheckpointError(f"{filename} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} does not hold a JSON object")
        return content

    def tokenizer_settings(self) -> dict[str, Any]:
        return self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")

    def weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        if shards := self.read_json("model.safetensors.index.json").get("weight_map"):
            # Unlike an executor, this pool lets an error or Ctrl-C end the job in mid-download.
            with ThreadPool(DOWNLOAD_THREADS) as threads:
                return list(threads.imap(self.require, sorted(set(shards.values()))))
        raise CheckpointError(self._why_no_weights())

    def fingerprint(self) -> str:
        """Equal for copies of a checkpoint. A file of over 16 MiB is probed at even distances."""
        digest = hashlib.sha256()
        for path in [*filter(None, map(self.find, SMALL_FILES)), *self.weight_files()]:
            size = path.stat().st_size
            digest.update(size.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, size, max(PROBE_BYTES, size // PROBES)):
                    file.seek(start)
                    digest.update(file.read(PROBE_BYTES))
        return digest.hexdigest()

    def _why_no_weights(self) -> str:
        if self.find(ADAPTER_CONFIG_FILE):
            return f"it is a PEFT adapter, and has no weights of the model itself; {ADAPTER_ADVICE}"
        lacks = "it has neither model.safetensors nor an index of shards"
        if self._snapshot or any(path.suffix in PICKLES for path in self._folder.iterdir()):
            return f"{lacks}; pickled weights are never loaded, so save it again as safetensors"
        return lacks

    @cached_property
    def _snapshot(self) -> "Snapshot | None":
        if self._folder.is_dir():
            return None
        if self._folder.suffix in (".json", ".safetensors") and self._folder.is_file():
            raise CheckpointError(f"it is a file; name the folder that holds {self._config_file}")
        from .hub import Snapshot  # slow to import, and a folder needs none of it

        return Snapshot(self.name, self.revision, self._config_file)


def name_and_revision(given: str) -> tuple[str, str | None]:
    """Of a folder, or of a hub name that may end in @revision."""
    name, _, revision = given.partition("@")
    return (given, None) if Path(given).expanduser().is_dir() else (name, revision or None)


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An entry is replaced whole. A wrapper's `text_config` is kept, and takes the entries too."""
    changed = config | overrides
    inner, own = config.get("text_config"), overrides.get("text_config") or {}
    if isinstance(inner, dict) and isinstance(own, dict):
        for_both = {name: value for name, value in overrides.items() if name != "text_config"}
        changed["text_config"] = _overridden(inner, for_both | own)
    # transformers 5 saves in `rope_parameters` what model cards and users set beside it.
    if isinstance(rope := config.get("rope_parameters"), dict) and "rope_theta" in rope:
        kept = {key: changed.get(key, rope[key]) for key in ROPE_BASICS if key in rope}
        changed |= kept
        if "rope_parameters" not in overrides:
            changed["rope_parameters"] = kept if "rope_scaling" in overrides else rope | kept
    if "rope_parameters" in overrides and "rope_scaling" not in overrides:
        changed.pop("rope_scaling", None)
    return changed
