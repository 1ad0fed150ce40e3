"""Finds the search result that each sentence of an answer rests on.

Small models never cite, and large ones each do so in their own way. So no model is asked to: a sentence is compared
with what the model was shown. The answer's text stays as it was written, and a replay gives the same citations.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from raysponse.core.wire import JsonDict
from raysponse.service.retrieval.index import UNSPACED, words_of

# It ends at a line's end, or at a mark that no letter or digit follows, as one does in 3.5 and in a.pdf.
SENTENCE = re.compile(r"\S[^\n]*?(?:[。！？।]+|[.!?][\"'”’)\]*]*(?!\S)|(?=[^\S\n]{0,8}$))", re.MULTILINE)
IS_UNSPACED = re.compile(f"[{UNSPACED}]")
STEM_LETTERS = 5
SHORTEST_WORD = 4  # Shorter ones are mostly articles and the like, in any language that has them.
MOST_SHARE = 0.7  # Of a sentence's words. With this many in a source, it rests on that source.
SOME_SHARE = 0.3  # This many will do, if one of them is not from the query.
# Any passage has some of these, and so has a sentence that only apologizes or offers help. They support nothing alone.
COMMON_WORDS = """
    about after also anything based been before being both cannot could does each else feel find found free from
    further have help here however information into just know like many more most much need only other over please
    provide question should some something sorry such sure than that their them then there these they this those
    very want were what when where whether which while will with would your
"""


@dataclass(frozen=True)
class Source:
    """A search result that the model was shown."""

    text: str
    query: str
    annotation: JsonDict  # Less its place in the answer.

    @property
    def name(self) -> str:
        return str(self.annotation.get("url") or self.annotation.get("filename"))


def cite(answer: str, sources: Sequence[Source]) -> list[JsonDict]:
    """The annotations of an answer. Of two sources that support a sentence equally, the earlier is cited."""
    holders = defaultdict(list)
    for number, source in enumerate(sources):
        for key in _keys(source.text):
            holders[key].append(number)
    with_numbers = {number for key, numbers in holders.items() if key.isdigit() for number in numbers}
    annotations = []
    for match in SENTENCE.finditer(answer):
        sentence = match[0]
        named = {source.name: source for source in reversed(sources) if _names(sentence, source.name)}
        for source in named.values() or _supporting(sentence, sources, holders, with_numbers):
            is_url = source.annotation["type"] == "url_citation"
            place = {"start_index": match.start(), "end_index": match.end()} if is_url else {"index": match.end()}
            annotations.append(source.annotation | place)
    return annotations


def _names(sentence: str, name: str) -> bool:
    """A name without a dot may be an ordinary word."""
    if "." not in name or name not in sentence:
        return False
    return bool(re.search(rf"(?<![\w/.-]){re.escape(name)}(?![\w/-]|\.\w)", sentence))


def _supporting(
    sentence: str, sources: Sequence[Source], holders: dict[str, list[int]], with_numbers: set[int]
) -> Iterator[Source]:
    """The source that has most of the sentence's words, and then others, while they have enough of the rest."""
    keys = _keys(sentence)
    figures = {key for key in keys if key.isdigit()}
    if keys == figures and len(sentence) <= 3 and sentence.endswith("."):  # It numbers a list's entry.
        return
    left = set(keys)
    while counts := Counter(number for key in left for number in holders.get(key, ())):
        best = min(counts, key=lambda number: (-counts[number], number))
        found = {key for key in left if best in holders.get(key, ())}
        share = len(found) / len(keys)
        telling = found - COMMON_KEYS
        is_new = bool(telling - _keys(sources[best].query))
        is_enough = (share >= MOST_SHARE and telling) or (share >= SOME_SHARE and is_new)
        has_other_figures = figures and best in with_numbers and not figures & found and figures <= left
        if has_other_figures or not is_enough:
            return
        yield sources[best]
        left -= found


def _keys(text: str) -> set[str]:
    """The words that carry meaning. Without spaces these are pairs of characters, since one alone is in any text."""
    keys: set[str] = set()
    for is_unspaced, run in groupby(words_of(text), lambda word: bool(IS_UNSPACED.match(word))):
        words = list(run)
        keys.update(map("".join, pairwise(words)) if is_unspaced else _stems(words))
    return keys


def _stems(words: Iterable[str]) -> Iterator[str]:
    """Words are cut short, so that their endings don't matter."""
    for word in words:
        if not word.isalpha():
            yield word
        elif len(word) >= SHORTEST_WORD or not word.isascii():
            yield word.removesuffix("s")[:STEM_LETTERS]


COMMON_KEYS = _keys(COMMON_WORDS)
