"""Small templates, each with quirks that some family's real one has."""

import json
import re
from dataclasses import replace

import pytest

from raysponse.api.responses.body import ResponsesBody
from raysponse.core.wire import read
from raysponse.formats.spelling import builtin_families as families
from raysponse.prompt.prompter import Prompter, PromptOptions
from raysponse.prompt.tokenizer import unescape
from support import checkpoints
from support.wire import TIDE


def template(calling, *, before="", result="(result {{ m.content }})", reply="{{ m.content }}", end="(model)"):
    return (
        f"{before}{{% if tools %}}(tools {{{{ tools | tojson }}}}){{% endif %}}{{% for m in messages %}}"
        f"{{% if m.tool_calls %}}(model){calling}{{% elif m.role == 'tool' %}}{result}"
        f"{{% elif m.role == 'assistant' %}}(model){reply}"
        "{% else %}({{ m.role }}){{ m.content }}{% endif %}"
        f"{{% endfor %}}{end}"
    )


def each_call(body="{{ c.function.arguments | tojson }}"):
    return f"{{% for c in m.tool_calls %}}<tool_call>{{{{ c.function.name }}}}{body}{{% endfor %}}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    + refuse("m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content")
    + "{% endfor %}"
)
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<think>' + part.thinking + '</think>' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
)
ONE_CALL = refuse("m.tool_calls | length > 1") + "{{ m.tool_calls[0].function | tojson }}"
QUIRKS = {
    "alternates and drops text beside calls": template(each_call(), before=ALTERNATING),
    "one call a message": template(ONE_CALL),
    "one call a message, and alternates": template(ONE_CALL, before=ALTERNATING),
    "string arguments": template("{{ m.content }}" + each_call("{{ '' + c.function.arguments }}")),
    "prints arguments as they come": template("{{ m.content }}" + each_call("{{ c.function.arguments }}")),
    "calls need null content": template("{% if m.content is none %}" + each_call() + "{% endif %}"),
    "needs a user": template(each_call(), before=refuse("'user' not in messages | map(attribute='role') | list")),
    "needs a list of tools": template(each_call(), before="{% for tool in tools %}{% endfor %}"),
    "reasoning as a part": template(PARTS + each_call(), reply=PARTS),
    "reasoning as thinking": template("{{ m.thinking }}" + each_call(), reply="{{ m.thinking }}{{ m.content }}"),
    "results in the reply": template(
        each_call() + "{% for r in m.tool_responses %}(result {{ r.response }}){% endfor %}{{ m.content }}", result=""
    ),
    "system only beside a last user": template(each_call()).replace(
        "in messages %}", "in messages if m.role != 'system' or messages[-1].role == 'user' %}"
    ),
}


def user(text):
    return {"role": "user", "content": text}


def developer(text):
    return {"role": "developer", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def thought(text):
    return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}


def call(call_id, port):
    return {"type": "function_call", "call_id": call_id, "name": "tide", "arguments": json.dumps({"port": port})}


def result(call_id, text):
    return {"type": "function_call_output", "call_id": call_id, "output": text}


CONVERSATIONS = [
    [developer("w1"), user("w2"), thought("w3"), call("a", "w4"), result("a", "w5")],
    [user("w1"), assistant("w2"), call("a", "w3"), result("a", "w4"), assistant("w5"), user("w6")],
    [user("w1"), call("a", "w2"), result("a", "w3"), user("w4")],
    [user("w1"), call("a", "w2"), result("a", "w3"), developer("w4")],
    [user("w1"), call("a", "w2"), user("w3")],
    [user("w1"), call("a", "w2"), user("w3"), assistant("w4"), result("a", "w5")],
    [user("w1"), call("a", "w2"), result("a", "w3"), call("a", "w4"), result("a", "w5")],
    [assistant("w1"), user("w2"), assistant(""), user("w3")],
    [developer("w1")],
]
PARALLEL = [user("Go."), call("a", "A"), call("b", "B"), result("b", "2"), result("a", "1")]


def prompter(folder, source, family=families.HERMES, tokenizer=None):
    return Prompter(checkpoints.write_checkpoint(folder, source, tokenizer=tokenizer), lambda *_: family)


def prompt(prompter, items, tools=(), thinking=None):
    body = read(ResponsesBody, {"input": items, "tools": list(tools)})
    return prompter.render(body.input, body.tools, PromptOptions(thinking))


def text(*arguments, **options):
    return unescape(prompt(*arguments, **options).escaped_text)


@pytest.mark.parametrize("quirk", QUIRKS)
def test_every_word_arrives_once_and_in_order(tmp_path, quirk):
    model = prompter(tmp_path, QUIRKS[quirk])
    for items in CONVERSATIONS:
        for tools in ([], [TIDE]):
            assert re.findall(r"w\d", text(model, items, tools)) == re.findall(r"w\d", json.dumps(items))


@pytest.mark.parametrize("quirk", ["string arguments", "prints arguments as they come", "results in the reply"])
def test_arguments_are_json_and_results_follow_the_order_of_the_calls(tmp_path, quirk):
    assert text(prompter(tmp_path, QUIRKS[quirk]), PARALLEL) == (
        '(user)Go.(model)<tool_call>tide{"port": "A"}<tool_call>tide{"port": "B"}(result 1)(result 2)(model)'
    )


def test_calls_take_turns_with_their_results_where_a_message_holds_one(tmp_path):
    rendered = text(prompter(tmp_path, QUIRKS["one call a message"]), PARALLEL)
    assert re.findall(r'"[AB]"|result \d', rendered) == ['"A"', "result 1", '"B"', "result 2"]


def test_text_stays_in_the_turn_of_its_calls(tmp_path):
    model = prompter(tmp_path, QUIRKS["alternates and drops text beside calls"])
    assert text(model, [user("Go."), assistant("Looking."), call("a", "A"), result("a", "1")]) == (
        '(user)Go.(model)Looking.<tool_call>tide{"port": "A"}(result 1)(model)'
    )


@pytest.mark.parametrize(
    ("family", "ids"),
    [
        (families.HERMES, ["a", "b"]),
        (families.MISTRAL, ["c00000000", "c00000001"]),
        (families.KIMI_K2, ["functions.tide:0", "functions.tide:1"]),
    ],
)
def test_ids_have_the_familys_form_and_keep_it_from_turn_to_turn(tmp_path, family, ids):
    source = template(each_call("{{ c.function.arguments | tojson }}#{{ c.id }};"), result="#{{ m.tool_call_id }};")
    model = prompter(tmp_path, source.replace(";{% elif", ";{{ m.content }}{% elif"), family)
    assert re.findall("#(.*?);", text(model, PARALLEL)) == ids * 2
    assert text(model, [*PARALLEL, call("c", "C"), result("c", "3")]).startswith(text(model, PARALLEL))


@pytest.mark.parametrize("line", ["{{ p.type }}", "{{ p.type + ', ' + p.description }}"])
def test_a_schema_that_the_template_cannot_restate_goes_into_the_description(tmp_path, line):
    source = (
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
        f"{{% for name, p in t.function.parameters.properties.items() %}} {{{{ name }}}}={line}{{% endfor %}}"
        "{% endfor %}" + checkpoints.PLAIN
    )
    schema = {"type": "object", "properties": {"port": {"anyOf": [{"enum": ["Brest"]}, {"type": "null"}]}}}
    rendered = text(prompter(tmp_path, source), [user("Go.")], [TIDE | {"parameters": schema}])
    assert rendered.startswith("tide: ")
    assert json.dumps(schema) in rendered


@pytest.mark.parametrize(
    ("family", "end", "ends"),
    [
        (families.QWEN35, "{{ enable_thinking }}", ["True", "True", "False"]),
        (families.DEEPSEEK_V31, "{{ thinking }}", ["False", "True", "False"]),
        (families.HARMONY, "{{ reasoning_effort }}", ["", "medium", "low"]),
        (families.MINIMAX_M2, "<think>", ["<think>", "<think>", "<think></think>"]),
        (families.DEEPSEEK_R1, "", ["", "", "<think></think>"]),
    ],
)
def test_thinking_is_switched_in_the_familys_way(tmp_path, family, end, ends):
    model = prompter(tmp_path, "{{ messages[-1].content }}" + end, family)
    assert [text(model, [user("")], thinking=thinking) for thinking in (None, True, False)] == ends


def test_a_family_adds_stops_and_removes_those_that_end_only_a_message(tmp_path):
    tokenizer = checkpoints.byte_tokenizer([*checkpoints.SPECIAL, "<|call|>"])
    family = replace(families.HARMONY, not_stops=("<|im_end|>",))
    assert prompter(tmp_path, checkpoints.PLAIN, family, tokenizer).end_tokens == {tokenizer.token_to_id("<|call|>")}


def test_a_token_that_is_part_of_a_marker_stays_text_even_behind_a_json_escape(tmp_path):
    token = "\uff5cDSML\uff5c"
    tokenizer = checkpoints.byte_tokenizer(markers=[token])
    model = prompter(tmp_path, checkpoints.PLAIN, families.DEEPSEEK_V32, tokenizer)

    def count(word):
        return prompt(model, [user(word), call("a", word), result("a", word)]).tokens.count(
            tokenizer.token_to_id(token)
        )

    assert count(f"<{token}invoke") == count("word") > 0
