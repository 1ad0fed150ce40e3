import pytest

from raysponse.core.job import Budget
from raysponse.engine.reasoning import Phase, ReasoningTracker
from support.checkpoints import byte_tokenizer

TOKENIZER, SPELLER = byte_tokenizer(), byte_tokenizer([], [])
TOKENS = {marker: TOKENIZER.token_to_id(marker) for marker in ("<think>", "</think>")}


def watch(output, markers=("<think>", "</think>"), tokenizer=TOKENIZER, **settings):
    tracker = ReasoningTracker(Budget(3, markers[:1], markers[1:], markers[1:], TOKENS, **settings), TOKENIZER, [])
    for token in tokenizer.encode(output).ids:
        tracker.add(token, TOKENIZER.decode([token]))
    return tracker.reasoning_tokens, tracker.phase is Phase.REASONING


@pytest.mark.parametrize(
    ("output", "settings", "expected"),
    [
        ("ab", {"is_open": True}, (2, True)),
        ("\n<think>ab", {}, (3, True)),
        ("No<think>abc", {}, (0, False)),
        ("<think>ab</think>c<think>d", {}, (4, False)),
        ("<think>ab</think>c<think>d", {"reopens": True}, (6, True)),
        ("</think>", {"is_open": True, "tokenizer": SPELLER}, (8, True)),
        ("<think>abc", {"tokenizer": SPELLER}, (0, False)),
        ("Hm: a So: b", {"markers": ("Hm:", "So:")}, (7, False)),
    ],
)
def test_what_counts_as_reasoning(output, settings, expected):
    assert watch(output, **settings) == expected
