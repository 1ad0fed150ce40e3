"""Writes GGUF files with the `gguf` package."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "12", "Ġa", "<|im_start|>", "<|im_end|>", "<think>", "[PAD261]"]
BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "dbrx",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 258 + [3, 3, 4, 5],
    "tokenizer.ggml.merges": ["1 2", "Ġ a"],
    "tokenizer.ggml.eos_token_id": 259,
    "tokenizer.chat_template": TEMPLATE,
}
SIZES = {
    "block_count": 1,
    "context_length": 256,
    "embedding_length": 32,
    "feed_forward_length": 64,
    "attention.head_count": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}


def write_gguf(file, architecture="llama", sizes=SIZES, metadata=BYTE_LEVEL, tensors=None, **split):
    """`sizes` are the architecture's own keys. A tensor is an array, or its bytes and their type."""
    writer = gguf.GGUFWriter(file, architecture, **split)
    values = {f"{architecture}.{key}": value for key, value in sizes.items()} | metadata
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or llama_tensors()).items():
        data, stored = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def llama_tensors(seed=0):
    """Those of a Llama with `SIZES`."""
    shapes = {
        "token_embd": (len(TOKENS), 32),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (32,)),
        **{f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "output")},
        **{"blk.0.ffn_gate": (64, 32), "blk.0.ffn_up": (64, 32), "blk.0.ffn_down": (32, 64)},
    }
    rng = np.random.default_rng(seed)
    return {f"{name}.weight": rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
