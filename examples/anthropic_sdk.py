"""Anthropic's SDK: a tool loop, a stream, and structured output."""

import json
import os

from anthropic import Anthropic, beta_tool
from pydantic import BaseModel

URL = os.environ.get("RAYSPONSE_BASE_URL", "http://127.0.0.1:8000/v1")
MODEL = os.environ.get("RAYSPONSE_MODEL", "HuggingFaceTB/SmolLM3-3B")

client = Anthropic(base_url=URL.removesuffix("/v1"), api_key=os.environ.get("RAYSPONSE_KEY", "unused"))
settings = {"model": MODEL, "max_tokens": 300, "extra_body": {"temperature": 0}}


@beta_tool
def high_tide(port: str) -> str:
    """Get the time of high tide in a port."""
    print("tool:", port)
    return f"High tide in {port} is at 14:05."


class City(BaseModel):
    name: str
    country: str


def ask(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


runner = client.beta.messages.tool_runner(messages=ask("When is high tide in Brest?"), tools=[high_tide], **settings)
print("answer:", runner.until_done().content[0].text)

with client.messages.stream(messages=ask("Why are there tides? Answer in one sentence."), **settings) as stream:
    for text in stream.text_stream:
        print("delta:", json.dumps(text), flush=True)

message = client.messages.parse(messages=ask("Give Paris and its country as JSON."), output_format=City, **settings)
print("object:", message.parsed_output.model_dump_json())
