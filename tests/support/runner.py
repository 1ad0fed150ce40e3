"""Runners that need no model."""

import time
from dataclasses import dataclass

from raysponse.core.job import Logprobs
from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer


def made_up_logprobs(token, count):
    """The token gets -0.5, and its rivals, the ids after it, get less."""
    return Logprobs(-0.5, tuple((token + rank, -0.5 - rank) for rank in range(count)))


@dataclass(frozen=True, slots=True)
class Completed:
    """The Pending of a runner that does a step's work before `start` returns."""

    sampled: list[Sampled]

    def draw(self, late=()):
        pass

    def result(self) -> list[Sampled]:
        return self.sampled


class FakeRunner:
    """A subclass has a `capacity`, and a `run(spans)` that returns their draws. Prompts get made-up logprobs."""

    media = None
    drafter = None
    pages = {}
    vocabulary_size = 1 << 16

    def start(self, spans, after=None):
        drawn = iter(self.run(spans))
        sampled = []
        for span in spans:
            first = span.end - span.logit_count + 1
            for token in span.tokens[first : first + span.scored]:
                sampled.append(Sampled(token, made_up_logprobs(token, span.job.top_logprobs or 0)))
            sampled += [next(drawn) for _ in range(span.logit_count - span.scored)]
        return Completed(sampled)

    def release(self, key):
        pass


class ScriptedRunner(FakeRunner):
    """Says what a test tells it to."""

    capacity = Capacity(block_size=16, block_count=2048, step_tokens=512, context_tokens=4096)

    def __init__(self, tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer()
        self.say("Hello.")

    @property
    def vocabulary_size(self):
        return self.tokenizer.get_vocab_size()

    def say(self, text, pause_s=0.0, fail_at=None):
        self.script = self.tokenizer.encode(text + "<|im_end|>").ids
        self.pause_s = pause_s
        self.fail_at = fail_at

    def run(self, spans):
        time.sleep(self.pause_s)
        self.job = spans[-1].job
        positions = [span.end - len(span.job.prompt) for span in spans if span.samples]
        if self.fail_at in positions:
            raise RuntimeError(self.tokenizer.decode(self.job.prompt))
        return [Sampled(self.script[min(position, len(self.script) - 1)]) for position in positions]


class Turns(ScriptedRunner):
    """Says the script that matches how many results its prompt holds, and then the last."""

    def say(self, *texts):
        self.scripts = [self.tokenizer.encode(text + "<|im_end|>").ids for text in texts]
        self.pause_s, self.fail_at = 0, None

    def run(self, spans):
        results = self.tokenizer.decode(spans[0].job.prompt, skip_special_tokens=False).count("<|im_start|>tool\n")
        self.script = self.scripts[min(results, len(self.scripts) - 1)]
        return super().run(spans)
