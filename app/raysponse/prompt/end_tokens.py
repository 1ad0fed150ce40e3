"""The tokens that end a reply, beyond those that a checkpoint's config names. Fine-tunes often name too few."""

from collections import Counter

from raysponse.formats.spelling.family import Family
from raysponse.prompt.capabilities import ASSISTANT, OTHER, USER, Capabilities, TemplateProbe, with_reasoning
from raysponse.prompt.template import PROBE
from raysponse.prompt.tokenizer import PromptTokenizer

WELL_KNOWN_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|end_of_turn|>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<EOS_TOKEN>",
)


def find_end_tokens(
    probe: TemplateProbe, capabilities: Capabilities, tokenizer: PromptTokenizer, family: Family
) -> frozenset[int]:
    """The token with which the template ends the assistant's turn, and the special tokens that end a text anywhere."""
    markers = {token for token, text in tokenizer.controls.items() if text in family.markers}
    not_stops = {token for token, text in tokenizer.controls.items() if text in family.not_stops}
    inner = set(tokenizer.encode(_inside_a_reply(probe, capabilities)))
    eligible = tokenizer.controls.keys() - markers - inner

    found = {tokenizer.special_ids[text] for text in WELL_KNOWN_ENDS if text in tokenizer.special_ids}
    for text in _after_a_reply(probe):
        counts = Counter(tokenizer.encode(text))
        # The first is the one. A token that comes twice is only the markup's punctuation.
        candidates = [token for token, count in counts.items() if count == 1 and token in eligible]
        found.update(candidates[:1])
    return frozenset((found & eligible) - not_stops)


def _after_a_reply(probe: TemplateProbe) -> list[str]:
    """What the template writes after a finished reply, before the user's next words and at the very end."""
    answered = [USER, ASSISTANT | {"content": PROBE}]
    continued = probe.render([*answered, USER | {"content": OTHER}])
    ended = probe.render(answered, add_generation_prompt=False)
    return [_between(continued, PROBE, OTHER), ended.partition(PROBE)[2]]


def _inside_a_reply(probe: TemplateProbe, capabilities: Capabilities) -> str:
    """What the template writes between a reply's reasoning, text and calls. A reply must not stop at any of it."""
    replies = []
    if capabilities.calls:
        replies.append(probe.exchange(OTHER, content=PROBE))
    if capabilities.reasoning_place:
        answer = ASSISTANT | {"content": OTHER}
        replies.append([with_reasoning(answer, PROBE, capabilities.reasoning_place)])
    if capabilities.calls and capabilities.reasoning_place:
        call, result = probe.exchange(OTHER)
        replies.append([with_reasoning(call, PROBE, capabilities.reasoning_place), result])
    return "".join(_between(probe.render([USER, *reply]), PROBE, OTHER) for reply in replies)


def _between(text: str, start: str, end: str) -> str:
    _, _, rest = text.partition(start)
    inner, found, _ = rest.partition(end)
    return inner if found else ""
