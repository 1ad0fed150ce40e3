import json
import subprocess
import sys

import pytest

from raysponse.core.source.model_source import ModelSource

GEMMA_3 = {
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "text_config": {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}


def source(folder, config, **files):
    folder.mkdir(exist_ok=True)
    for name, content in {"config": config, "tokenizer": {}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return ModelSource.fetch(str(folder), weights=False)


def test_what_a_config_omits_is_transformers_default_and_needs_neither_torch_nor_pydantic(tmp_path):
    source(tmp_path, GEMMA_3)
    script = """
import sys
from raysponse.core.source.model_source import ModelSource
source = ModelSource.fetch(sys.argv[1], weights=False)
unwanted = {"torch", "pydantic", "gguf", "platformdirs"}
print(source.context_tokens, source.config["vocab_size"], unwanted & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "131072 262208 set()\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 40960),
        ({"rope_scaling": None}, 40960),
        ({"rope_scaling": {"type": "yarn", **YARN}}, 131072),
        ({"rope_parameters": {"rope_type": "yarn", **YARN}}, 131072),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn", **YARN}, "sliding_attention": {}}}, 131072),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, 81920),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, 81920),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, 81920),
        ({"rope_scaling": {"rope_type": "llama3", **YARN}}, 40960),
        ({"rope_scaling": {"rope_type": "longrope", **YARN}}, 40960),
        ({"max_position_embeddings": None, "n_positions": 1024}, 1024),
        ({"max_position_embeddings": None}, 8192),
        ({"text_config": {"max_position_embeddings": 512}}, 512),
        (GEMMA_3, 131072),
    ],
)
def test_the_context_counts_rope_scaling(tmp_path, config, expected):
    assert source(tmp_path, {"max_position_embeddings": 40960} | config).context_tokens == expected


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}, {"eos_token_id": 7}, {1, 7, 106}),
        ({"model_type": "llama"}, {"eos_token_id": 7}, {7}),
        ({"model_type": "llama"}, {}, {2}),
    ],
)
def test_end_tokens_are_those_stated_anywhere_or_else_the_default(tmp_path, config, generation, expected):
    assert source(tmp_path, config, generation_config=generation).end_tokens == expected


def test_the_description_s_fingerprint_follows_the_tokenizer_and_not_templates_or_place(tmp_path):
    one = source(tmp_path / "one", GEMMA_3)
    other = source(tmp_path / "other", GEMMA_3)
    (other.folder / "model.safetensors").write_bytes(b"weights")
    assert (one.description_fingerprint, one.commit) == (other.description_fingerprint, None)
    (other.folder / "additional_chat_templates").mkdir()
    (other.folder / "additional_chat_templates/tool_use.jinja").write_text("")
    (other.folder / "generation_config.json").write_text('{"temperature": 0.1}')
    assert one.description_fingerprint == other.description_fingerprint
    (other.folder / "tokenizer.json").write_text('{"version": "other"}')
    assert one.description_fingerprint != other.description_fingerprint
