"""A family's grammars on a tiny tokenizer, joined to the engine's masks and the parser."""

import asyncio
import json
import random
import re

from tokenizers import Tokenizer

from raysponse.core.deltas import Append, Open
from raysponse.core.job import Job
from raysponse.engine.constraints import ConstraintFactory
from raysponse.engine.detokenizer import Detokenizer
from raysponse.engine.interface import Sampled
from raysponse.formats.parser.state import start
from raysponse.formats.spelling.builtin_families import FAMILIES
from raysponse.prompt.grammars.compiler import Grammars
from support.checkpoints import PLAIN, byte_tokenizer, write_checkpoint

BY_NAME = {family.name: family for family in FAMILIES}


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

    def compile(self, spec, prompt="", thinking=False, budget=None):
        return asyncio.run(self.grammars.compile(spec, prompt, thinking, budget))

    def guide(self, spec, prompt="", thinking=False, budget=None):
        control = self.compile(spec, prompt, thinking, budget).constraints
        return self.guides.start(Job([0], 1, end_tokens=frozenset({self.end}), constraints=control))

    def admits(self, spec, text, **settings):
        guide = self.guide(spec, **settings)
        for token in self.encode(text):
            if not allows(guide, token):
                return False
            guide.add(token)
        return allows(guide, self.end)

    def written(self, name, arguments):
        call = self.family.write_call(name, json.dumps(arguments, ensure_ascii=False))
        return call.removesuffix("<|call|>")

    def walk(self, spec, seed, prompt="", **settings):
        """A random reply, as the parser's items."""
        guide, chance, pieces = self.guide(spec, prompt, **settings), random.Random(seed), []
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
        tools = {callee.name: callee.parameters for callee in spec.callees}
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
