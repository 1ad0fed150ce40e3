"""A model that recites what follows "SAY " in its prompt, so that any replica in any process gives the same reply.

It draws a letter for each "?" from the seed, and obeys masks. Some characters make it misbehave when it reaches them.
"""

import os
import random
import time
from functools import lru_cache

from tokenizers import Tokenizer

from raysponse.engine.interface import Capacity, Sampled
from support.runner import ScriptedRunner
from support.wire import TIDE

RAISE = "\x01"
CRASH = "\x02"
HANG_ONCE = "\x03"
LONG = "the sea ??? é 🌊 " * 12
SHAPE = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"const": 7}}, "required": ["a", "b"]}
REQUESTS = {
    "reasoning": {"input": f"SAY <think>{LONG}</think>Yes ???."},
    "budget": {"input": f"SAY <think>{LONG}{LONG}</think>Yes.", "reasoning_budget_tokens": 200},
    "call": {
        "input": f'SAY <tool_call>{{"name": "tide", "arguments": {{"port": "{LONG}"}}}}</tool_call>',
        "tools": [TIDE],
    },
    "schema": {
        "input": f'SAY {{"a":"{LONG}","b":1}}',
        "text": {"format": {"type": "json_schema", "schema": SHAPE | {"additionalProperties": False}}},
    },
    "stop": {"input": f"SAY {LONG}the seal", "stop": ["the seal"]},
}


def gist(response):
    """All that must not depend on which replicas wrote it."""
    items = [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in response["output"]]
    return response["status"], items, {**(response["usage"] or {}), "input_tokens_details": None}


class Reciter(ScriptedRunner):
    capacity = Capacity(block_size=16, block_count=2048, step_tokens=512, context_tokens=4096)

    def __init__(self, folder=None, pause_s=0.0):
        super().__init__(folder and Tokenizer.from_file(str(folder / "tokenizer.json")))
        self.folder = folder
        self.pause_s = pause_s
        self._script = lru_cache(256)(self._read)

    def run(self, spans):
        time.sleep(self.pause_s)
        if self.folder and any(span.end - span.start > 1 for span in spans):
            (self.folder / f"{os.getpid()}.busy").touch()
        return [Sampled(self._draw(span)) for span in spans if span.samples]

    def _read(self, prompt):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False).rpartition("SAY ")[2]
        return self.tokenizer.encode(text.partition("<|im_end|>")[0] + "<|im_end|>").ids

    def _draw(self, span):
        script = self._script(tuple(span.job.prompt))
        position = span.end - len(span.job.prompt)
        token = script[min(position, len(script) - 1)]
        character = self.tokenizer.decode([token])
        self._misbehave(character)
        if character == "?":
            token = self.tokenizer.token_to_id(random.Random(span.job.seed + position).choice("abcdefgh"))
        allowed = int.from_bytes(span.mask, "little") if span.mask else -1
        return token if allowed >> token & 1 else (allowed & -allowed).bit_length() - 1

    def _misbehave(self, character):
        if character == RAISE:
            raise RuntimeError
        if character == CRASH:
            os._exit(1)
        if character == HANG_ONCE and not (self.folder / "has_hung").exists():
            (self.folder / "has_hung").touch()
            time.sleep(3600)
