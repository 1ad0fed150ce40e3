import base64
import json

import pytest
from transformers import PreTrainedTokenizerFast

from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.prompt.prompter import Prompter

pytestmark = pytest.mark.usefixtures("own_cache")

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
CALL = {"id": "c00000001", "function": {"name": "f", "arguments": {"a": 1}}}
MESSAGES = [
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c00000001", "content": "R"},
    {"role": "user", "content": "B"},
]
TOOLS = '[AVAILABLE_TOOLS][{"name": "f"}][/AVAILABLE_TOOLS]'
RESULT_WITH_ID = "</s>[TOOL_RESULTS]c00000001[TOOL_CONTENT]R[/TOOL_RESULTS]"


def source(folder, version):
    pieces = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b"past the vocabulary"]
    tekken = {
        "config": {
            "pattern": r" ?\w+|\W",
            "default_vocab_size": 269,
            "default_num_special_tokens": 10,
            "version": f"v{version}",
        },
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(SPECIAL)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text(json.dumps({"vocab_size": 269, "max_position_embeddings": 64}))
    return ModelSource.fetch(str(folder), weights=False)


def test_bytes_merge_by_rank_and_come_after_the_special_tokens(tmp_path):
    tokenizer = source(tmp_path, 13).load_tokenizer()
    ids = tokenizer.encode("[INST]abc a\n").ids
    assert (ids, tokenizer.get_vocab_size()) == ([1, 3, 10 + ord("a"), 266, 268, 10 + ord("\n")], 269)
    assert tokenizer.decode(ids) == "abc a\n"


@pytest.mark.parametrize(
    ("version", "family", "expected"),
    [
        (
            7,
            "mistral_old",
            '[INST]A[/INST][TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "c00000001"}]'
            f"{RESULT_WITH_ID}{TOOLS}",
        ),
        (11, "mistral_ids", '[INST]A[/INST][TOOL_CALLS]f[CALL_ID]c00000001[ARGS]{"a": 1}' + RESULT_WITH_ID + TOOLS),
        (13, "mistral", TOOLS + '[INST]A[/INST][TOOL_CALLS]f[ARGS]{"a": 1}</s>[TOOL_RESULTS]R[/TOOL_RESULTS]'),
    ],
)
def test_a_folder_without_a_template_gets_its_version_s(tmp_path, version, family, expected):
    model = source(tmp_path, version)
    pretrained = PreTrainedTokenizerFast.from_pretrained(model.folder)
    assert pretrained.apply_chat_template(MESSAGES, [{"name": "f"}], tokenize=False) == f"<s>{expected}[INST]B[/INST]"
    assert Prompter(model).family.name == family


def test_another_version_needs_a_template_of_its_own(tmp_path):
    with pytest.raises(StartupError, match=r"is of version 3, so it needs a chat_template\.jinja"):
        source(tmp_path, 3)
    (tmp_path / "chat_template.jinja").write_text("Own")
    assert (source(tmp_path, 3).folder / "chat_template.jinja").read_text() == "Own"
