import pytest

from raysponse.formats.detect import detect
from raysponse.formats.spelling import builtin_families as families
from raysponse.formats.spelling.family import Family

THINK_TOKENS = {"<think>": 1, "</think>": 2}


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.name)
def test_no_family_hides_a_later_one(family):
    assert detect(" ".join(family.marks), {}) == family


@pytest.mark.parametrize(
    ("template", "tokens", "family"),
    [
        ("<tool_call>", THINK_TOKENS, families.HERMES),
        ("<tool_call><function=f><parameter=p>", THINK_TOKENS, families.QWEN3_CODER),
        ("<think></think><tool_call><function=f><parameter=p>", {}, families.QWEN35),
        ("<think></think><tool_call>f<arg_key>k</arg_key><arg_value>", {}, families.GLM47),
        ("[TOOL_CALLS]f[ARGS]", {"[THINK]": 1, "[/THINK]": 2}, families.MISTRAL),
        ("<|im_start|><tool_call>", {"[TOOL_CALLS]": 1}, families.HERMES),
        ("[INST]", {"[TOOL_CALLS]": 1}, families.MISTRAL_OLD),
        ("{{ content }}", THINK_TOKENS, families.QWEN3),
        ("{{ content }}", {}, families.HERMES),
    ],
)
def test_the_tokenizer_decides_only_where_the_template_says_nothing(template, tokens, family):
    assert detect(template, tokens) == family


def test_a_further_family_is_detected_only_by_marks_of_its_own():
    unmarked, marked = Family("unmarked"), Family("marked", marks=("<act>",))
    known = (unmarked, marked, *families.FAMILIES)
    assert [detect(template, {}, known) for template in ("<act></think>", "</think>")] == [marked, families.QWEN3]
