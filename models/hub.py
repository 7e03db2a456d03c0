"""One commit of a model on the Hugging Face hub, by way of the hub's own cache on this machine."""

import logging
import time
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub import constants, errors

from .errors import CheckpointError

# Seconds before each further try. The library also retries by itself, but not a dropped
# connection at a file's first request, nor a server's error during the download.
RETRY_WAITS = (2, 10)
NO_CONNECTION = httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError
REFUSALS = {
    errors.HFValidationError: "it is neither a folder nor a hub name",
    errors.GatedRepoError: "it is gated; accept its terms and run `hf auth login`",
    errors.RevisionNotFoundError: "it has no revision {revision!r}",
    errors.RepositoryNotFoundError: "no folder or hub model that you can read has that name",
}

log = logging.getLogger("sparsegen")


class Snapshot:
    """A file counts as absent if the hub says so, or if there is no hub to ask from the start."""

    def __init__(self, name: str, revision: str | None, config_file: str = "config.json") -> None:
        self._name, self._config_file = name, config_file
        self._is_offline = self._must_use_cache(revision)
        # Fetched by the revision's name, so that the cache can resolve that name offline.
        config = self._fetch(config_file, revision)
        if config is None:
            where = "the cache, and the hub is not in use" if self._is_offline else "the hub"
            raise CheckpointError(
                f"it is no folder, and its {config_file} is not in {where}; "
                "check the name, the revision and the network"
            )
        self.commit = config.parent.name
        self._files: dict[str, Path | None] = {}

    def find(self, filename: str) -> Path | None:
        if filename not in self._files:
            # A commit never changes, so the cache's word holds, also that a file is absent.
            cached = hub.try_to_load_from_cache(self._name, filename, revision=self.commit)
            is_absent = cached is not None and not isinstance(cached, str)
            self._files[filename] = None if is_absent else self._fetch(filename, self.commit)
        return self._files[filename]

    def _must_use_cache(self, revision: str | None) -> bool:
        """Whether the machine is offline: by choice, or with the model and no connection."""
        try:
            if hub.try_to_load_from_cache(self._name, self._config_file, revision=revision):
                url = hub.hf_hub_url(self._name, self._config_file, revision=revision)
                hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except NO_CONNECTION:
            log.warning("the hub cannot be reached; using the cached files of %s", self._name)
            return True
        except (httpx.HTTPError, OSError, errors.HFValidationError):
            pass  # fetching meets the same trouble, and retries or names it
        return constants.HF_HUB_OFFLINE

    def _fetch(self, filename: str, revision: str | None) -> Path | None:
        waits = iter(RETRY_WAITS)
        while True:
            try:
                return self._download(filename, revision)
            except (httpx.HTTPError, OSError) as error:
                failure = f"{filename} could not be fetched from the hub: {_cause(error)}"
                if not _may_pass(error):
                    raise CheckpointError(f"its {failure}") from None
                if (wait := next(waits, None)) is None:
                    raise CheckpointError(
                        f"its {failure}; try again later, or set HF_HUB_OFFLINE=1 if the whole "
                        "model is cached"
                    ) from None
                log.warning("%s; trying again", failure)
                time.sleep(wait)

    def _download(self, filename: str, revision: str | None) -> Path | None:
        try:
            path = hub.hf_hub_download(
                self._name, filename, revision=revision, local_files_only=self._is_offline
            )
        except tuple(REFUSALS) as error:
            refusal = next(text for kind, text in REFUSALS.items() if isinstance(error, kind))
            raise CheckpointError(refusal.format(revision=revision)) from None
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # The library says this whenever it got no answer that it knows, as a mirror's 404.
            if self._is_offline or _status(error.__cause__) == 404:
                return None
            raise (error.__cause__ or error) from None
        return Path(path)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    return isinstance(error, httpx.TransportError)


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"it answered with status {status}"
    return str(error).rstrip(".") or type(error).__name__
