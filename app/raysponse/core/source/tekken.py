"""Mistral's tekken.json, as the tokenizer and the template of a transformers folder.

transformers has a converter, but importing it imports torch, and it needs `mistral-common` for a template.
"""

import base64
import json
from importlib import resources
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, models

from raysponse.core.errors import StartupError
from raysponse.core.gguf.tokenizer import PATTERN_IS_RIGHT, byte_level_tokenizer, every_merge, surround_with
from raysponse.core.model_config import Config
from raysponse.core.source.cache import Files, links_to
from raysponse.core.source.files import read_json

TEMPLATE_VERSIONS = (7, 11, 13)
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Of the files that list none.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
# Byte-level BPE spells the other bytes with the characters from U+0100 on.
_SPELLING = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def with_tokenizer(folder: Path) -> Files:
    """The folder's files, a tokenizer.json, and a template if it has none."""
    file = folder / "tekken.json"
    tekken = read_json(file)
    try:
        tokenizer = _tokenizer(tekken)
        version = int(tekken["config"]["version"].removeprefix("v"))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise StartupError(f"{file} is damaged ({error!r}).") from None
    config = _ROLES | read_json(folder / "tokenizer_config.json") | PATTERN_IS_RIGHT
    files: dict[str, bytes | Path] = {**links_to(folder), "tokenizer.json": tokenizer.to_str().encode()}
    files["tokenizer_config.json"] = json.dumps(config).encode()
    if not config.get("chat_template") and files.keys().isdisjoint(("chat_template.jinja", "chat_template.json")):
        if version not in TEMPLATE_VERSIONS:
            raise StartupError(f"{file} is of version {version}, so it needs a chat_template.jinja beside it.")
        files["chat_template.jinja"] = _template(version, thinks=tokenizer.token_to_id("[THINK]") is not None).encode()
    return files


def _tokenizer(tekken: Config) -> Tokenizer:
    """The special tokens come first, and then the others in the order in which they are merged."""
    config = tekken["config"]
    listed = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    special = [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]
    entries = tekken["vocab"][: config["default_vocab_size"] - len(special)]
    ordinary = [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(_SPELLING) for entry in entries]
    ids = {text: token for token, text in enumerate([*special, *ordinary])}
    if len(ids) < len(special) + len(ordinary):
        raise ValueError("two tokens have the same text")
    model = models.BPE(ids, every_merge(ordinary), ignore_merges=True)
    tokenizer = byte_level_tokenizer(model, (config["pattern"],))
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in special])
    surround_with(tokenizer, ids["<s>"], None)
    return tokenizer


def _template(version: int, thinks: bool) -> str:
    """A family is told by the markers in its template, so the template holds only those of this version."""
    by_name = "[TOOL_CALLS]{{ call.function.name }}"
    arguments = "[ARGS]{{ call.function.arguments | tojson }}"
    calls = {
        7: "[TOOL_CALLS][{% for call in message.tool_calls %}"
        '{{ {"name": call.function.name, "arguments": call.function.arguments, "id": call.id} | tojson }}'
        "{% if not loop.last %}, {% endif %}{% endfor %}]",
        11: "{% for call in message.tool_calls %}" + by_name + "[CALL_ID]{{ call.id }}" + arguments + "{% endfor %}",
        13: "{% for call in message.tool_calls %}" + by_name + arguments + "{% endfor %}",
    }
    reasoning = "{% if message.reasoning_content %}[THINK]{{ message.reasoning_content }}[/THINK]{% endif %}"
    parts = {
        "$CALLS": calls[version],
        "$RESULT_ID": "{{ message.tool_call_id }}[TOOL_CONTENT]" if version < 13 else "",
        "$TOOLS_PLACE": "last" if version < 13 else "first",
        "$REASONING": reasoning if thinks else "",
    }
    template = (resources.files(__package__) / "tekken.jinja").read_text("utf-8")
    for placeholder, part in parts.items():
        template = template.replace(placeholder, part)
    return template
