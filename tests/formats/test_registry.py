from raysponse.formats.registry import Entry, Registry
from raysponse.plugins import Family, ReasoningSyntax

PONDER = Family("ponder", ReasoningSyntax("<ponder>", "</ponder>"), marks=("<ponder>",))


def test_a_named_parser_brings_its_familys_stops_to_an_unknown_template():
    family = Registry().choose("openai_gptoss", "openai", "", {})
    assert ("<|call|>" in family.stops, "<|end|>" in family.not_stops) == (True, True)


def test_a_plugin_for_reasoning_leaves_the_detected_calls_alone():
    registry = Registry()
    registry.add(Entry(PONDER, ("ponder",)))
    detected, named = (registry.choose(name, None, "[TOOL_CALLS][ARGS]", {}) for name in (None, "ponder"))
    assert (named.reasoning, named.calls, named.call_id) == (PONDER.reasoning, detected.calls, detected.call_id)


def test_plugins_registered_by_a_call_reach_another_registry_and_are_detected():
    here, there = Registry(), Registry()
    here.add(Entry(PONDER, ("ponder",)))
    there.load(called=here.called)
    assert there.choose(None, None, "<ponder>", {}) == PONDER


def test_a_parser_name_that_two_spellings_share_keeps_the_detected_one():
    template = "<｜hy_eos{}｜> <tool_sep{}> :opensource"
    registry = Registry()
    assert registry.choose("hy_v3", "hy_v3", template, {}) == registry.choose(None, None, template, {})
