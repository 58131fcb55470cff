"""An agent's streams read the same over aiohttp as the SDK would read them, however the bytes are split."""

import asyncio
import json
import random
import ssl
import subprocess
from contextlib import aclosing, asynccontextmanager
from itertools import pairwise

import pytest
from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import CompletedStreamedResponse

from dispatcher.config import ModelConfig
from tests.support.provider import Reply
from workers.providers.errors import from_sdk
from workers.runners.agent import models
from workers.runners.agent.streaming import is_unwatched

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
USAGE = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 14}


def chunk(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, **fields}


def some_stream(pick, only_text=False):
    call = {"index": 0, "id": "t", "type": "function", "function": {"name": "Read", "arguments": "{}"}}
    texts = [chunk({"content": text}) for text in ("a", "é\u2028", "\n", "", None, "<think>", "</think>")]
    others = [chunk({"reasoning_content": "hm"}), chunk({"tool_calls": [call]}), chunk(usage=USAGE)]
    usual = texts[:5] * 6 + [texts[5], chunk({"content": "<\u200d|im_end|>"})] if only_text else texts * 3 + others
    chunks = [chunk({"role": "assistant"}), *pick.choices(usual, k=8)]
    chunks += [chunk({"content": pick.choice(["z", None])}, pick.choice(["stop", "stop", "length"]))]
    chunks += [chunk(usage=USAGE | {"completion_tokens": 12}, service_tier="flex")] * pick.choice([0, 1, 1])
    end = pick.choice(["\n", "\r\n"])
    events = [f"data: {json.dumps(each, ensure_ascii=False)}" for each in chunks] + ["data: [DONE]"]
    events.insert(pick.randrange(len(events)), ": a comment")
    return "".join(event + end * 2 for event in events).encode()


@asynccontextmanager
async def serving(pieces, tls=None):
    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
        for piece in (HEAD, *pieces):
            writer.write(piece)
            await asyncio.sleep(0.001)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server:
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


@asynccontextmanager
async def model_at(url):
    known = models.Models({"local/m": ModelConfig.model_validate({"baseUrl": url})})
    try:
        yield known.get("local/m")
    finally:
        await known.aclose()


async def read(model):
    async with model_request_stream(model.sdk_model, [ModelRequest.user_text_prompt("hi")]) as stream:
        async for _ in stream:
            pass
    response = stream.get()
    about = response.finish_reason, response.state, response.model_name, response.provider_response_id
    seen = response.parts, response.usage, about, response.provider_details.get("service_tier")
    return seen, isinstance(stream, CompletedStreamedResponse)


@pytest.mark.parametrize("unwatched", [False, True])
async def test_any_stream_gives_what_the_sdk_gives(monkeypatch, unwatched):
    pieces, pick, shortcuts = [], random.Random(1), 0
    is_unwatched.set(unwatched)
    async with serving(pieces) as url, model_at(url) as ours:
        monkeypatch.setattr(models, "Streaming", lambda *_: None)
        async with model_at(url) as plain:
            for _ in range(60):
                whole = some_stream(pick, only_text=unwatched and pick.random() < 0.7)
                cuts = [0, *sorted(pick.sample(range(len(whole)), pick.choice([0, 0, 2, 12]))), len(whole)]
                pieces[:] = [whole[start:end] for start, end in pairwise(cuts)]
                seen, took_shortcut = await read(ours)
                assert seen == (await read(plain))[0], whole
                shortcuts += took_shortcut
    assert bool(shortcuts) == unwatched


async def test_a_step_shows_its_text_while_its_model_pauses_and_answers_a_message(fleet, provider, serve, key):
    provider.script = lambda call: Reply("one two", chunks=2, after_chunks=1, hold=True) if not call.number else "three"
    await serve(key)
    batch = await fleet.client.start_batch(["x"], [{"name": "a", "subagent": "agent"}], parent="req")
    await provider.arrived(1)
    [step] = await fleet.client.tasks(child_of=batch.id)
    async with aclosing(fleet.client.stream(step.id)) as events:
        assert await anext(event.text async for event in events if event.text) == "one"
    await fleet.client.send(step.id, "Go on.")
    provider.release()
    await fleet.client.wait(batch.id)
    assert (await fleet.client.batch(batch.id)).results == ["three"]


async def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    options = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    async with serving([f"data: {json.dumps(chunk({'content': 'ok'}, 'stop'))}\n\n".encode()], tls) as url:
        async with model_at(url) as model:
            with pytest.raises(ModelAPIError) as refused:
                await read(model)
        assert not from_sdk(refused.value).reached_model
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        async with model_at(url) as model:
            assert (await read(model))[0][0][0].content == "ok"
