"""Grammars against the engine's masks and the parser: by random walks, and by replies that must or must not pass."""

import json
import random
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from raysponse.core.deltas import Append, Open
from raysponse.core.errors import ApiError
from raysponse.core.job import Job
from raysponse.core.request.output_spec import Callee, OutputSpec
from raysponse.core.request.tools import InputFormat
from raysponse.engine.constraints import ConstraintFactory
from raysponse.engine.detokenizer import Detokenizer
from raysponse.engine.interface import Sampled
from raysponse.formats.parser.state import start
from raysponse.formats.spelling.builtin_families import FAMILIES
from raysponse.prompt.grammars.compiler import Grammars
from support.checkpoints import PLAIN, byte_tokenizer, write_checkpoint

BY_NAME = {family.name: family for family in FAMILIES}
SHORT = {"type": "string", "maxLength": 4}
SCHEMA = {
    "type": "object",
    "properties": {
        "port": SHORT,
        "port_code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "unit": {"enum": ["m", "ft", None]},
        "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 5, "maximum": 9}, {"const": True}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2},
    },
    "required": ["days", "either"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "type": "object",
            "properties": {"at": SHORT, "wet": {"type": "boolean"}, "next": {"$ref": "#/$defs/stop"}},
            "additionalProperties": False,
        }
    },
}
VALIDATE = jsonschema.Draft202012Validator(SCHEMA).validate
ARGUMENTS = {"port": 'a"\n', "days": 12, "unit": None, "either": 7, "stops": [{"at": "é", "next": {"wet": True}}]}
TIDE, LOOSE = Callee("tide", SCHEMA, strict=True), Callee("tide_log", {"type": "crab"})
PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // A comment.
hunk: "*** Add: " path LF line+
    | "*** Drop: " path LF
path: /(.+)/
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""
SUMS = 'start: sum\n?sum: INT | "(" sum "+" sum ")"\n%import common.INT\n%ignore " "'


def custom(definition, syntax="lark"):
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return Callee("edit", parameters, input_format=InputFormat(type="grammar", syntax=syntax, definition=definition))


def forced(*callees, most=1):
    return OutputSpec(callees, must_call=True, max_calls=most)


class Model:
    def __init__(self, folder, family, has_tokens=True):
        tags = [
            marker for marker in family.markers if re.fullmatch(r"<[^ ]+>|\[\S+\]", marker) and "DSML" not in marker
        ]
        tags = tags if has_tokens or family.calls.channels else []
        tokenizer = byte_tokenizer(["<|im_end|>", *(["｜DSML｜"] if has_tokens else [])], tags)
        self.family, self.end = family, tokenizer.token_to_id("<|im_end|>")
        self.grammars = Grammars(write_checkpoint(folder, PLAIN, tokenizer=tokenizer), family, {self.end})
        self.tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self.markers = {tag: tokenizer.token_to_id(tag) for tag in tags}
        self.guides = ConstraintFactory(self.tokenizer)
        self.tempting = self.encode('"}])<>/\n\\,0') + list(range(256, tokenizer.get_vocab_size()))

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def guide(self, shape, prompt="", thinking=False, budget=None):
        control = self.grammars.control(shape, prompt, thinking, budget)
        return self.guides.start(Job([0], 1, end_tokens=frozenset({self.end}), constraints=control))

    def admits(self, shape, text, **settings):
        guide = self.guide(shape, **settings)
        for token in self.encode(text):
            if not allows(guide, token):
                return False
            guide.add(token)
        return allows(guide, self.end)

    def written(self, name, arguments):
        call = self.family.write_call(name, json.dumps(arguments, ensure_ascii=False))
        return call.removesuffix("<|call|>")

    def walk(self, shape, seed, prompt="", **settings):
        """A random reply, as the parser's items."""
        guide, chance, pieces = self.guide(shape, prompt, **settings), random.Random(seed), []
        output, plan = Detokenizer(self.tokenizer, [0], ()), []
        while not guide.is_finished:
            assert len(pieces) < 5000
            if not plan and chance.random() < 0.1:
                plan = self.encode(chance.choice(["", "\n"]) + chance.choice(self.family.markers))
            pool = self.tempting if chance.random() < 0.4 else ()
            options = [token for token in plan[:1] or pool if allows(guide, token)]
            plan = plan[1:] if options else []
            bits = bin(int.from_bytes(guide.mask, "little"))[:1:-1] if not options else ""
            token = chance.choice(options or [match.start() for match in re.finditer("1", bits)])
            if token == self.end:
                break
            guide.add(token)
            pieces += output.add(Sampled(token))
        tools = {callee.name: callee.parameters for callee in shape.callees}
        items = []
        for delta in start(self.family, tools, prompt, self.markers).feed(pieces, "stop"):
            if isinstance(delta, Open):
                items.append([delta.name or delta.kind, ""])
            elif isinstance(delta, Append):
                items[-1][1] += delta.text
            else:
                assert delta.complete
        return items


def allows(guide, token):
    return guide.mask is None or bool(int.from_bytes(guide.mask, "little") >> token & 1)


DISTINCT = {(family.reasoning, family.calls): family for family in FAMILIES}.values()


@pytest.fixture(scope="module", params=[(f.name, t) for f in DISTINCT for t in (True, False)], ids=str)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), BY_NAME[request.param[0]], request.param[1])


@pytest.fixture
def named(tmp_path):
    return lambda name: Model(tmp_path, BY_NAME[name])


def test_forced_calls_parse_back_valid(model):
    for seed in range(4):
        items = model.walk(forced(TIDE, most=2), seed, thinking=None, budget=6)
        made = [item for item in items if item[0] != "reasoning"]
        assert len(made) in (1, 2) and {name for name, _ in made} == {"tide"}
        for _, arguments in made:
            VALIDATE(json.loads(arguments))


def test_a_loose_callee_gets_an_object(model):
    ((name, arguments),) = model.walk(forced(LOOSE), 0)
    assert name == "tide_log" and isinstance(json.loads(arguments), dict)


def test_a_schema_binds_the_answer_after_the_budget(model):
    prompt = model.family.reasoning.open if model.family.reasoning else ""
    for seed in range(2):
        *before, (kind, text) = model.walk(OutputSpec(schema=SCHEMA), seed, prompt, thinking=True, budget=5)
        assert kind == "message" and all(item[0] == "reasoning" for item in before)
        VALIDATE(json.loads(text))


def test_auto_leaves_text_free_and_binds_a_strict_call(model):
    shape, header = OutputSpec((TIDE, LOOSE)), "<|channel|>final<|message|>" if model.family.calls.channels else ""
    assert model.admits(shape, header + "High <b>tide</b> {now}.")
    assert model.admits(shape, model.written("tide", ARGUMENTS))
    assert model.admits(shape, model.written("tide_log", {"any": [1, {"b": None}], "more": "x"}))
    assert not model.admits(shape, model.written("tide", ARGUMENTS | {"days": 21}))
    assert not model.admits(shape, model.written("fly", {}))
    assert not model.admits(OutputSpec(is_subset=True), model.written("tide", ARGUMENTS))
    if model.family.calls.is_marked and not header:
        assert model.admits(shape, "Let me look. " + model.written("tide", ARGUMENTS))


def test_with_tools_and_a_schema_it_calls_or_answers(model):
    shape, header = (
        OutputSpec((TIDE,), schema=SCHEMA),
        "<|channel|>final<|message|>" if model.family.calls.channels else "",
    )
    assert model.admits(shape, model.written("tide", ARGUMENTS))
    assert model.admits(shape, header + '{"days": 1,"either": true}')
    assert not model.admits(shape, header + '{"days":  1,"either": true}')
    assert not model.admits(shape, header + "Hello")


def test_a_custom_grammar_binds_the_decoded_input(model):
    patch = '*** Begin\n*** Add: a b.py\n+print("é\\n")\t<b>\n+\n*** Drop: c\n*** End\n'
    for grammar, good, bad in [(PATCH, patch, patch.replace("+p", "p")), (SUMS, "(1 + (2+30))", "(1+2")]:
        assert model.admits(forced(custom(grammar)), model.written("edit", {"input": good}))
        assert not model.admits(forced(custom(grammar)), model.written("edit", {"input": bad}))
    pattern = r'\d{2}["\\\n]{1,3}[^a-z]{2}(?s:.)\s(?i:n\t)'
    ((_, arguments),) = model.walk(forced(custom(pattern, "regex")), 0)
    assert re.fullmatch(pattern, json.loads(arguments)["input"])


def test_a_reply_cannot_end_or_call_inside_reasoning(named):
    model, shape = named("qwen3"), OutputSpec((TIDE,))
    call = model.written("tide", ARGUMENTS)
    assert model.admits(shape, "<think>Hm.</think>\n\n" + call, thinking=None)
    assert not model.admits(shape, "<think>Hm.</think>" + call, thinking=False)
    assert not model.admits(shape, "<think>Hm.", thinking=None)
    assert not model.admits(shape, f"<think>{call}</think>", thinking=None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite33", "<think>a</think><response>yes</response>"),
        ("granite32", "Here's my thought process: a\nHere is my response: yes"),
        ("harmony", "<|channel|>analysis<|message|>a<|end|><|start|>assistant" * 2 + "<|channel|>final<|message|>yes"),
    ],
)
def test_gbnf_begins_after_the_familys_own_markers(named, name, text):
    model, shape = named(name), OutputSpec(gbnf='root ::= "yes" | "no"')
    assert model.admits(shape, text, thinking=True)
    assert not model.admits(shape, text.replace("yes", "maybe"), thinking=True)


def test_nothing_to_enforce_costs_nothing(named):
    model = named("qwen3")
    assert model.guide(OutputSpec((LOOSE,)), "<think></think>\n", thinking=None, budget=9) is None
    assert model.grammars.token_bytes(model.encode("é")[0]) == b"\xc3"


def strict(**properties):
    return forced(Callee("tide", {"properties": properties}, strict=True))


@pytest.mark.parametrize(
    ("name", "shape", "param", "why"),
    [
        (
            "hermes",
            OutputSpec(schema={"type": "crab"}, schema_param="text.format.schema"),
            "text.format.schema",
            "crab",
        ),
        ("hermes", OutputSpec(schema={"uniqueItems": True}), "json_schema", "uniqueItems"),
        ("hermes", OutputSpec(gbnf="root ::= missing"), "grammar", "missing"),
        ("hermes", OutputSpec(gbnf="root = ("), "grammar", "::="),
        ("hermes", OutputSpec(must_call=True), "tool_choice", "no tool"),
        ("hermes", forced(custom(r"\p{L}", "regex")), "tools", r"\p{L}"),
        ("hermes", forced(custom("(?=a)a", "regex")), "tools", "edit"),
        ("hermes", forced(custom("start: <[256]>")), "tools", "<[256]>"),
        ("hermes", forced(custom("start: line")), "tools", "line"),
        ("hermes", forced(custom('start: /.+/ "\\n" start?')), "tools", "swallow"),
        ("qwen3_coder", strict(day={"type": "string", "format": "date"}), "tools", "format"),
        ("gemma4", strict(pair={"type": "array", "prefixItems": [SHORT]}), "tools", "prefixItems"),
    ],
)
def test_refusals_name_the_field_and_the_reason(named, name, shape, param, why):
    with pytest.raises(ApiError, match=re.escape(why)) as refusal:
        named(name).guide(shape)
    assert refusal.value.param == param
