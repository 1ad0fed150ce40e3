"""LiteLLM's proxy in front of a real model."""

import os
import subprocess
from pathlib import Path

import anthropic
import httpx
import openai
import pytest

from support.cluster import free_port
from support.scripted import wait_until

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
KEY = "sk-a-key-for-the-gateway-in-tests"


def answers(url):
    try:
        return httpx.get(f"{url}/health/liveliness").is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def gateway(small):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    variables = {
        "RAYSPONSE_BASE_URL": f"{small.url}/v1",
        "RAYSPONSE_KEY": "unused",
        "LITELLM_MASTER_KEY": KEY,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # Else it downloads this and the next.
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    options = ["--config", ROOT / "examples/litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([ROOT / ".venv-clients/bin/litellm", *options], env=os.environ | variables) as process:
        try:
            wait_until(lambda: answers(url) or process.poll() is not None, timeout_s=300, pause_s=0.5)
            yield url
        finally:
            process.terminate()


@pytest.fixture
def sdk(gateway):
    return openai.OpenAI(base_url=f"{gateway}/v1", api_key=KEY, max_retries=0)


def test_chat_completions_stream_through_it(sdk, small):
    chunks = sdk.chat.completions.create(model=small.model, messages=QUESTION, stream=True)
    assert "Paris" in "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_response_is_continued_through_it(sdk, small):
    first = sdk.responses.create(model=small.model, input=QUESTION)
    second = sdk.responses.create(model=small.model, input="And of Italy?", previous_response_id=first.id)
    assert "Paris" in first.output_text and "Rome" in second.output_text


def test_its_own_translation_of_messages_is_understood(gateway, small):
    client = anthropic.Anthropic(base_url=gateway, api_key=KEY, max_retries=0)
    assert "Paris" in client.messages.create(model=small.model, messages=QUESTION, max_tokens=60).content[0].text


def test_it_recognizes_an_overflow(sdk, small):
    with pytest.raises(openai.BadRequestError, match="ContextWindowExceededError"):
        sdk.chat.completions.create(model=small.model, messages=[{"role": "user", "content": "tide " * 40_000}])
