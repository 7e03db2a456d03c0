"""The checkpoint that each arm runs, and whether another can be set against the reference."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...models.checkpoint import name_and_revision
from ...models.model import Outline
from ...models.tokenizer import Tokenizer
from ..config.options import Options
from ..engine.core import check_options
from ..engine.loading import checkpoint_failures, read_outline
from ..engine.precision import settle_precision
from ..errors import SetupError, refuse_repeated_names
from ..modes.table import settle_mode

# Saving a tokenizer again rewrites its file, so its rules for text are judged by their effect.
PROBE_TEXT = "It's  12345.67 km,\tISN'T it?\r\n\n    x_y = f(z); Caf\u00e9 e\u0301 \ufb01 \u6f22 "


class Arm(NamedTuple):
    outline: Outline
    options: Options
    is_of_other_model: bool = False


def place_arms(model: str, other_models: list[str], modes: list[Options]) -> list[Arm]:
    """Each of `modes`, dense first, on `model` and then on each of the others."""
    reference = read_outline(model, modes[0].placement)
    arms = [Arm(reference, options) for options in _settled(modes, reference)]
    labels = [Path(given).name or given for given in other_models]
    for given, label in zip(other_models, labels, strict=True):
        label = label if labels.count(label) == 1 else given
        arms += _arms_of_other(given, label, reference, modes)
    names = [arm.options.name for arm in arms]
    refuse_repeated_names(names, "arms", "rename a preset or a folder")
    return arms


def _settled(modes: list[Options], outline: Outline) -> list[Options]:
    """A mode that comes to dense keeps its name, or it would take the reference's place."""
    modes = [settle_precision(options, outline) for options in modes]
    settled = (replace(settle_mode(options, outline), name=options.name) for options in modes)
    return [options for options in settled if not (options.is_default and options.mode == "dense")]


def _arms_of_other(given: str, label: str, reference: Outline, modes: list[Options]) -> list[Arm]:
    """Raises what it can now, and not once the reference has been run."""
    name, revision = name_and_revision(given)
    other = read_outline(name, replace(modes[0].placement, revision=revision))
    max_len = modes[0].capacity.max_model_len or reference.config.context
    if cause := _mismatch(reference, other, max_len):
        raise SetupError(f"{given} cannot be compared with {reference.name}: {cause}")
    # All arms sample and stop alike.
    other = dataclasses.replace(
        other, generation_config=reference.generation_config, end_tokens=reference.end_tokens
    )
    arms = []
    for mode in _settled(modes, other):
        options = replace(
            mode,
            name=f"{label} {mode.name}",
            capacity=replace(mode.capacity, max_model_len=max_len),
            placement=replace(mode.placement, revision=revision),
        )
        check_options(other, options)
        arms.append(Arm(other, options, is_of_other_model=True))
    assert other.checkpoint, "it was read from one"
    with checkpoint_failures(name):
        other.checkpoint.weight_files()
    return arms


def _mismatch(reference: Outline, other: Outline, max_len: int) -> str | None:
    assert reference.tokenizer and other.tokenizer, "a checkpoint comes with a tokenizer"
    if cause := _tokenizer_mismatch(reference.tokenizer, other.tokenizer):
        return cause
    if other.vocabulary != reference.vocabulary:
        return f"its vocabulary has {other.vocabulary:,} tokens, not {reference.vocabulary:,}"
    if (context := other.config.context) < max_len:
        return f"it holds {context:,} tokens, not {max_len:,}; pass --max-model-len {context}"
    return None


def _tokenizer_mismatch(reference: Tokenizer, other: Tokenizer) -> str | None:
    if other.size != reference.size:
        return f"its tokenizer has {other.size:,} tokens, not {reference.size:,}"
    expected, found = (json.loads(tokenizer.to_json()) for tokenizer in (reference, other))
    expected_pieces, found_pieces = _pieces(expected), _pieces(found)
    for token in range(reference.size):
        if (piece := found_pieces.get(token)) != (expected_piece := expected_pieces.get(token)):
            return f"its tokenizer's token {token} is {piece!r}, not {expected_piece!r}"
    if found["model"].get("merges") != expected["model"].get("merges"):
        return "its tokenizer has the same tokens, but other merges"
    if other.encode(PROBE_TEXT) != reference.encode(PROBE_TEXT):
        return "its tokenizer has the same tokens, but turns a text into other ones"
    return None


def _pieces(tokenizer_json: dict[str, Any]) -> dict[int, str]:
    vocabulary = tokenizer_json["model"]["vocab"]
    if isinstance(vocabulary, dict):
        pieces = {token: piece for piece, token in vocabulary.items()}
    else:  # a unigram model lists each piece with its score
        pieces = dict(enumerate(piece for piece, _ in vocabulary))
    return pieces | {added["id"]: added["content"] for added in tokenizer_json["added_tokens"]}
