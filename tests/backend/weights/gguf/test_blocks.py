import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from raysponse.backend.weights.gguf.blocks import can_unpack, unpack
from raysponse.backend.weights.gguf.pieces import Piece, joined, with_inputs_reordered
from raysponse.backend.weights.matrix import Quantized, StoredMatrix, as_floats
from raysponse.core.gguf.header import GgufTensor

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PACKED_BITS = {"Q8_0": 8, "Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "MXFP4": 4, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6}
CONVERTED = [each.name for each in Type if each.name not in PACKED_BITS and GGML_QUANT_SIZES[each][0] > 1]
ROWS = 3
INPUTS = 512


def random_rows(stored):
    """Random bytes and their values. Blocks whose scales happen to be huge, tiny or NaN are passed over."""
    block_weights, block_bytes = GGML_QUANT_SIZES[stored]
    count = ROWS * INPUTS // block_weights
    blocks = np.random.default_rng(0).integers(0, 256, (40 * count, block_bytes), np.uint8)
    peaks = np.abs(quants.dequantize(blocks, stored)).max(axis=1)
    data = blocks[(peaks > 1e-2) & (peaks < 1e4)][:count].reshape(ROWS, -1)
    return data, torch.from_numpy(quants.dequantize(data, stored))


@pytest.mark.parametrize("name", [*PACKED_BITS, "F16", "BF16", "F32"])
def test_a_type_that_is_kept_has_exactly_the_gguf_package_s_values(name):
    data, expected = random_rows(Type[name])
    rows = unpack(data, Type[name])
    assert getattr(rows, "bits", None) == PACKED_BITS.get(name)
    assert torch.equal(as_floats(rows), expected.float())


@pytest.mark.parametrize("name", [name for name in CONVERTED if can_unpack(Type[name])])
def test_any_other_type_is_within_a_step_of_eight_bits(name):
    data, expected = random_rows(Type[name])
    errors = (as_floats(unpack(data, Type[name])) - expected).view(-1, 32).abs()
    assert (errors.amax(1) <= expected.view(-1, 32).abs().amax(1) / 127).all()


@pytest.mark.parametrize(("name", "head_size"), [("Q4_K", 128), ("Q6_K", 32), ("Q5_1", 64), ("Q8_0", 16), ("F16", 64)])
def test_reordered_inputs_keep_their_values_and_stay_packed_where_heads_are_whole_blocks(name, head_size):
    data, values = random_rows(Type[name])
    heads = np.random.default_rng(0).permutation(INPUTS // head_size)
    matrix = StoredMatrix(ROWS, INPUTS, lambda start, end: unpack(data[start:end], Type[name]))
    rows = with_inputs_reordered(matrix, heads).read(0, ROWS)
    assert torch.equal(as_floats(rows), values.float().view(ROWS, -1, head_size)[:, heads].flatten(1))
    assert isinstance(rows, Quantized) == (name not in ("Q8_0", "F16"))


@pytest.mark.parametrize(("names", "bits"), [(("Q4_K", "Q4_K"), 4), (("Q4_K", "Q6_K"), 8), (("Q4_0", "F16"), None)])
def test_joined_tensors_are_read_in_one_format(tmp_path, names, bits):
    pieces = []
    values = []
    for name in names:
        data, own_values = random_rows(Type[name])
        data.tofile(tmp_path / name)
        pieces.append(Piece(GgufTensor(name, tmp_path / name, Type[name], (ROWS, INPUTS), 0), INPUTS, range(ROWS)))
        values.append(own_values.float())
    reads = [joined(pieces).read(start, start + 2) for start in (0, 2, 4)]
    assert [getattr(rows, "bits", None) for rows in reads] == [bits] * 3
    expected = torch.cat(values)
    tolerance = float(expected.abs().max()) / 127 if bits == 8 else 0
    torch.testing.assert_close(torch.cat([as_floats(rows) for rows in reads]), expected, atol=tolerance, rtol=0)
