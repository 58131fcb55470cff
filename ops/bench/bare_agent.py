"""Makes the agents' calls with pydantic-ai alone, and writes the CPU seconds that they took to the file `cpu`.

It uses the library's lowest level, which costs much less than its Agent.
"""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

import uvloop
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def main(url: str, calls: str, system: str, answer: str) -> None:
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))

    async def call(prompt: str) -> str | None:
        async with model_request_stream(model, [ModelRequest.user_text_prompt(prompt, instructions=system)]) as stream:
            async for _ in stream:
                pass
        return stream.get().text

    await call("0")  # loads what is lazy
    before = time.process_time()
    if set(await asyncio.gather(*(call(str(number)) for number in range(int(calls))))) != {answer}:
        sys.exit("an answer is not whole")
    Path("cpu").write_text(str(time.process_time() - before))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
