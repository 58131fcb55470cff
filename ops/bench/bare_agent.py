"""Makes the agents' calls with pydantic-ai alone, and writes the CPU seconds that they took to the file `cpu`."""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

import uvloop
from pydantic_ai import Agent
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def main(way: str, url: str, calls: str, system: str, answer: str) -> None:
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, instructions=system)

    async def with_agent(prompt: str) -> str | None:
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    async def direct(prompt: str) -> str | None:
        async with model_request_stream(model, [ModelRequest.user_text_prompt(prompt, instructions=system)]) as stream:
            async for _ in stream:
                pass
        return stream.get().text

    call = with_agent if way == "agent" else direct
    await call("0")  # loads what is lazy
    before = time.process_time()
    if set(await asyncio.gather(*(call(str(number)) for number in range(int(calls))))) != {answer}:
        sys.exit("an answer is not whole")
    Path("cpu").write_text(str(time.process_time() - before))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
