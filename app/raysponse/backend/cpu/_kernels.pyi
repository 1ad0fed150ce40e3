from array import array

class _Model: ...

def instruction_sets() -> list[tuple[str, int, int, bool]]:
    """Those that this processor runs, best first, with the fields of `InstructionSet`."""

def create(instruction_set: str, sizes: int, threads: int, /) -> _Model:
    """`sizes` is the address of a `Sizes`."""

def cache_addresses(model: _Model, /) -> tuple[int, int]:
    """Of its blocks, and of its recurrent states."""

def run(
    model: _Model,
    program: int,
    spans: array[int],
    tokens: array[int],
    blocks: array[int],
    logits: int,
    embeddings: int = 0,
    embedding_count: int = 0,
    /,
) -> None:
    """Runs the `Program` at an address, whose memory the caller keeps alive.

    `spans` holds the start, end, number of outputs and state of each; `tokens` and `blocks` hold theirs end to end.
    """

def draw(logits: int, count: int, top_k: int, top_p: float, min_p: float, temperature: float, key: int, /) -> int:
    """A token from the float32 logits at an address."""

def pack(
    format: int, weights: int, outputs: int, inputs: int, side: int, planes: int, scales: int = 0, fine: int = 0, /
) -> None:
    """Packs some panels as BFLOAT16, INT16 or CODES4. native/packing.h describes what is at the addresses."""
