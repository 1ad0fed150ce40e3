import pytest
from pydantic import TypeAdapter

from raysponse.core.errors import ApiError
from raysponse.core.request.attachment import Attachment
from raysponse.core.request.items import Call, Item
from raysponse.core.wire import read
from raysponse.media import decode


def test_a_limit_on_names_spares_what_is_already_stored():
    call = {"type": "function_call", "id": "i" * 600, "call_id": "c" * 20_000, "name": "n" * 600, "arguments": "{}"}
    assert TypeAdapter(Item).validate_python(call).wire() == call
    with pytest.raises(ApiError, match="id: String should have at most 512 characters"):
        read(Call, call)


def test_raw_samples_are_sound():
    format = {"type": "audio/pcm", "sample_rate": 8000}
    part = read(Attachment, {"type": "input_audio", "audio_url": "AEAAQABA", "format": format})
    stored = Attachment.model_validate(part.wire())
    assert decode.audio(stored.data, 8000).tolist() == [0.5] * 3
