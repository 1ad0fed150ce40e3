"""`raysponse parse`, and through it the ways of loading a plugin, each in a fresh process."""

import json
import os
import re
import subprocess
from pathlib import Path

from support.cluster import RAYSPONSE
from support.wire import TIDE, outline

FAMILY, CLASS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/plugins.md").read_text(), re.S)
ACME = {
    "reasoning_parser": "acme",
    "tool_parser": "acme",
    "output": '<ponder>Hm.</ponder><use>tide:{"port": "Brest"}</use>',
}
ACME_ITEMS = [("reasoning", "Hm."), ("function_call", '{"port": "Brest"}')]


def parse(folder, lines, *options):
    text = "".join(
        (line if isinstance(line, str) else json.dumps({"tools": [TIDE], **line})) + "\r\n" for line in lines
    )
    result = subprocess.run(
        [RAYSPONSE, "parse", "--chunk", "1", *options],
        input=text.encode("utf-8-sig"),
        capture_output=True,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
    )
    printed = [json.loads(line) for line in result.stdout.splitlines()]
    return [items and outline({"output": items}) for items in printed], result.stderr.decode(), result.returncode


def test_the_documented_plugins_work_from_files(tmp_path):
    (tmp_path / "acme.py").write_text(FAMILY)
    (tmp_path / "bang.py").write_text(CLASS)
    bang = {"reasoning_parser": "qwen3", "tool_parser": "bang", "output": "<think>Hm.</think>!tide"}
    printed, _, status = parse(tmp_path, [ACME, bang], "--plugin", "acme.py", "--plugin", "bang.py")
    assert (printed, status) == ([ACME_ITEMS, [("reasoning", "Hm."), ("function_call", "{}")]], 0)


def test_an_entry_point_is_found(tmp_path):
    (tmp_path / "acme.py").write_text(FAMILY.replace("register(ACME)", ""))
    metadata = tmp_path / "acme-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[raysponse.parsers]\nacme = acme:ACME\n")
    assert parse(tmp_path, [ACME])[0] == [ACME_ITEMS]


def test_a_name_in_use_is_taken_only_on_request(tmp_path):
    (tmp_path / "shy.py").write_text(FAMILY.replace("(ACME)", '(ACME, ["acme", "hermes"])'))
    (tmp_path / "bold.py").write_text(FAMILY.replace("(ACME)", '(ACME, ["acme", "hermes"], replace=True)'))
    printed, complaint, status = parse(tmp_path, [ACME], "--plugin", "shy.py")
    assert (printed, status) == ([], 1)
    assert "shy.py failed to load: ValueError: The parser name 'hermes' is taken" in complaint
    assert parse(tmp_path, [ACME | {"tool_parser": "hermes"}], "--plugin", "bold.py")[0] == [ACME_ITEMS]


def test_bad_lines_are_numbered_and_the_rest_go_on(tmp_path):
    printed, complaint, status = parse(tmp_path, ["{", ACME, {"output": 1}, "", {"output": "Yes."}])
    assert (printed, status) == ([None, None, None, [("message", "Yes.")]], 1)
    assert re.fullmatch(r"Line 1: Not valid JSON.*\nLine 2: .*'acme'.* qwen3.*\nLine 3: output: .*\n", complaint)
