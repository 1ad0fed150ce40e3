"""How byte-level tokenizers cut a text before they merge its bytes. A GGUF file holds only llama.cpp's name for it."""

from dataclasses import dataclass, replace

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before has left.
    ignores_merges: bool = False  # A piece that is a token is taken whole.
    adds_bos: bool = False  # These two hold where the file doesn't say.
    is_nfc: bool = False


def _words(number: str, marks: str = "") -> str:
    """GPT-4's pattern. `marks` count as letters."""
    letters = rf"\p{{L}}{marks}"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(number: str, suffix: str = "") -> str:
    """GPT-4o's pattern, in which a capital starts a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT4 = PreTokenizer((_words(_THREE_DIGITS),))
_SINGLE_DIGITS = PreTokenizer((_words(_DIGIT),))
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "dbrx smaug-bpe chatglm-bpe": _GPT4,
    "glm4 glm5": replace(_GPT4, ignores_merges=True),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0 lfm2": replace(_GPT4, ignores_merges=True, adds_bos=True),
    "stablelm2 hunyuan solar-open megrez kormo": _SINGLE_DIGITS,
    "qwen2 deepseek-r1-qwen": replace(_SINGLE_DIGITS, is_nfc=True),
    "qwen35": PreTokenizer((_words(_DIGIT, marks=r"\p{M}"),), is_nfc=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignores_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", _DIGIT)),
}
PRE_TOKENIZERS = {name: value for names, value in _BY_NAMES.items() for name in names.split()}
