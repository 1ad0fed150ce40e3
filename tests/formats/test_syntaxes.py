"""What is particular to each syntax, on examples that are tried at every cut."""

import pytest

from formats.parsing import FAMILIES, call, check, family, message, parse, reasoning
from raysponse.formats.registry import Registry
from raysponse.formats.spelling import builtin_syntaxes as syntaxes

RUNG, CUPS = call("ring", "{}"), call("brew", '{"cups": 2}')
QWEN = "<function=brew>\n<parameter=cups>\n2\n</parameter>\n</function>"
INVOKE = '<invoke name="ring">\n</invoke>'
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
V3 = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>brew\n{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
DSML = '<｜DSML｜tool_calls><｜DSML｜invoke name="brew">'
DSML += '<｜DSML｜parameter name="cups"{}</｜DSML｜parameter></｜DSML｜invoke>'
LLAMA = '{"name": "brew", "parameters": {"cups": 2}}'


@pytest.mark.parametrize(
    ("name", "output", "items"),
    [
        ("QWEN_XML", f"Now.{QWEN}\n</tool_call>\nDone.", [message("Now."), CUPS, message("Done.")]),
        ("QWEN_XML", f"<tool_call>{QWEN}{QWEN}</tool_call><function=x>", [CUPS, CUPS, message("<function=x>")]),
        ("QWEN_XML", "<function=brew><parameter=cups>2</parameter></tool_call>\n", [CUPS]),
        ("QWEN_XML", "<function=brew>cups: 2</function>", [call("brew", "cups: 2")]),
        ("QWEN_XML", "<function=brew><parameter=a>b</function>", [call("brew", '{"a": "b</function>')]),
        ("QWEN_XML", f"<think>{QWEN} or not</think>{QWEN}", [reasoning(f"{QWEN} or not"), CUPS]),
        ("MINIMAX_M2", f"<minimax:tool_call>{INVOKE}And{INVOKE}</minimax:tool_call>", [RUNG, message("And"), RUNG]),
        ("MINIMAX_M2", f'<minimax:tool_call>{INVOKE}<invoke name="br', [RUNG, message('<invoke name="br')]),
        ("DEEPSEEK_V4", DSML.format(' string="true">2'), [call("brew", '{"cups": "2"}')]),
        ("DEEPSEEK_V4", DSML.format(' string="false">two'), [call("brew", '{"cups": "two"}')]),
        ("DEEPSEEK_V4", DSML.format(">2"), [CUPS]),
        ("DEEPSEEK_V3", V3.format('{"cups": 2}'), [CUPS]),
        ("DEEPSEEK_V3", V3.format('```json\n{"cups": 2\n```'), [call("brew", '{"cups": 2')]),
        ("DEEPSEEK_V3", V3.format("```json\nnull\n```"), [call("brew", "{}")]),
        ("DEEPSEEK_V3", V3.format("```json\n```"), [call("brew", "{}")]),
        ("KIMI_K2", KIMI.format("brew:12", r'"{\"cups\": 2}"'), [CUPS]),
        ("KIMI_K2", KIMI.format(" functions.a.b:0 ", ""), [call("a.b", "{}")]),
        ("KIMI_K2", KIMI.format("functions.brew:0", '{"cups": 2}}'), [call("brew", '{"cups": 2}}')]),
        ("GLM45", "<tool_call>ring\n</tool_call>So.<tool_call> ring </tool_call>", [RUNG, message("So."), RUNG]),
        ("GLM45", '<tool_call>brew\n{"cups": 2}\n</tool_call>', [CUPS]),
        ("MISTRAL", '[TOOL_CALLS] brew{"cups": 2} Done.[TOOL_CALLS]ring[ARGS]', [CUPS, message("Done."), RUNG]),
        ("MISTRAL", '[TOOL_CALLS] [{"name": "ring"}, {"name": "ring"}] Done.', [RUNG, RUNG, message("Done.")]),
        ("MISTRAL_OLD", '[TOOL_CALLS]brew[CALL_ID]x1[ARGS]{"cups": 2}', [CUPS]),
        ("LLAMA3", f' {LLAMA}\n{{"type": "function", "arguments": {{}}, "name": "ring"}}', [CUPS, RUNG]),
        ("LLAMA3", f'<think>Hm.</think>{LLAMA}; {{"a": 1}}', [reasoning("Hm."), CUPS, message('{"a": 1}')]),
        ("PYTHONIC", "[brew(cups=2,), ring( )] Done.", [CUPS, RUNG, message("Done.")]),
        ("PYTHONIC", "[brew(cups=len('a)')), ring()]", [call("brew", "(cups=len('a)'))"), RUNG]),
        ("GEMMA4", "<|tool_call>call:brew{note:it's}<tool_call|>", [call("brew", "{note:it's}")]),
        ("GEMMA4", "<|tool_call>call:brew{a:{\"b\": 'c'},d:None}", [call("brew", '{"a": {"b": "c"}, "d": null}')]),
        ("GEMMA4", "<|tool_call>call:ring<tool_call|>", [RUNG]),
        ("GRANITE", "Here's my thought process: Hot. Here's my response: Tea.", [reasoning("Hot."), message("Tea.")]),
    ],
)
def test_variants_and_slips_of_each_syntax(name, output, items):
    check(output, items, family=FAMILIES[name])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("QWEN_XML", "<function=other></function> <functional>"),
        ("MINIMAX_M2", INVOKE.replace("ring", "other")),
        ("GLM47", "Between <tool_call> and </tool_call>, as in <tool_call>...</tool_call>, or a <tool_call> tag.\nSo"),
        ("MISTRAL", "[TOOL_CALLS] and [ARGS] are markers"),
        ("LLAMA3", f"Send {LLAMA}"),
        ("LLAMA3", '{"name": "brew", "cups": 2}'),
        ("LLAMA3", '<|python_tag|>{"name": "other", "parameters": {}}'),
        ("PYTHONIC", "[brew](tea.md)"),
        ("PYTHONIC", "[other(cups=2)]"),
        ("PYTHONIC", "Try [ring()]"),
        ("HARMONY", "assistants have no header"),
    ],
)
def test_what_only_resembles_a_call_is_text(name, output):
    check(output, [message(output)], family=FAMILIES[name])


@pytest.mark.parametrize(
    ("literal", "delivered"),
    [
        ("(+1, .5, 0x1F, 1_000, -2e3)", "[1, 0.5, 31, 1000, -2e3]"),
        ("{1: true, 'b': None,}", '{"1": true, "b": null}'),
        (r"'\x41\101\N{BULLET}\U0001FAD6\d\''", r'"\u0041\u0041•🫖\\d' + "'\""),
        (r"r'\n'", r'"\\n"'),
        ("'''a'b''c\n'''", "\"a'b''c\\n\""),
        ("''", '""'),
    ],
)
def test_python_literals_become_json(literal, delivered):
    check(f"[brew(a={literal})]", [call("brew", f'{{"a": {delivered}}}')], family=FAMILIES["PYTHONIC"])


@pytest.mark.parametrize(
    ("schema", "text", "delivered"),
    [
        ({}, "007", '"007"'),
        ({}, "NaN", '"NaN"'),
        ({}, '"a"', r'"\"a\""'),
        ({}, "None", "null"),
        ({}, "9" * 30, "9" * 30),
        ({}, "{'a': (1, None), 'b': '\\d'}", r'{"a": [1, null], "b": "\\d"}'),
        ({}, "1,000", '"1,000"'),
        ({}, "{1, 2}", '"{1, 2}"'),
        ({}, "[len('a')]", "\"[len('a')]\""),
        ({"type": "number"}, "+.5", "0.5"),
        ({"type": "string"}, "['a']", "\"['a']\""),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "integer"}, "1.5", '"1.5"'),
        ({"type": "integer"}, "true", '"true"'),
        ({"type": "number"}, " 2 ", "2"),
        ({"type": "array"}, "[1,", '"[1,"'),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"enum": ["a", 1]}, "1", "1"),
        ({"oneOf": [{"type": "string"}, {"$ref": "#/$defs/flag"}]}, "False", "false"),
        ({"$ref": "#/$defs/flag"}, "1", '"1"'),
        ({"$ref": "#/properties/a"}, "1", "1"),
    ],
)
def test_raw_values_take_a_type_that_the_schema_allows(schema, text, delivered):
    tools = {"brew": {"properties": {"a": schema}, "$defs": {"flag": {"type": "boolean"}}}}
    output = f"<tool_call>brew<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    check(output, [call("brew", f'{{"a": {delivered}}}')], family=FAMILIES["GLM47"], tools=tools)


@pytest.mark.parametrize(
    ("prompt_end", "output", "items"),
    [
        ("", " to=functions.ring<|channel|>analysis<|message|><|call|>", [RUNG]),
        ("", "<|channel|>final<|message|>A<|end|><|channel|>final<|message|>B<|return|>", [message("A"), message("B")]),
        ("", "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>fin", [reasoning("A")]),
        ("", '<|channel|>x to=functions.a json<|message|>{"b": "<|end|>"}', [call("a", '{"b": "<|end|>"}')]),
        ("<|start|>assistant<|channel|>analysis<|message|>", "A<|end|>", [reasoning("A")]),
        ("<|channel|>analysis<|message|>Old.<|end|><|start|>assistant", "B", [message("B")]),
    ],
)
def test_harmony_goes_by_its_headers(prompt_end, output, items):
    check(output, items, family=FAMILIES["HARMONY"], prompt_end=prompt_end)


def test_the_markers_around_an_answer_are_dropped():
    output = "<think>Hot.</think>\n<response>Tea <response>.</response>"
    check(output, [reasoning("Hot."), message("Tea <response>.")], family=family(None, syntaxes.GRANITE33_THINK))


@pytest.mark.parametrize("think", syntaxes.REASONING_PARSERS.values(), ids=syntaxes.REASONING_PARSERS)
def test_the_answer_follows_a_forced_close(think):
    items = parse(["Hot", think.forced_close, "Tea"], family=family(None, think), prompt_end=think.open)
    assert items == [reasoning("Hot"), message("Tea")]


def m3(text):
    return text.replace("<", "]<]minimax[>[<").replace("&lt;", "<")


K3_CALL = '<|open|>call tool="brew" index="12"<|sep|><|open|>argument key="cups" type="number"<|sep|>2'
K3_CALL += "<|close|>argument<|sep|><|close|>call<|sep|>"
K3_END = f"<|close|>response<|sep|><|open|>tools<|sep|>{K3_CALL}<|close|>tools<|sep|><|close|>message<|sep|>"
ATEM = '<atem:function_calls>\n<atem:invoke name="brew">\n<atem:parameter name="cups">2</atem:parameter>\n'
ATEM += "</atem:invoke>\n</atem:function_calls>"
NEXT = "<|eom|><|start|>assistant"
LIST = '[{"name": "brew", "arguments": {"cups": 2}}, {"name": "ring", "arguments": {}}]'


@pytest.mark.parametrize(
    ("reasoning_parser", "tool_parser", "prompt_end", "output", "items"),
    [
        (
            "kimi_k3",
            "kimi_k3",
            "<|open|>think<|sep|>",
            "Hot.<|close|>think<|sep|><|open|>response<|sep|>Now." + K3_END,
            [reasoning("Hot."), message("Now."), CUPS],
        ),
        ("kimi_k3", "kimi_k3", "<|open|>response<|sep|>", K3_END, [CUPS]),
        (
            "muse_glimmer",
            "muse_glimmer",
            "<|start|>assistant",
            f" to=self<|message|>Hot.{NEXT} to=commentary<|message|>Now.{NEXT} to=brew<|message|>{ATEM}"
            f"{NEXT} to=brew<|message|>{ATEM}{NEXT} to=user<|message|>Go to=self.",
            [reasoning("Hot."), message("Now."), CUPS, CUPS, message("Go to=self.")],
        ),
        ("minimax_m3", "minimax_m3", "", "</mm:think>Tea.</mm:think>", [message("Tea.</mm:think>")]),
        (
            "olmo3",
            "olmo3",
            "",
            "<function_calls>brew(cups=2)\nring()</function_calls>So.",
            [CUPS, RUNG, message("So.")],
        ),
        (
            None,
            "lfm2",
            "",
            "<|tool_call_start|>[brew(cups=2), ring()]<|tool_call_end|>So.",
            [CUPS, RUNG, message("So.")],
        ),
        (None, "nemotron_json", "", f"<TOOLCALL>{LIST}</TOOLCALL>", [CUPS, RUNG]),
        (None, "granite", "", f"<tool_call>{LIST}</tool_call>", [CUPS, RUNG]),
        (None, "phi4_mini_json", "", f"Use functools. functools{LIST}", [message("Use functools."), CUPS, RUNG]),
        (None, "apertus", "", '<|tools_prefix|>[{"brew": {"cups": 2}}, {"ring": {}}]<|tools_suffix|>', [CUPS, RUNG]),
        (
            "cohere_command3",
            "cohere_command3",
            "",
            "<|START_THINKING|>Hot.<|END_THINKING|><|START_ACTION|>[\n"
            '    {"tool_call_id": "0", "tool_name": "brew", "parameters": {"cups": 2}}\n]<|END_ACTION|>',
            [reasoning("Hot."), CUPS],
        ),
    ],
)
def test_a_whole_reply_is_read_by_its_parsers_names(reasoning_parser, tool_parser, prompt_end, output, items):
    check(output, items, family=Registry().named(reasoning_parser, tool_parser).family, prompt_end=prompt_end)


def test_nested_elements_take_their_types_from_the_schema_at_every_depth():
    pot = {"properties": {"code": {"type": "string"}, "cups": {"type": "integer"}, "in": {"$ref": "#/$defs/pot"}}}
    pots = {"type": "array", "items": {"$ref": "#/$defs/pot"}}
    schema = {"properties": {"pots": pots, "none": pots, "invoke": {"type": "string"}}, "$defs": {"pot": pot}}
    inside = "<pots>\n<item><code>7</code><in><cups>7</cups></in></item></pots><none></none><invoke> &lt;b></invoke>"
    arguments = '{"pots": [{"code": "7", "in": {"cups": 7}}], "none": [], "invoke": " <b>"}'
    output = m3(f'<tool_call>\n<invoke name="brew">{inside}</invoke>\n</tool_call>')
    check(output, [call("brew", arguments)], family=FAMILIES["MINIMAX_M3"], tools={"brew": schema})
