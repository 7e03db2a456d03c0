"""Small tokenizers of the two kinds that can split a character between tokens."""

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>"]


def byte_fallback(normalized=False):
    """Built like Llama 2's: `▁` for a space, and `<0xNN>` for the bytes of unknown characters."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abzé<>/s\ufffd"]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    model = models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    codec = tokenizers.Tokenizer(model)
    codec.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    codec.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    codec.add_special_tokens([AddedToken(text, normalized=normalized) for text in SPECIAL])
    codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return codec


def byte_level():
    """Built like GPT-2's. Some merged tokens end within a character, or start within one."""
    merges = [("Ġ", "a"), ("a", "b"), ("a", "Ã"), ("©", "b"), ("ð", "Ł"), ("©", "Ã")]
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    codec = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    codec.decoder = decoders.ByteLevel()
    codec.add_special_tokens(SPECIAL)
    return codec


def saved(codec, folder):
    codec.save(str(folder / "tokenizer.json"))
    return folder
