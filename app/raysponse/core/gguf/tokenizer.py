"""A GGUF file's vocabulary, as the tokenizer.json and the special tokens of a transformers folder."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from raysponse.core.gguf.metadata import Metadata
from raysponse.core.gguf.pre_tokenizers import PRE_TOKENIZERS

SPACE = "▁"
# For a tokenizer_config.json. Without it, transformers warns that any Mistral's pattern is wrong.
PATTERN_IS_RIGHT = {"fix_mistral_regex": False}
# A file names one end token, and llama.cpp knows a model's others by their spelling.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
)
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")
# These serve infilling, encoders and a way of tidying decoded text, none of which a reply goes through.
_UNUSED_KEYS = (
    *("ggml.fim_", "ggml.prefix_token_id", "ggml.suffix_token_id", "ggml.middle_token_id", "ggml.mask_token_id"),
    *("ggml.cls_token_id", "ggml.seperator_token_id", "ggml.add_sep_token", "ggml.token_type_count"),
    *("ggml.clean_spaces", "ggml.scores", "ggml.pre", "huggingface.json"),
)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    roles: dict[str, int]  # The ids of the bos, eos, unk and pad tokens, where the file has them.
    end_tokens: list[int]


def read_vocabulary(metadata: Metadata, architecture: str) -> Vocabulary:
    """`metadata` is the section `tokenizer.`."""
    kind = metadata.get("ggml.model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise metadata.refusal(f"its tokenizer ({kind}) is unknown")
    tokens, types = _tokens(metadata)
    ids = {text: token for token, text in enumerate(tokens)}
    if len(ids) < len(tokens):
        raise metadata.refusal("two of its tokens have the same text")
    roles = _roles(metadata, len(tokens), _SENTENCEPIECE_IDS if kind == "llama" else {})
    stated_ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    for token in [*stated_ends, *([roles["bos"]] if "bos" in roles else [])]:
        types[token] = TokenType.CONTROL

    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(metadata, ids)
    else:
        unknown = tokens[roles["unk"]] if "unk" in roles else None
        merges = _stated_merges(metadata) if kind == "gemma4" else _merges_by_score(metadata, ids, types)
        tokenizer = _sentencepiece(metadata, ids, merges, unknown, adds_space=kind == "llama")
        adds_bos = True
    _add_tokens(tokenizer, tokens, types, strips_spaces=kind == "llama" and architecture == "phi3")
    adds_bos = metadata.get("ggml.add_bos_token", adds_bos) or kind == "gemma4"  # Early Gemma 4 files say otherwise.
    first = roles.get("bos") if adds_bos else None
    last = roles.get("eos") if metadata.get("ggml.add_eos_token", False) else None
    surround_with(tokenizer, first, last)
    metadata.ignore(*_UNUSED_KEYS)

    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if "<|return|>" in added:
        added.discard("<|end|>")  # In Harmony it ends a message, and the reply goes on.
    ends = {*stated_ends, *(ids[text] for text in END_TOKENS if text in added)}
    # transformers would make a special token of an ordinary one that has a role.
    named = {role: token for role, token in roles.items() if role not in ("eot", "eom")}
    special = {role: token for role, token in named.items() if types[token] != TokenType.NORMAL}
    return Vocabulary(tokenizer, special, sorted(ends))


def byte_level_tokenizer(model: models.BPE, patterns: tuple[str, ...]) -> Tokenizer:
    tokenizer = Tokenizer(model)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def every_merge(tokens: list[str]) -> list[tuple[str, str]]:
    """Each way to make one of these tokens from two others, in the tokens' order."""
    known = set(tokens)
    return [
        (text[:cut], text[cut:])
        for text in tokens
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in known and text[cut:] in known
    ]


def surround_with(tokenizer: Tokenizer, first: int | None, last: int | None) -> None:
    """Sets the tokens that go before and after a text that is encoded with special tokens."""
    ends = {token: tokenizer.id_to_token(token) for token in (first, last) if token is not None}
    pieces = [ends.get(first), "$A", ends.get(last)]  # type: ignore[arg-type]
    if ends:
        special_tokens = [(text, token) for token, text in ends.items()]
        single = [piece for piece in pieces if piece]
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=special_tokens)


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Each token's text and type, without the placeholders that pad the list to the embedding's length."""
    tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(metadata.get("ggml.tokens"))]
    types = list(metadata.get("ggml.token_type", [TokenType.NORMAL] * len(tokens)))
    if len(types) != len(tokens):
        raise metadata.refusal("its lists of tokens and of their types differ in length")
    while types[-1] == TokenType.UNUSED:
        tokens.pop()
        types.pop()
    return tokens, types


def _roles(metadata: Metadata, token_count: int, defaults: dict[str, int]) -> dict[str, int]:
    stated = {role: metadata.get(f"ggml.{key}_token_id", defaults.get(role, -1)) for role, key in _ROLES.items()}
    return {role: token for role, token in stated.items() if 0 <= token < token_count}


def _byte_level(metadata: Metadata, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its kind starts a text with the bos token."""
    name = metadata.get("ggml.pre")
    if name not in PRE_TOKENIZERS:
        raise metadata.refusal(f"its pre-tokenizer ({name}) is unknown")
    pre = PRE_TOKENIZERS[name]
    metadata.expect("ggml.add_space_prefix", False)
    model = _bpe(metadata, ids, _stated_merges(metadata), ignore_merges=pre.ignores_merges)
    tokenizer = byte_level_tokenizer(model, pre.patterns)
    if metadata.get("ggml.normalizer.nfc", pre.is_nfc):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, pre.adds_bos


def _sentencepiece(
    metadata: Metadata, ids: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, adds_space: bool
) -> Tokenizer:
    metadata.expect("ggml.remove_extra_whitespaces", False)
    metadata.expect("ggml.normalizer.nfc", False)
    adds_space = metadata.get("ggml.add_space_prefix", adds_space)
    scheme = metadata.get("ggml.metaspace.prepend_scheme", "always" if adds_space else "never")
    tokenizer = Tokenizer(_bpe(metadata, ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    mark_spaces = normalizers.Replace(" ", SPACE)
    if scheme == "always":  # After each control token too.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), mark_spaces])
    elif scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = mark_spaces
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def _bpe(metadata: Metadata, ids: dict[str, int], merges: list[tuple[str, str]], **options: object) -> models.BPE:
    if not all(left in ids and right in ids and left + right in ids for left, right in merges):
        raise metadata.refusal("its merges use tokens that its vocabulary lacks")
    return models.BPE(ids, merges, **options)


def _stated_merges(metadata: Metadata) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.get("ggml.merges"):
        cut = merge.index(" ", 1)
        merges.append((merge[:cut], merge[cut + 1 :]))
    return merges


def _merges_by_score(metadata: Metadata, ids: dict[str, int], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, which is BPE in that order."""
    metadata.ignore("ggml.merges")
    scores = metadata.get("ggml.scores")
    ordinary = [text for text, token in ids.items() if types[token] == TokenType.NORMAL]
    ordinary.sort(key=lambda text: -scores[ids[text]])
    return every_merge(ordinary)


def _add_tokens(tokenizer: Tokenizer, tokens: list[str], types: list[int], strips_spaces: bool) -> None:
    added = []
    for text, kind in zip(tokens, types, strict=True):
        if kind not in (TokenType.NORMAL, TokenType.BYTE):
            strips = strips_spaces and text not in _PHI3_KEEPS_SPACES
            added.append(AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)
