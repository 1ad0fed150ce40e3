"""Output with one marker left out, and output that only resembles it, tried at every cut."""

import pytest

from formats.parsing import FAMILIES, call, check, message, reasoning

TOOLS = {"brew": {"properties": {"leaf": {"type": "string"}, "cups": {"type": "integer"}}}, "ring": {}}
ARGUMENTS = '{"leaf": "green", "cups": 2}'
BREWED = call("brew", ARGUMENTS)
RUNG = call("ring", "{}")
TAGGED = ["QWEN_XML", "SEED_OSS", "GLM45", "GLM47", "HY3", "MINIMAX_M2", "DEEPSEEK_V41", "KIMI_K3", "MUSE"]
SECTIONS = [name for name, family in FAMILIES.items() if family.calls.section and family.calls.section.close]


def written(name):
    return FAMILIES[name].calls.write("brew", ARGUMENTS)


def without_each(text, marker):
    before, _, after = text.rpartition(marker)
    return [text.replace(marker, "", 1), before + after]


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_may_lack_its_closer(name):
    family = FAMILIES[name]
    notation = family.calls.arguments
    for output in without_each(written(name), notation.padding + notation.value.close):
        check(output, [BREWED], family=family, tools=TOOLS)


@pytest.mark.parametrize("name", TAGGED)
def test_a_key_may_lack_its_opener(name):
    family = FAMILIES[name]
    for output in without_each(written(name), family.calls.arguments.key.open):
        check(output, [BREWED], family=family, tools=TOOLS)


@pytest.mark.parametrize("name", ["GLM45", "GLM47", "HY3", "DEEPSEEK_V41", "KIMI_K3"])
def test_a_value_may_lack_its_opener(name):
    family = FAMILIES[name]
    for output in without_each(written(name), family.calls.arguments.value.open):
        check(output, [BREWED], family=family, tools=TOOLS)


@pytest.mark.parametrize("name", SECTIONS)
def test_a_section_of_declared_calls_may_lack_its_opener(name):
    family = FAMILIES[name]
    check(written(name).replace(family.calls.section.open, ""), [BREWED], family=family, tools=TOOLS)


HEAD = "<tool_call>\n<function=brew>\n<parameter=leaf>\n"
TAIL = "\n</parameter>\n</function>\n</tool_call>"
UNCLOSED = HEAD + "green\n<parameter=cups>\n2\n</function>\n</tool_call>"
M3 = '@<tool_call>@<invoke name="brew">{}@</invoke>@</tool_call>'.replace("@", "]<]minimax[>[")


@pytest.mark.parametrize(
    ("name", "output", "items"),
    [
        ("QWEN_XML", f"{UNCLOSED}\nAnd\n{UNCLOSED}\nDone.", [BREWED, message("And"), BREWED, message("Done.")]),
        ("QWEN_XML", UNCLOSED + "<tool_call><function=ring></function></tool_call>", [BREWED, RUNG]),
        ("QWEN_XML", "<tool_call>\n<function=ring>\nnull\n</function>\n</tool_call>", [RUNG]),
        ("QWEN_XML", "<function=ring>nullify</function>", [call("ring", "nullify")]),
        ("QWEN_XML", f"<think>{HEAD}gr</think>{written('QWEN_XML')}", [reasoning(HEAD + "gr"), BREWED]),
        ("QWEN_XML", f"<think>Go.{UNCLOSED}\n</think>\n", [reasoning("Go."), BREWED]),
        ("MISTRAL", "[TOOL_CALLS]ring[ARGS]null Done.", [RUNG, message("Done.")]),
        ("MINIMAX_M3", M3.format("@<leaf>green@<cups>2".replace("@", "]<]minimax[>[")), [BREWED]),
        ("HERMES", '<tool_call>{"id": "a", "leaf": "green", "name": "brew", "cups": 2}</tool_call>', [BREWED]),
        ("HERMES", '<tool_call>{"name": "other", "cups": 2}</tool_call>', [call("other", "{}")]),
        ("HARMONY", f"<|channel|>commentary to=brew json<|message|>{ARGUMENTS}", [BREWED]),
        ("HARMONY", "<|channel|>analysis to=python<|message|>1 + 1", [reasoning("1 + 1")]),
        ("LFM2", "[ring()] is a call.", [message("[ring()] is a call.")]),
        ("LFM2", "[other()]<|tool_call_end|>", [message("[other()]<|tool_call_end|>")]),
    ],
)
def test_a_slip_is_read_only_where_it_has_one_reading(name, output, items):
    check(output, items, family=FAMILIES[name], tools=TOOLS)


@pytest.mark.parametrize(
    "value", ["a\n<parameter=leaf>\nb", "a\n<parameter=milk>\nb", "a <parameter=cups> b", "a\n</function>\nb"]
)
def test_markup_that_could_be_data_stays_in_its_value(value):
    delivered = value.replace("\n", "\\n")
    check(HEAD + value + TAIL, [call("brew", f'{{"leaf": "{delivered}"}}')], family=FAMILIES["QWEN_XML"], tools=TOOLS)
