"""Stop strings and stop tokens count in the answer alone, however the output is cut into tokens or moved."""

from dataclasses import replace

import pytest

from raysponse.core.job import Budget, Chunk, ConstraintSpec, Job
from raysponse.engine.interface import Sampled
from raysponse.engine.output import OutputState
from support.checkpoints import byte_tokenizer

FRAME = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
MARKERS = ["<think>", "</think>", *FRAME]
BYTES = byte_tokenizer(markers=MARKERS)
WORDS = byte_tokenizer(markers=[*MARKERS, ":\n\nOne\n", "\n\n", "Here is", "\nT"])

ANALYSIS = "<|channel|>analysis<|message|>"
TO_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
ASSISTANT = "<|start|>assistant"


def budget(opener, closer, ending=None, markers=(), **settings):
    tokens = {marker: BYTES.token_to_id(marker) for marker in markers}
    return Budget(None, (opener,), (closer,), (ending or closer,), tokens, **settings)


THINK = budget("<think>", "</think>", markers=MARKERS[:2])
OPENED = replace(THINK, is_open=True)
WRAPPED = budget("<think>", "</think>", "</think><answer>", MARKERS[:2])
SPELLED = budget("Here is my thought:", "Here is my answer:")
HARMONY = budget(ANALYSIS, "<|end|>", TO_FINAL, FRAME, reopens=True)


def write(tokenizer, job, tokens):
    """The chunks of a model that says `tokens`, and then ends."""
    output = OutputState(job, tokenizer, 4096, None)
    chunks = []
    for token in [*tokens[len(job.resumed) :], *job.end_tokens]:
        chunks.append(output.append(Sampled(token)))
        if chunks[-1].finish:
            return chunks


def merged(chunks):
    whole = Chunk()
    for chunk in chunks:
        whole.absorb(chunk)
    return whole


def check(tokenizer, reasoning, prompt, text, **stops):
    """The text before "¦" is what must be left. Returns the last chunk."""
    end_tokens = frozenset({tokenizer.token_to_id("<|im_end|>")})
    job = Job(tokenizer.encode(prompt).ids, 999, end_tokens=end_tokens, constraints=ConstraintSpec(None, reasoning))
    job = replace(job, **stops)
    tokens = tokenizer.encode(text.replace("¦", "")).ids
    chunks = write(tokenizer, job, tokens)
    whole = merged(chunks)
    assert ("".join(piece.text for piece in whole.pieces), whole.finish) == (text.partition("¦")[0], "stop")
    for count in range(len(chunks)):
        delivered = merged(chunks[:count])
        resumed = replace(job, resumed=tuple(piece.token for piece in delivered.pieces))
        assert merged([delivered, *write(tokenizer, resumed, tokens)]) == whole
    return whole


@pytest.mark.parametrize("tokenizer", [BYTES, WORDS], ids=["bytes", "words"])
@pytest.mark.parametrize(
    ("reasoning", "prompt", "stop", "text"),
    [
        (None, "Hi", "\n", "¦\nOne"),
        (THINK, "Hi", "\n", "\n<think>\na\nb\n</think>\n\nOne¦\nTwo"),
        (THINK, "Hi", "\n", "\n\nOne¦\nTwo"),
        (THINK, "Hi", "think", "<think>I think</think>I ¦think"),
        (THINK, "Hi", "a</think>b", "<think>a</think>b"),
        (THINK, "Hi", "b", "a<think>¦b"),
        (THINK, "Hi", "🌊", "<think>🌊</think>é¦🌊"),
        (THINK, "Hi", "a", "<think>a a a"),
        (OPENED, "<think>", "\n\n", "a\n\nb</think>\n\nOne\nTwo¦\n\nThree"),
        (WRAPPED, "Hi", "\n", "<think>a</think>\n<answer>\nOne¦\nTwo"),
        (WRAPPED, "Hi", "an", "<think>a</think><¦and"),
        (SPELLED, "Hi", "\n", "Here is my thought:\na\nHere is my answer:\n\nOne¦\nTwo"),
        (SPELLED, "Hi", " ", "Here is my thought: a Here is my answer: One¦ Two"),
        (SPELLED, "Hi", " ", "Here¦ is my cat"),
        (SPELLED, "Hi", " ", "Here¦ is my"),
        (HARMONY, ASSISTANT, "a", f"{ANALYSIS}a{TO_FINAL}One ¦and"),
        (HARMONY, ASSISTANT, "\n", f"{ANALYSIS}a\nb{TO_FINAL}\nOne¦\nTwo"),
        (HARMONY, ASSISTANT, "n", f"<|channel|>commentary<|message|>Hm<|end|>{ASSISTANT}{ANALYSIS}n{TO_FINAL}O¦ne"),
        (HARMONY, ASSISTANT, "t", " to=functions.tide<|channel|>commentary json<|message|>{¦t"),
        (HARMONY, ASSISTANT, "\n", "One¦\nTwo"),
        (HARMONY, f"{ASSISTANT}<|channel|>", "a", f"analysis<|message|>a{TO_FINAL}O¦a"),
        (HARMONY, f"{ASSISTANT}<|channel|>final<|message|>", "\n", "\nOne¦\nTwo"),
        (HARMONY, f"{ASSISTANT}<|channel|>final<|message|>One", "\n", "¦\nTwo"),
    ],
)
def test_a_stop_string_counts_only_in_the_answer(tokenizer, reasoning, prompt, stop, text):
    last = check(tokenizer, reasoning, prompt, text, stop=("unused", stop))
    assert last.stop_string == (stop if "¦" in text else None)


@pytest.mark.parametrize(
    ("reasoning", "stop", "text"),
    [
        (None, "b", "a¦bc"),
        (None, "<think>", "¦<think>a"),
        (THINK, "b", "<think>b</think>¦b"),
        (THINK, "\n", "\n<think>\n</think>\nOne¦\nTwo"),
        (SPELLED, "H", "Here is my thought: H Here is my answer: a¦H"),
        (SPELLED, "H", "¦Hello"),
        (HARMONY, "a", f"{ANALYSIS}a{TO_FINAL}b¦a"),
        (HARMONY, "<|end|>", f"{ANALYSIS}a{TO_FINAL}b¦<|end|>c"),
    ],
)
def test_a_stop_token_counts_only_in_the_answer_and_is_not_shown(reasoning, stop, text):
    last = check(BYTES, reasoning, ASSISTANT, text, stop_tokens=frozenset(BYTES.encode(stop).ids), ignore_eos=True)
    assert last.stop_string is None
