"""`--retry-failed` and `--extend`: a job goes on from an earlier one, whose input may differ.

The rows that stand are copied into a new progress file, and the job resumes from that. The earlier
results stay in place until the new ones are whole, so a crash at any point loses no row.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from msgspec import Raw

from ..engine.stats import Stats
from ..errors import SetupError
from .answers import read_answer
from .destination import OF_INPUT, Destination, check_same
from .identity import Identity, changed_settings
from .json_lines import escape_controls
from .progress import Totals
from .records import Record
from .source import Source
from .writers import read_results

if TYPE_CHECKING:
    from ..requests.intake import Intake


class Revision(NamedTuple):
    retries: bool = False
    extends: bool = False

    def apply(
        self, destination: Destination, source: Source, identity: Identity, intake: "Intake"
    ) -> None:
        """Refuses unless the rows at the destination are of this job, as far as the flags allow."""
        path, finished, progress = destination.path, destination.finished, destination.progress
        if not path or not (finished or progress.identity):
            return
        if progress.has_damaged_header and not progress.identity:
            return  # claiming the destination says so
        if progress.identity and not self._follows(
            progress.path, progress.identity, source, identity
        ):
            for record in progress.good_records():
                if source.checksum_at(record.line) != record.input_crc32:
                    _refuse(path, f"line {record.line:,} had succeeded, and is no longer the same")
        if finished:
            if not self._follows(path, finished.job or {}, source, identity):
                self._check_corrections(path, finished, source)
            has_failures = self.retries and finished.failed_rows
            if not has_failures and not changed_settings(finished.job or {}, identity):
                return
        elif progress.is_of(identity) and not self.retries:
            return
        carried = _records(path, source) if finished else ()
        replaces = finished.results_sha256 if finished else progress.replaces
        progress.revise(identity, source, intake, carried, self.retries, replaces)
        destination.finished = None

    def _follows(
        self, path: Path | None, earlier: Identity, source: Source, identity: Identity
    ) -> bool:
        """Whether the earlier input is known to be there unchanged. If not, it may be corrected."""
        check_same(path, earlier, {k: v for k, v in identity.items() if k not in OF_INPUT})
        digest = earlier.get("input")
        if digest == source.digest or (self.extends and digest in source.begins_with):
            return True
        if not self.retries:
            _refuse(path, "the input no longer begins with its rows; --extend only adds at the end")
        return False

    def _check_corrections(self, path: Path, finished: Stats, source: Source) -> None:
        if finished.good_rows_checksum is None:
            _refuse(path, "it does not record its rows' checksums, so no line may be corrected")
        totals = Totals()
        for place, record in enumerate(_records(path, source)):
            if source.place_of(record.line) != place:
                _refuse(path, f"rows have been removed or moved, at or before line {record.line:,}")
            totals.count(record)
        if totals.good_rows_checksum != finished.good_rows_checksum:
            _refuse(path, "a row that had succeeded has changed, and only failed ones may")
        if len(source) > totals.rows and not self.extends:
            _refuse(path, "the input has more rows now; add --extend")


def _records(path: Path, source: Source) -> Iterator[Record]:
    """The file's digest has been checked, so it is as it was written."""
    with closing(read_results(path)) as results:
        for result in results:
            answer = read_answer(result)
            prompt, output = answer.tokens
            yield Record(
                line=answer.input_line,
                failed=answer.error is not None,
                truncated=answer.ran_out > 0 and output > 0,
                prompt_tokens=prompt,
                output_tokens=output,
                input_crc32=source.checksum_at(answer.input_line),
                is_carried=True,
                result=Raw(escape_controls(result)),
            )


def _refuse(path: Path | None, cause: str) -> NoReturn:
    raise SetupError(f"cannot go on from {path}: {cause}")
