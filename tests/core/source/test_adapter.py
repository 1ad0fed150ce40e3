import json

import pytest

from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.prompt.prompter import Prompter
from support.gguf_files import TEMPLATE, write_gguf

pytestmark = pytest.mark.usefixtures("own_cache")


def adapter(folder, base, weights=b"weights", **files):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    for name, text in files.items():
        (folder / name).write_text(text)
    return ModelSource.fetch(str(folder), weights=True)


def test_an_adapter_is_its_base_with_other_fingerprints(tmp_path):
    file = write_gguf(tmp_path / "base.gguf")
    base = ModelSource.fetch(str(file), weights=True)
    one = adapter(tmp_path / "one", file)
    other = adapter(tmp_path / "other", file, weights=b"retrained")
    assert (one.folder, one.weight_files, one.adapter) == (base.folder, [file], tmp_path / "one")
    assert len({base.fingerprint, one.fingerprint, other.fingerprint}) == 3
    assert one.description_fingerprint != base.description_fingerprint


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"chat_template.jinja": "Own" + TEMPLATE}, "Own" + TEMPLATE),
        ({"tokenizer_config.json": json.dumps({"chat_template": "Own" + TEMPLATE})}, "Own" + TEMPLATE),
        ({"tokenizer_config.json": json.dumps({"pad_token": "<|im_end|>"})}, TEMPLATE),
    ],
)
def test_its_own_template_wins_if_it_has_one(tmp_path, files, expected):
    source = adapter(tmp_path / "tuned", write_gguf(tmp_path / "base.gguf"), **files)
    assert Prompter(source).template == expected


def test_its_own_tokenizer_wins_and_the_base_s_weights_are_still_found(tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (base / name).write_text(json.dumps({"of": "base"}))
    source = adapter(tmp_path / "tuned", "../base", **{"tokenizer.json": json.dumps({"of": "adapter"})})
    assert source.read_json("tokenizer.json") == {"of": "adapter"}
    assert [file.resolve() for file in source.weight_files] == [base / "model.safetensors"]


@pytest.mark.parametrize(
    ("base", "expected"),
    [("", "has no base_model_name_or_path"), ("gone.gguf", "whose base can't be opened"), (".", "and so is its base")],
)
def test_a_base_that_can_not_be_served_is_named(tmp_path, base, expected):
    with pytest.raises(StartupError, match=expected):
        adapter(tmp_path / "tuned", base)
