from hypothesis import given, settings
from hypothesis import strategies as st

from raysponse.engine.detokenizer import Detokenizer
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
