"""A Hugging Face data set: on the hub, in a folder of data files, or saved by `save_to_disk`."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from ...errors import SetupError
from .arrow import BATCH_ROWS
from .tables import is_saved_dataset


def dataset_batches(
    name: str, subset: str | None, split: str | None
) -> Generator[pa.RecordBatch, None, None]:
    """Streamed, so that `--limit` downloads only the start."""
    try:
        if is_saved_dataset(folder := Path(name).expanduser()):
            yield from _saved_batches(folder, subset, split)
            return
        rows = _one_split(datasets.load_dataset(name, subset, streaming=True), split)
        for table in rows.with_format("arrow").iter(BATCH_ROWS):
            yield from table.to_batches()
    except Exception as error:  # the library lets through those of every format and protocol
        raise SetupError(f"cannot read the data set {name}: {error}") from None


def _saved_batches(folder: Path, subset: str | None, split: str | None) -> Iterator[pa.RecordBatch]:
    if subset:
        raise ValueError("it was saved by save_to_disk, and so has no --subset")
    saved = datasets.load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    # The library maps its files into memory, where all that was read would stay.
    for file in _one_split(splits, split).cache_files:
        with pa.OSFile(file["filename"]) as stream:
            for batch in pa.ipc.open_stream(stream):
                yield from (batch.slice(at, BATCH_ROWS) for at in range(0, len(batch), BATCH_ROWS))


def _one_split(splits: Any, split: str | None) -> Any:
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        raise ValueError(f"--split must name one of its splits: {', '.join(map(str, splits))}")
    return splits[split]
