"""The time to the first token of a first and a second question about an image, against a running server.

python benchmarks/vision.py http://localhost:8000 HuggingFaceTB/SmolVLM-256M-Instruct
"""

import argparse
import asyncio
import base64
import io
import os

from client import Client, Json, session
from PIL import Image

QUESTIONS = "What colours are in this image?", "Is there any text in it?"


def fresh_image() -> str:
    """A data URL that is never the same, so that no earlier run has cached it."""
    file = io.BytesIO()
    Image.frombytes("RGB", (4, 3), os.urandom(36)).resize((640, 480)).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def asking(image: str, question: str) -> Json:
    parts = [{"type": "input_image", "image_url": image}, {"type": "input_text", "text": question}]
    return {"role": "user", "content": parts}


async def measure(url: str, model: str, images: int) -> None:
    async with session() as http:
        client = Client(http, url, model)
        for _ in range(images):
            image = fresh_image()
            first, second = [await client.ask([asking(image, one)], 4, temperature=0) for one in QUESTIONS]
            cached = second.usage["input_tokens_details"]["cached_tokens"]
            total = second.usage["input_tokens"]
            print(
                f"first {first.first_text_s:.2f} s, second {second.first_text_s:.2f} s: "
                f"{second.first_text_s / first.first_text_s:.1%} of the time, with {cached} of {total} tokens cached",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--images", type=int, default=3)
    asyncio.run(measure(**vars(parser.parse_args())))
