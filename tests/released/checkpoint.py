"""The tiny Llama that the fixtures were made with.

A job knows its model by the bytes of its files, so these are written without torch, transformers
or tokenizers, whose output may change with their versions.
"""

import hashlib
import json
import math
import struct

SHA256 = "bb70930a5ce7bc234578673f04900ed8cc50cc2a424f9fd53cd73b8278a0e001"
HIDDEN, KV_WIDTH, INTERMEDIATE, LAYERS = 64, 32, 96, 2
END_OF_TEXT = 256  # the ids below it are bytes
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": END_OF_TEXT + 1,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "eos_token_id": END_OF_TEXT,
}
TEMPLATE = (
    "{% for m in messages %}{{ separator | default('|') }}{{ m.role }}: {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}|assistant: {% endif %}"
)


def save_checkpoint(folder):
    files = {
        "config.json": json.dumps(CONFIG).encode(),
        "tokenizer.json": json.dumps(_tokenizer()).encode(),
        "chat_template.jinja": TEMPLATE.encode(),
        "model.safetensors": _safetensors(_shapes()),
    }
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()
    assert digest == SHA256, f"the fixtures are of another checkpoint than {digest}"
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def words(name, length):
    """Text of so many characters, and so tokens, that depends on `name` alone."""
    letters = "etaoinshrdlucmf "
    return "".join(letters[byte % 16] for byte in hashlib.shake_256(name.encode()).digest(length))


def _shapes():
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [KV_WIDTH, HIDDEN],
        "self_attn.v_proj": [KV_WIDTH, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate_proj": [INTERMEDIATE, HIDDEN],
        "mlp.up_proj": [INTERMEDIATE, HIDDEN],
        "mlp.down_proj": [HIDDEN, INTERMEDIATE],
    }
    table = [CONFIG["vocab_size"], HIDDEN]
    shapes = {"model.embed_tokens": table, "model.norm": [HIDDEN], "lm_head": table}
    for index in range(LAYERS):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _weights(name, shape):
    """Within 3/8 of 0, or of 1 for a norm's gains. Float32 holds each exactly."""
    count, mean = math.prod(shape), int(len(shape) == 1)
    draws = struct.unpack(f"<{count}h", hashlib.shake_256(name.encode()).digest(2 * count))
    return struct.pack(f"<{count}f", *(mean + 3 * draw / 2**18 for draw in draws))


def _safetensors(shapes):
    entries, data = {"__metadata__": {"format": "pt"}}, b""
    for name, shape in shapes.items():
        start, data = len(data), data + _weights(name, shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + data


def _tokenizer():
    # In GPT-2's byte-level alphabet, the bytes that do not print are spelled from U+0100 on.
    unprintable = [*range(33), *range(127, 161), 173]
    spelling = {byte: 256 + place for place, byte in enumerate(unprintable)}
    vocabulary = {chr(spelling.get(byte, byte)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": END_OF_TEXT, "content": "<|end|>", "special": True, **switches}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
