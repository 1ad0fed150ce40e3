import pytest

from raysponse.core.errors import StartupError
from raysponse.core.gguf.names import choose

SPLIT = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
FILES = ["README.md", "mmproj-F16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q2_K_XL.gguf", *SPLIT]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("bf16", SPLIT),
        ("m.f16.gguf", ["m.f16.gguf"]),
    ],
)
def test_a_quantization_picks_its_files(quant, expected):
    assert choose("a/b", FILES, quant) == expected


@pytest.mark.parametrize(
    ("files", "quant", "problem", "choices"),
    [
        (FILES, "Q2_K", "no Q2_K", "BF16, Q4_K_M, UD-Q2_K_XL, UD-Q4_K_M, f16"),
        (["m-Q8_0.gguf", "m-IQ4_XS.gguf"], None, "no Q4_K_M", "IQ4_XS, Q8_0"),
        (["s-Q8_0.gguf", "t-Q8_0.gguf"], "Q8_0", "more than one Q8_0", "s-Q8_0.gguf, t-Q8_0.gguf"),
    ],
)
def test_a_choice_that_is_not_clear_lists_the_others(files, quant, problem, choices):
    with pytest.raises(StartupError) as refusal:
        choose("a/b", files, quant)
    assert str(refusal.value) == f"a/b has {problem}, so write a/b:QUANT with one of {choices}."
