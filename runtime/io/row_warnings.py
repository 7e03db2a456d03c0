"""Warnings of rows that run, but perhaps not as they were meant. Each is given once in a job."""

import difflib
from pathlib import PurePath
from typing import Any, NamedTuple

from ..config.settings import Sampling
from ..errors import log
from ..requests.fields import USUAL, is_same
from ..requests.rows import Request, Result
from .batch_api import Call
from .foreign_fields import COPIED, SERVING
from .forms import Parsed, input_line
from .json_lines import shown

OPTIONS = USUAL.row_with_tools.options

# A row's field names may all be its own, such as ids, and each costs a search and perhaps a line.
MOST_NAMES, MOST_NAME_LENGTH, MOST_UNKNOWN = 4096, 40, 20
OTHERS_DEFAULTS = {
    "max_tokens": "OpenAI and vLLM allow a chat the whole context, and a completion 16",
    "temperature": "OpenAI's is 1",
}


class JobSettings(NamedTuple):
    model: str
    sampling: Sampling
    chosen: frozenset[str]  # its fields that a flag or a preset set
    has_only_named_adapters: bool = False


class RowWarnings:
    def __init__(self, job: JobSettings | None = None) -> None:
        """Without `job`, only the rows' own fields are checked."""
        self._job = job
        self._given, self._names, self._unknown = set[str](), set[str](), 0

    def check(self, parsed: Parsed) -> None:
        request, form = parsed
        call = form if isinstance(form, Call) else None
        for name, value in request.meta.items():
            if name in COPIED:
                self._check_copied(request, name, value)
            elif name not in self._names and len(self._names) < MOST_NAMES:
                self._names.add(name[: MOST_NAME_LENGTH + 1])
                self._check_name(name, call)
        if self._job and isinstance(request, Request):
            self._check_flags(request, self._job)
            if call:
                self._check_body(request, call, self._job)

    def check_adapter(self, request: Request | Result) -> None:
        """Unlike `check`, this is for a table's rows too."""
        if not (self._job and self._job.has_only_named_adapters and isinstance(request, Request)):
            return
        if not request.lora_name:
            self._warn(
                "no adapter",
                request,
                "the row chooses no adapter, so it runs on the base model, as does any other such "
                "row; a JSON row chooses with lora_name, but in a table that is only data",
            )

    def _check_copied(self, request: Request | Result, name: str, value: Any) -> None:
        advice, idle = COPIED[name]
        if name not in self._given and value not in (None, "", [], {}) and not is_same(value, idle):
            self._warn(name, request, f"the field {name!r} is only copied to meta; {advice}")

    def _check_name(self, name: str, call: Call | None) -> None:
        if len(name) > MOST_NAME_LENGTH or name in SERVING or name in OPTIONS:
            return
        if meant := difflib.get_close_matches(name.strip().lower(), OPTIONS, n=1, cutoff=0.87):
            log.warning("the field %r is only copied to meta; did you mean %r?", name, meant[0])
        elif call and name in call.body_names and self._unknown < MOST_UNKNOWN:
            self._unknown += 1
            log.warning("the Batch body's field %r has no effect, and is only copied to meta", name)

    def _check_flags(self, request: Request, job: JobSettings) -> None:
        for name in sorted(job.chosen - self._given):
            own, usual = getattr(request, name, None), getattr(job.sampling, name)
            if own is not None and usual not in (own, [own]):  # a stop may be one string
                self._warn(
                    name,
                    request,
                    f"the row's own {name}, {shown(own)}, wins over the job's {shown(usual)}, here "
                    "and in any other row that has one; if the field is your data, rename it",
                )

    def _check_body(self, request: Request, call: Call, job: JobSettings) -> None:
        for name, others in OTHERS_DEFAULTS.items():
            if getattr(request, name) is None and name not in job.chosen:
                self._warn(
                    f"no {name}",
                    request,
                    f"a Batch body with no {name} gets {getattr(job.sampling, name):g}, whereas "
                    f"{others}; pass --{name.replace('_', '-')} to choose",
                )
        if "model" in self._given or call.model in (None, "", request.lora_name):
            return
        if _stem(str(call.model)) != _stem(job.model):
            self._warn(
                "model",
                request,
                f"the Batch body names the model {shown(call.model)}, and its answer repeats that "
                f"name, but every row runs on {job.model}; -m chooses the model",
            )

    def _warn(self, topic: str, request: Request | Result, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            log.warning("line %d: %s", input_line(request), text)


def _stem(model: str) -> str:
    """A local copy has the hub's name without its owner."""
    return PurePath(model).name.lower()
