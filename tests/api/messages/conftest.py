import anthropic
import pytest


@pytest.fixture
def claude(api):
    with anthropic.Anthropic(
        base_url=str(api.http.base_url).removesuffix("v1/"), api_key="unused", max_retries=0
    ) as client:
        yield client
