import json

import pytest

from raysponse.api.responses.body import ResponsesBody
from raysponse.core.wire import read
from raysponse.formats.spelling import builtin_families as families
from raysponse.prompt.prompter import Prompter, PromptOptions
from support import checkpoints
from support.wire import TIDE

SCHEMA = {"type": "object", "properties": {"a": {"description": "The café's city", "enum": ["Brest", "Cork"]}}}
OTHER_SCHEMA = {"type": "object", "properties": {"b": {"type": "integer"}}}
AS_JSON = json.dumps(SCHEMA, ensure_ascii=False)
NOTE = f"Here's the JSON schema that your answer must adhere to:\n<schema>\n{AS_JSON}\n</schema>"
ECHO = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
HARMONY = (
    "<|start|>system<|message|>Rules<|end|>{% if messages[0].role == 'system' or tools %}<|start|>developer<|message|>"
    "{{ messages[0].content + '\n\n' if messages[0].role == 'system' }}{{ tools[0].function.name if tools }}<|end|>"
    "{% endif %}{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}"
)
LONG = "tide " * 400
CALL = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"}
each_template = pytest.mark.parametrize("name", ["PLAIN", "CAPABLE", "STRICT", "ONE_SYSTEM"])


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def model(tmp_path):
    def model(source, family=families.HERMES):
        prompter = Prompter(checkpoints.write_checkpoint(tmp_path, source), lambda *_: family)

        def render(items, schema=SCHEMA, description=None, tools=()):
            body = read(ResponsesBody, {"input": items, "tools": list(tools)})
            return prompter.render(body.input, body.tools, PromptOptions(schema=schema, schema_description=description))

        return render

    return model


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([system("Rule"), user("Hi")], f"(system)Rule(user){NOTE}\n\nHi"),
        ([user(LONG)], f"(user){LONG}\n\n{NOTE}"),
        ([system("Rule")], f"(system)Rule(user){NOTE}"),
        ([user("Hi"), assistant("Hello."), user("Go")], f"(user)Hi(assistant)Hello.(user){NOTE}\n\nGo"),
        ([user("Hi"), assistant("{}"), user("Go")], f"(user){NOTE}\n\nHi(assistant){{}}(user)Go"),
    ],
    ids=["short", "long", "no user", "after prose", "after JSON"],
)
def test_a_note_shows_the_schema(model, items, expected):
    assert model(ECHO)(items).text == expected


def test_json_mode_and_a_description_are_stated(model):
    prompt = model(ECHO)([user("Hi")], {"type": "object"}, "A move.")
    assert prompt.text == "(user)A move.\nYour answer must be a JSON object.\n\nHi"


@pytest.mark.parametrize(
    "place",
    [
        "{{ response_format | tojson }}",
        "{{ response_format }}",
        "{{ response_format.json_schema.schema | tojson if response_format.type == 'json_schema' }}",
        "{{ response_format.json_schema }}",
    ],
)
def test_a_template_that_reads_response_format_gets_it_in_its_own_form(model, place):
    render = model(f"{{% if response_format %}}{place}{{% endif %}}{ECHO}")
    described = json.dumps(SCHEMA | {"description": "A move."}, ensure_ascii=False)
    assert render([user("Hi")], description="A move.").text == f"{described}(user)Hi"


@pytest.mark.parametrize(
    ("items", "tools", "before"), [([], [], ""), ([system("Rule")], [], "Rule\n\n"), ([], [TIDE], "tide\n\n")]
)
def test_harmony_has_it_at_the_end_of_the_developer_message(model, items, tools, before):
    prompt = model(HARMONY, families.HARMONY)([*items, user("Hi")], {"const": "<|end|>"}, "A\nmove.", tools)
    assert prompt.text == (
        f"<|start|>system<|message|>Rules<|end|><|start|>developer<|message|>{before}"
        '# Response Formats\n\n## response\n\n// A\n// move.\n{"const":"<|end|>"}<|end|>'
        "<|start|>user<|message|>Hi<|end|>"
    )


@pytest.mark.parametrize("source", [ECHO, "{{ response_format | tojson if response_format }}" + ECHO, HARMONY])
def test_a_schema_stays_text(model, source):
    typed = "".join(checkpoints.SPECIAL + checkpoints.MARKERS)
    prompt = model(source)([user("Hi")], {"properties": {typed: {"description": typed}}}, typed)
    assert prompt.text.count(typed) == 3
    assert max(prompt.tokens) < 256


@each_template
@pytest.mark.parametrize(
    "items",
    [
        [system(LONG + "end"), user("Go")],
        [user(LONG + "end")],
        [user("Hi"), assistant(LONG + "end"), user("Go")],
        [user("Hi"), assistant(json.dumps({"a": LONG + "end"})), user("Go")],
        [user("Hi"), CALL, {"type": "function_call_output", "call_id": "a", "output": LONG + "end"}, user("Go")],
    ],
    ids=["system", "document", "prose", "JSON", "result"],
)
def test_a_new_schema_leaves_tools_and_long_text_cached(model, name, items):
    render = model(getattr(checkpoints, name))
    plain = render(items, None, tools=[TIDE]).text
    length = max(plain.index(text) + len(text) for text in (LONG + "end", TIDE["description"]))
    starts = [render(items, schema, tools=[TIDE]).text[:length] for schema in (SCHEMA, OTHER_SCHEMA)]
    assert starts == [plain[:length]] * 2


@each_template
@pytest.mark.parametrize("question", ["Hi", LONG], ids=["short", "long"])
def test_the_next_turn_with_the_same_schema_finds_the_whole_of_the_last(model, name, question):
    render = model(getattr(checkpoints, name))
    first = [system("Rule"), user(question)]
    second = [*first, assistant('{"a": "Cork"}'), user("And now?")]
    assert render(second).text.startswith(render(first).text)
