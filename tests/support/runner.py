"""A model that says what a test tells it to."""

import time

from raysponse.engine.interface import Capacity, Sampled
from support.checkpoints import byte_tokenizer


class ScriptedRunner:
    capacity = Capacity(block_size=16, block_count=2048, step_tokens=512, context_tokens=4096)

    def __init__(self):
        self.tokenizer = byte_tokenizer()
        self.say("Hello.")

    def say(self, text, pause_s=0.0, fail_at=None):
        self.script = self.tokenizer.encode(text + "<|im_end|>").ids
        self.pause_s, self.fail_at = pause_s, fail_at

    def run(self, spans):
        time.sleep(self.pause_s)
        self.job = spans[-1].job
        positions = [span.end - len(span.job.prompt) for span in spans if span.samples]
        if self.fail_at in positions:
            raise RuntimeError(self.tokenizer.decode(self.job.prompt))
        return [Sampled(self.script[min(position, len(self.script) - 1)]) for position in positions]

    def release(self, key):
        pass
