"""tokenizer.json, with the changes that transformers makes to it after tokenizer_config.json."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from ..checkpoint import Checkpoint
from ..errors import CheckpointError

TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# In the order in which transformers numbers those that are new.
NAMED_TOKENS = [f"{use}_token" for use in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def load_codec(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    path, settings = checkpoint.require("tokenizer.json"), checkpoint.tokenizer_settings()
    try:
        codec = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"tokenizer.json cannot be read: {error}") from None
    # Some files were saved with these on, and would cut or pad prompts without a word.
    codec.no_truncation()
    codec.no_padding()
    try:
        if _is_llama_2(checkpoint, settings, codec):
            _mark_spaces_as_llama_2(codec, settings)
        _add_listed_tokens(codec, checkpoint, settings)
        _add_special_tokens(codec, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"tokenizer_config.json has a malformed token: {error!r}") from None
    return codec


def _is_llama_2(
    checkpoint: Checkpoint, settings: dict[str, Any], codec: tokenizers.Tokenizer
) -> bool:
    """Other families name the class too, but transformers takes their file as it is."""
    return (
        settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
        and checkpoint.read_json("config.json").get("model_type") in ("llama", None)
        and getattr(codec.model, "byte_fallback", False)
    )


def _mark_spaces_as_llama_2(codec: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """The file's normaliser puts a `▁` before every stretch of text, and before a normalised
    special token, which is then found only after a space."""
    scheme = "always" if settings.get("legacy") else "first"
    if settings.get("add_prefix_space") is False:
        scheme = "never"
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        codec.decoder = decoders.Sequence([*steps])  # which strips no leading space
    codec.normalizer = None
    codec.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)


def _add_listed_tokens(
    codec: tokenizers.Tokenizer, checkpoint: Checkpoint, settings: dict[str, Any]
) -> None:
    """Where both files list a token, the config's flags win."""
    held = codec.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        entries = settings["added_tokens_decoder"].items()
        listed = {int(token_id): _token(entry) for token_id, entry in entries}
    else:
        special = {token.content for token in _special_tokens(settings)}
        entries = checkpoint.read_json("added_tokens.json").items()
        listed = {
            token_id: AddedToken(text, special=text in special, normalized=text not in special)
            for text, token_id in entries
        } | held
    changed = sorted(key for key in listed if repr(listed[key]) != repr(held.get(key)))
    codec.add_tokens([listed[token_id] for token_id in changed])


def _add_special_tokens(codec: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    held = {token.content for token in codec.get_added_tokens_decoder().values()}
    codec.add_tokens([token for token in _special_tokens(settings) if token.content not in held])


def _special_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    others = [name for name in settings if name.endswith("_token") and name not in NAMED_TOKENS]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    entries = [
        *map(settings.get, NAMED_TOKENS + others),
        *(extra.values() if isinstance(extra, dict) else extra),
    ]
    return [
        _token(({"content": entry} if isinstance(entry, str) else entry) | {"special": True})
        for entry in entries
        if entry and isinstance(entry, str | dict)
    ]


def _token(entry: dict[str, Any]) -> AddedToken:
    flags = {flag: entry[flag] for flag in TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags)
