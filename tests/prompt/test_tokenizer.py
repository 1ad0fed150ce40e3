import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from raysponse.prompt.tokenizer import SegmentEncoder
from support.checkpoints import byte_tokenizer

CONTROLS = [
    AddedToken("<s>", special=True),
    AddedToken("<l>", special=True, lstrip=True),
    AddedToken("<r>", special=True, rstrip=True),
    AddedToken("<e>", special=True),
    AddedToken("a<e>", special=True),
]


def marking_the_start():
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate("▁a<>slre")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    return tokenizer


@pytest.mark.parametrize("make", [byte_tokenizer, marking_the_start])
def test_segments_give_the_tokens_of_the_whole_text(make):
    tokenizer = make()
    tokenizer.add_tokens(CONTROLS)
    encoder = SegmentEncoder(tokenizer, CONTROLS)

    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(st.lists(st.sampled_from(["a", " ", "<", *(token.content for token in CONTROLS)])).map("".join))
    def check(text):
        assert encoder.encode(text) == tokenizer.encode(text).ids

    check()


def test_only_the_new_turn_is_tokenized():
    asked = []

    class Watched:
        tokenizer = byte_tokenizer(special=["<s>"])
        get_added_tokens_decoder = tokenizer.get_added_tokens_decoder

        def encode_batch_fast(self, texts, **options):
            asked.append(texts)
            return self.tokenizer.encode_batch_fast(texts, **options)

    encoder = SegmentEncoder(Watched(), CONTROLS[:1])
    encoder.encode("<s>one<s>two")
    encoder.encode("<s>one<s>two<s>three")
    assert asked[1] == ["<s>three"]
