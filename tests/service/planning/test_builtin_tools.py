"""shell, local_shell, apply_patch and computer: the model calls functions, and the client gets the SDK's items."""

import json

import pytest

from raysponse.core.request.builtin_tools import ApplyPatch, Computer, LocalShell, Shell
from raysponse.core.request.output_spec import OutputSpec
from raysponse.service.models.served_model import ServedModel
from raysponse.service.output.builtin_calls import as_builtin
from raysponse.service.output.events import CallItem
from raysponse.service.planning.toolbox import Entry
from support.checkpoints import MARKERS, MEDIA, SENSING, byte_tokenizer, write_checkpoint
from support.grammars import BY_NAME, Model
from support.media_files import data_url, square
from support.wire import SDK_EVENT, TIDE, refusal

ASK = {"role": "user", "content": "Do it."}
CLICK = {"type": "click", "button": "left", "x": 3, "y": 4}
PREVIEW = {"type": "computer_use_preview", "environment": "linux", "display_width": 800, "display_height": 600}
PATCHES = {
    "Add File: a b.txt\n+one\n+\n": {"type": "create_file", "path": "a b.txt", "diff": "+one\n+\n"},
    'Update File: a.py\n@@ def f():\n x\n-"1"\n+2\n': {
        "type": "update_file",
        "path": "a.py",
        "diff": '@@ def f():\n x\n-"1"\n+2\n',
    },
    "Delete File: a.py\n": {"type": "delete_file", "path": "a.py"},
}


def patch(body):
    return {"input": f"*** Begin Patch\n*** {body}*** End Patch"}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


@pytest.fixture
def seeing(api, monkeypatch):
    """The scripted model, taken for one that sees. It is sent no image."""
    monkeypatch.setattr(api.service.models["capable"].prompter, "media_kinds", ("image",))
    return api


@pytest.fixture
def seer(api, monkeypatch, tmp_path):
    """For prompts only."""
    tokenizer = byte_tokenizer(markers=MARKERS + MEDIA)
    checkpoint = write_checkpoint(tmp_path, SENSING, 65_536, tokenizer, vision_config={})
    monkeypatch.setitem(api.service.models, "seer", ServedModel("seer", checkpoint, None, max_media=4))
    return lambda items: api.post("/responses/explain", model="seer", input=items, tools=[{"type": "computer"}])


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "fields"),
    [
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls", "pwd"]},
            {
                "action": {"commands": ["ls", "pwd"], "timeout_ms": None, "max_output_length": None},
                "environment": {"type": "local"},
            },
        ),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls", "-l"], "timeout_ms": 5},
            {"action": {"type": "exec", "env": {}, "command": ["ls", "-l"], "timeout_ms": 5}},
        ),
        *(({"type": "apply_patch"}, "apply_patch", patch(body), {"operation": one}) for body, one in PATCHES.items()),
        ({"type": "computer"}, "computer", {"actions": [CLICK]}, {"actions": [CLICK], "pending_safety_checks": []}),
        (PREVIEW, "computer", {"action": CLICK}, {"action": CLICK, "pending_safety_checks": []}),
    ],
)
def test_a_call_is_the_tools_own_item_and_is_replayed_as_written(seeing, tool, name, arguments, fields):
    seeing.say(call(name, arguments))
    choice = "required" if name == "local_shell" else {"type": tool["type"]}  # The SDK has no choice of that one.
    events = seeing.stream(tools=[TIDE, tool], tool_choice=choice)
    response = events[-1]["response"]
    [item] = response["output"]
    assert [SDK_EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (
        item == {"type": f"{name}_call", "id": item["id"], "call_id": item["call_id"], "status": "completed"} | fields
    )
    assert (events[-2]["item"], response["tools"][1]) == (item, tool)
    commands = [event["command"] for event in events if event["type"] == "response.shell_call_command.done"]
    assert commands == arguments.get("commands", [])

    link = {"id": item["id"]} if name == "local_shell" else {"call_id": item["call_id"]}
    result = {"type": f"{name}_call_output", "output": "Done.", **link}
    onward = seeing.create(
        "/responses/explain", tools=[TIDE, tool], previous_response_id=response["id"], input=[result]
    )
    written = call(name, arguments).replace("\n", "")  # The template has no line breaks there.
    assert onward["prompt"].startswith(f"{seeing.prompt}{written}<|im_end|>\n<|im_start|>tool\nDone.")


def test_a_call_that_is_cut_short_is_not_one_that_a_client_would_run(api):
    api.say(call("shell", {"commands": ["rm -r build/old"]}))
    response = api.create(tools=[{"type": "shell"}], max_output_tokens=55)
    assert [(item["type"], item["status"]) for item in response["output"]] == [("function_call", "incomplete")]


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "harmony"])
def test_whatever_the_grammar_lets_a_model_write_is_a_call(tmp_path, family):
    model = Model(tmp_path, BY_NAME[family])
    tools = [Shell(type="shell"), LocalShell(type="local_shell"), ApplyPatch(type="apply_patch")]
    for tool in [*tools, Computer(type="computer")]:
        spec = OutputSpec((Entry(tool).callee(),), must_call=True, max_calls=1)
        for seed in range(2):
            name, text = model.walk(spec, seed)[-1]
            assert as_builtin(CallItem("fc", "function", "c", name, status="completed", text=text), tool, "id"), text


def test_a_patch_follows_its_grammar(tmp_path):
    model = Model(tmp_path, BY_NAME["hermes"])
    spec = OutputSpec((Entry(ApplyPatch(type="apply_patch")).callee(),))
    wrong = ["Add File: a\none\n", "Update File: a\n@@\n only context\n", "Delete File: a\n*** Delete File: b\n"]
    admitted = [body for body in [*PATCHES, *wrong] if model.admits(spec, model.written("apply_patch", patch(body)))]
    assert admitted == list(PATCHES)


def test_a_local_shell_is_told_of_its_skills(api):
    skill = {"name": "tides", "description": "Reads tide tables.", "path": "/skills/tides"}
    tool = {"type": "shell", "environment": {"type": "local", "skills": [skill]}}
    assert "tides, in /skills/tides: Reads tide tables." in api.create("/responses/explain", tools=[tool])["prompt"]


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "shell", "environment": {"type": "container_auto"}},
        {"type": "apply_patch", "allowed_callers": ["programmatic"]},
        {"type": "computer"},  # The model doesn't see.
    ],
)
def test_a_tool_that_cannot_be_served_is_reported_or_refused(api, tool):
    assert refusal(api.post(tools=[tool])) == (400, "tools")
    assert refusal(api.post(tools=[TIDE, tool], tool_choice={"type": tool["type"]})) == (400, "tool_choice")
    assert api.create("/responses/explain", tools=[TIDE, tool])["ignored"] == [f"tools.{tool['type']}"]


def screenshots(count, url=None):
    items = [ASK]
    for number in range(count):
        output = {"type": "computer_screenshot", "image_url": url or data_url(square(side=8 + number))}
        items.append({"type": "computer_call", "call_id": f"c{number}", "actions": [{"type": "screenshot"}]})
        items.append({"type": "computer_call_output", "call_id": f"c{number}", "output": output})
    return items


def test_a_model_that_sees_is_shown_the_latest_screenshots(seer):
    prompts = [seer(screenshots(count)).json()["prompt"] for count in (1, 4, 5, 6, 40)]
    counts = [(prompt.count("[media, not shown]"), prompt.count("<image>")) for prompt in prompts]
    assert counts == [(0, 1), (0, 4), (2, 3), (2, 4), (36, 4)]


def test_a_screenshot_that_is_no_image_is_refused(seer):
    assert refusal(seer(screenshots(1, data_url(b"text")))) == (400, "input")


def test_a_model_that_does_not_see_gets_a_note(api):
    explained = api.create("/responses/explain", input=screenshots(1))
    assert ("[media, not shown]" in explained["prompt"], explained["ignored"]) == (
        True,
        ["input.computer_call_output.output"],
    )
