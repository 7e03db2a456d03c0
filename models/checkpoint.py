"""A checkpoint's files, in a folder or on the Hugging Face hub. Only data is ever read."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .errors import CheckpointError

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
PROBES, PROBE_BYTES = 1024, 16 << 10


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self._folder = Path(name).expanduser()
        self._fetched: dict[str, Path | None] = {}

    def find(self, filename: str) -> Path | None:
        """The file on this machine, fetched if need be; None if the checkpoint has none."""
        if self._folder.is_dir():
            path = self._folder / filename
            return path if path.is_file() else None
        if filename not in self._fetched:
            self._fetched[filename] = self._fetch(filename)
        return self._fetched[filename]

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        if self._folder.is_dir():
            raise CheckpointError(f"the folder has no {filename}")
        raise CheckpointError(
            f"it is no folder, and its {filename} could not be fetched from the hub; "
            "check the name, the revision and the network"
        )

    def read_json(self, filename: str, required: bool = False) -> dict[str, Any]:
        path = self.require(filename) if required else self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise CheckpointError(f"{filename} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} does not hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        if single := self.find("model.safetensors"):
            return [single]
        if shards := self.read_json("model.safetensors.index.json").get("weight_map"):
            return [self.require(shard) for shard in sorted(set(shards.values()))]
        raise CheckpointError(
            "it has neither model.safetensors nor an index of shards; pickled weights are never "
            "loaded, so save it again as safetensors"
        )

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

    def _fetch(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download  # slow, and a folder needs none of it

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise CheckpointError("it is neither a folder nor a hub name") from None
        except errors.GatedRepoError:
            raise CheckpointError("it is gated; accept its terms and run `hf auth login`") from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"it has no revision {self.revision!r}") from None
        except errors.RepositoryNotFoundError:
            raise CheckpointError(
                "no folder or hub model that you can read has that name"
            ) from None
        except errors.HfHubHTTPError as error:
            raise CheckpointError(f"the hub refused {filename}: {error}") from None
