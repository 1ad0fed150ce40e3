import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from raysponse.engine.detokenizer import Detokenizer, TextStream
from raysponse.engine.interface import Sampled
from support.checkpoints import byte_tokenizer

TOKENIZER = byte_tokenizer(markers=["ab", "bab"])


@settings(derandomize=True, deadline=None)
@given(st.text("ab🌊", max_size=20), st.text("ab🌊", min_size=1, max_size=4))
def test_text_ends_before_the_first_stop_string_and_every_token_is_reported(text, stop):
    output, pieces, fed = Detokenizer(TOKENIZER, [0], [stop]), [], []
    for token in TOKENIZER.encode(text).ids:
        if not output.stopped:
            fed.append(token)
            pieces += output.add(Sampled(token))
    pieces += output.flush()
    assert ("".join(piece.text for piece in pieces), output.stopped) == (text.split(stop)[0], stop in text)
    assert [piece.token for piece in pieces] == fed


def with_decoder(decoder):
    words = ["▁", "▁a", "b", "▁▁", "##c", ".", "n't", "é", "<0x0A>", "<0xC3>", "<0xA9>", "<0xF0>"]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "b"))
    tokenizer.decoder = decoder
    return tokenizer


SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
DECODERS = [decoders.Sequence(SENTENCEPIECE), decoders.Metaspace(), decoders.WordPiece(), None]


@pytest.mark.parametrize("tokenizer", [TOKENIZER, *map(with_decoder, DECODERS)])
def test_looking_text_up_gives_what_decoding_does(tokenizer):
    rng = random.Random(0)
    spelled = [tokenizer.encode(text).ids for text in ("a", " ", "ab", "é", "🌊")]
    units = spelled if tokenizer is TOKENIZER else [[token] for token in range(9)] + [[9, 10]]
    for _ in range(200):
        tokens = [token for unit in rng.choices(units, k=12) for token in unit]
        ours, theirs = TextStream(tokenizer, tokens[:1]), decoders.DecodeStream(tokens[:1], skip_special_tokens=False)
        assert [ours.step(token) for token in tokens[1:]] == [theirs.step(tokenizer, each) or "" for each in tokens[1:]]
