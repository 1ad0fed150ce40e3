import subprocess
import sys

import numpy as np
import pytest

from raysponse.core.errors import StartupError
from raysponse.core.request.settings import Settings
from raysponse.core.source.model_source import ModelSource
from raysponse.prompt.prompter import Prompter
from raysponse.service.defaults.resolve import Defaults
from support.gguf_files import BYTE_LEVEL, SIZES, TEMPLATE, llama_tensors, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 7,
    "tokenizer.ggml.scores": [0.0] * 263 + [-3.0, -1.0, -2.0],
}


def fetch(model):
    return ModelSource.fetch(str(model), weights=True)


@pytest.mark.parametrize(
    ("metadata", "text", "expected"),
    [
        (BYTE_LEVEL, "12 a<think><|im_end|>", ["12", "Ġa", "<think>", "<|im_end|>"]),
        (BYTE_LEVEL, "00012", ["0", "0", "0", "12"]),
        (BYTE_LEVEL, "0012", ["0", "0", "1", "2"]),
        (BYTE_LEVEL | {"tokenizer.ggml.pre": "smollm"}, "12", ["1", "2"]),
        (
            BYTE_LEVEL | {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.bos_token_id": 258},
            "12",
            ["<|im_start|>", "12"],
        ),
        (SENTENCEPIECE, "abc é", ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]),
        (SENTENCEPIECE | {"tokenizer.ggml.add_space_prefix": False}, "ab a", ["<s>", "ab", "▁a"]),
        (
            SENTENCEPIECE | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a b", "b c"]},
            "abc c",
            ["ab", "c", "▁", "c"],
        ),
    ],
)
def test_a_text_is_cut_and_merged_as_the_file_says_and_decodes_to_itself(tmp_path, metadata, text, expected):
    tokenizer = fetch(write_gguf(tmp_path / "m.gguf", metadata=metadata)).load_tokenizer()
    assert tokenizer.encode(text).tokens == expected
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False).ids, skip_special_tokens=False) == text


def test_templates_and_every_end_token_reach_the_prompter(tmp_path):
    for_tools = "{{ tools | tojson }}" + TEMPLATE
    metadata = BYTE_LEVEL | {
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": for_tools,
    }
    prompter = Prompter(fetch(write_gguf(tmp_path / "m.gguf", metadata=metadata)))
    assert (prompter.template, prompter.end_tokens) == (for_tools, {0, 1, 259})


def test_the_file_s_sampling_settings_are_the_defaults(tmp_path):
    sampling = {"temp": 0.6, "top_k": 7, "penalty_last_n": 9, "xtc_probability": 0.3, "sequence": "top_k;temperature"}
    metadata = BYTE_LEVEL | {f"general.sampling.{key}": value for key, value in sampling.items()}
    metadata["tokenizer.ggml.suppress_tokens"] = [5]
    source = fetch(write_gguf(tmp_path / "m.gguf", metadata=metadata))
    settings = Defaults(source, "hermes").resolve(Settings()).settings
    found = (settings.temperature, settings.top_k, settings.repeat_last_n, settings.xtc.probability, settings.samplers)
    assert found == (0.6, 7, 9, 0.3, ["top_k", "temperature"])
    assert settings.logit_bias == {"5": -100}


def test_another_process_gets_the_same_description_without_torch(tmp_path, monkeypatch):
    file = write_gguf(tmp_path / "m.gguf")
    source = fetch(file)
    script = """
import sys
from raysponse.core.source.model_source import ModelSource
source = ModelSource.fetch(sys.argv[1], weights=False)
print(source.folder.name, source.context_tokens, "torch" in sys.modules)
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    printed = subprocess.check_output([sys.executable, "-c", script, file], text=True)
    assert printed == f"{source.folder.name} 256 False\n"


def test_a_replaced_file_is_described_anew_and_a_thinned_cache_is_mended(tmp_path):
    file = tmp_path / "m.gguf"
    first = fetch(write_gguf(file))
    fingerprint = first.fingerprint
    (first.folder / "tokenizer.json").unlink()
    retrained = fetch(write_gguf(file, tensors=llama_tensors(seed=1)))
    assert (retrained.folder, retrained.fingerprint == fingerprint) == (first.folder, False)
    assert fetch(write_gguf(file, sizes=SIZES | {"context_length": 64})).context_tokens == 64


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"architecture": "bert"}, r"its architecture \(bert\) is not one of llama, "),
        ({"sizes": SIZES | {"attention.max_alibi_bias": 8.0}}, r"max_alibi_bias \(8.0\) would go unapplied"),
        ({"sizes": SIZES | {"rope.dimension_count": 8}}, r"llama.rope.dimension_count \(8\) would go unapplied"),
        ({"sizes": SIZES | {"context_length": None}}, "it lacks llama.context_length"),
        ({"sizes": SIZES | {"attention.head_count": "two"}}, "its metadata is damaged"),
        ({"metadata": BYTE_LEVEL | {"tokenizer.ggml.pre": "new"}}, r"its pre-tokenizer \(new\) is unknown"),
        ({"metadata": BYTE_LEVEL | {"tokenizer.ggml.pre": None}}, "it lacks tokenizer.ggml.pre"),
        ({"metadata": BYTE_LEVEL | {"tokenizer.ggml.merges": ["3 4"]}}, "tokens that its vocabulary lacks"),
        ({"metadata": BYTE_LEVEL | {"tokenizer.ggml.normalizer.lowercase": True}}, "would go unapplied"),
        ({"metadata": BYTE_LEVEL | {"prism.hadamard.version": 1}}, "would go unapplied"),
        ({"metadata": BYTE_LEVEL | {"general.type": "adapter"}}, "its type is adapter"),
        ({"tensors": llama_tensors() | {"rope_freqs.weight": np.arange(8, 0, -1, np.float32)}}, "is not Llama 3's"),
    ],
)
def test_what_would_not_be_applied_stops_the_start(tmp_path, changes, expected):
    with pytest.raises(StartupError, match=expected):
        fetch(write_gguf(tmp_path / "m.gguf", **changes))


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:300], "is truncated"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "is truncated"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, expected):
    file = write_gguf(tmp_path / "m.gguf")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=f"m.gguf {expected}"):
        fetch(file)


def test_a_split_model_is_opened_by_any_part_or_its_folder_and_needs_them_all(tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=4)
    parts = sorted(tmp_path.glob("*.gguf"))
    (tmp_path / "mmproj-F16.gguf").touch()
    assert fetch(parts[1]).weight_files == fetch(tmp_path).weight_files == parts
    parts[2].unlink()
    with pytest.raises(StartupError, match=r"m-00003-of-00003\.gguf is missing"):
        fetch(tmp_path)
    with pytest.raises(StartupError, match="is split in 3 parts"):
        fetch(parts[0].rename(tmp_path / "m.gguf"))
