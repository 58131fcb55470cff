"""OpenAI's and Anthropic's batch APIs, behind one interface.

They are plain HTTP here: the requests are JSON already, and an SDK would parse and rebuild megabytes of it on the
worker's event loop.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

import httpx2
from pydantic_core import from_json

from workers.providers.errors import CallFailedError, from_connection, from_http
from workers.providers.provider import Provider

Json = dict[str, Any]
Lines = Mapping[int, str]  # each request as JSON, by its number

_FILE_SECONDS = 7 * 24 * 3600  # the provider deletes a file after this long, should no worker be left to do it
_PAGE = 100


class Progress(NamedTuple):
    has_ended: bool
    is_cancelling: bool
    done: int | None  # lines
    # What became of the lines that the results leave out. "unknown" ones may have been billed.
    rest: Literal["unrun", "too_many", "refused", "unknown"] = "unknown"
    reason: str = ""  # why the provider refused the whole batch


class Result(NamedTuple):
    custom_id: str
    answer: Json | None = None  # what the call itself would have been answered with
    is_refused: bool = False  # another batch would refuse the request too


class Found(NamedTuple):
    """What became of a `create` that got no answer."""

    id: str | None = None  # of a batch that is proven to be ours
    is_undecided: bool = False  # an open batch may be ours, or another program's


class GoneError(CallFailedError):
    """The provider does not know the object, or hides it from this API key."""


class BatchApi(ABC):
    """The calls about one batch, whose `name` is our own. Each raises CallFailedError if the provider fails.

    `endpoint` is the JSON of the path and the headers that the batch's requests would have been sent with.
    """

    def __init__(self, provider: Provider, http: httpx2.AsyncClient, name: str, endpoint: str) -> None:
        self._provider, self._http, self.name = provider, http, name
        self._path, headers = json.loads(endpoint)
        self._headers = headers | provider.auth_headers

    @abstractmethod
    async def prepare(self, lines: Lines) -> Json:
        """Does what is free and can be repeated, and returns the intent: what `create` and `find` need."""

    @abstractmethod
    async def create(self, lines: Lines, intent: Json) -> str:
        """Returns the provider's id. Neither provider makes this safe to repeat."""

    @abstractmethod
    async def find(self, intent: Json, others: Collection[str]) -> Found:
        """Looks for the batch that an unanswered `create` may have made. `others` are the fleet's other batches."""

    @abstractmethod
    async def progress(self, batch_id: str) -> Progress: ...

    @abstractmethod
    async def cancel(self, batch_id: str) -> None: ...

    @abstractmethod
    def results(self, batch_id: str) -> AsyncIterator[Result]:
        """Yields the results of a batch that has ended, in any order."""

    @abstractmethod
    async def delete(self, batch_id: str | None) -> None:
        """Deletes the requests and the results that the provider keeps."""

    def number_of(self, result: Result) -> int | None:
        """Returns the number of the result's line, or None if it is of another batch."""
        name, _, number = result.custom_id.rpartition("-")
        return int(number) if name == self.name else None

    async def _send(self, method: str, path: str, query: str = "", **content: Any) -> httpx2.Response:
        """Returns the response, whose body has yet to be read."""
        headers = self._headers | ({"content-type": "application/json"} if "content" in content else {})
        request = self._http.build_request(method, self._provider.url(path, query), headers=headers, **content)
        try:
            response = await self._http.send(request, stream=True)
            if response.is_success:
                return response
            await response.aread()
        except httpx2.HTTPError as error:
            sent = not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise CallFailedError(from_connection(str(error) or type(error).__name__, sent=sent)) from None
        failure = from_http(response.status_code, response.headers, response.text)
        raise GoneError(failure) if response.status_code == 404 else CallFailedError(failure)

    async def _call(self, method: str, path: str, query: str = "", **content: Any) -> Json:
        async with aclosing(await self._send(method, path, query, **content)) as response:
            return dict(json.loads(await response.aread()))

    async def _read_lines(self, path: str) -> AsyncIterator[Json]:
        async with aclosing(await self._send("GET", path)) as response:
            rest = b""
            async for chunk in response.aiter_bytes():  # `aiter_lines` would also split at an answer's U+2028
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield _parsed(line)
            if rest.strip():
                yield _parsed(rest)

    async def _list(self, path: str, cursor_name: str, query: str = "") -> AsyncIterator[Json]:
        """Yields the objects of a list, newest first."""
        cursor = ""
        while True:
            page = await self._call("GET", path, f"{query}limit={_PAGE}{cursor}")
            for each in page["data"]:
                yield each
            if not (page.get("has_more") and page["data"]):
                return
            cursor = f"&{cursor_name}={page['data'][-1]['id']}"

    async def _delete(self, path: str) -> None:
        with suppress(GoneError):
            await (await self._send("DELETE", path)).aclose()


def _parsed(line: bytes) -> Json:
    try:
        return dict(from_json(line))
    except ValueError:  # it refuses half of a surrogate pair, which a cut-off answer can end in
        return dict(json.loads(line))


class _OpenAI(BatchApi):
    async def prepare(self, lines: Lines) -> Json:
        head = f'"method":"POST","url":"/v1{self._path}"'
        text = "".join(f'{{"custom_id":"{self.name}-{n}",{head},"body":{body}}}\n' for n, body in lines.items())
        form = {"purpose": "batch"}
        if self._provider.company == "openai":
            form |= {"expires_after[anchor]": "created_at", "expires_after[seconds]": str(_FILE_SECONDS)}
        file = await self._call("POST", "/files", data=form, files={"file": (f"{self.name}.jsonl", text.encode())})
        return {"file": file["id"], "since": file["created_at"]}

    async def create(self, lines: Lines, intent: Json) -> str:
        fields = {"input_file_id": intent["file"], "endpoint": f"/v1{self._path}", "completion_window": "24h"}
        return str((await self._call("POST", "/batches", json=fields | {"metadata": {"name": self.name}}))["id"])

    async def find(self, intent: Json, others: Collection[str]) -> Found:
        async for batch in self._list("/batches", "after"):
            if batch["input_file_id"] == intent["file"]:
                return Found(batch["id"])
            if batch["created_at"] < intent["since"] - 3600:  # the hour allows for the clocks of its servers
                break
        return Found()

    async def progress(self, batch_id: str) -> Progress:
        batch = await self._call("GET", f"/batches/{batch_id}")
        status, counts = batch["status"], batch.get("request_counts") or {}
        done = counts.get("completed", 0) + counts.get("failed", 0)
        found = Progress(status in ("completed", "failed", "expired", "cancelled"), status == "cancelling", done)
        if status != "failed":
            return found if status == "completed" else found._replace(rest="unrun")
        error = ((batch.get("errors") or {}).get("data") or [{}])[0]
        is_full = error.get("code") in ("token_limit_exceeded", "request_limit_exceeded")
        return found._replace(rest="too_many" if is_full else "refused", reason=str(error.get("message")))

    async def cancel(self, batch_id: str) -> None:
        await self._call("POST", f"/batches/{batch_id}/cancel")

    async def results(self, batch_id: str) -> AsyncIterator[Result]:
        for file in await self._files(batch_id, "output_file_id", "error_file_id"):
            async for line in self._read_lines(f"/files/{file}/content"):
                status = (response := line.get("response") or {}).get("status_code", 0)
                if status == 200:
                    yield Result(line["custom_id"], response["body"])
                else:
                    is_refused = bool(status) and from_http(status, {}, response.get("body")).kind == "fatal"
                    yield Result(line["custom_id"], is_refused=is_refused)

    async def delete(self, batch_id: str | None) -> None:
        files = await self._files(batch_id, "output_file_id", "error_file_id") if batch_id else []
        # By name, which also finds an upload whose reply was lost.
        uploads = self._list("/files", "after", "purpose=batch&")
        for file in [*files, *[each["id"] async for each in uploads if each["filename"] == f"{self.name}.jsonl"]]:
            await self._delete(f"/files/{file}")

    async def _files(self, batch_id: str, *fields: str) -> list[str]:
        batch = await self._call("GET", f"/batches/{batch_id}")
        return [batch[field] for field in fields if batch.get(field)]


class _Anthropic(BatchApi):
    """A batch carries no name here. It is recognised by its time and its size, and for certain only by its results."""

    async def prepare(self, lines: Lines) -> Json:
        newest = (await self._call("GET", "/messages/batches", "limit=1"))["data"]
        return {"count": len(lines)} | ({"after": newest[0]["id"], "since": _time(newest[0])} if newest else {})

    async def create(self, lines: Lines, intent: Json) -> str:
        requests = ",".join(f'{{"custom_id":"{self.name}-{n}","params":{body}}}' for n, body in lines.items())
        return str((await self._call("POST", "/messages/batches", content=f'{{"requests":[{requests}]}}'))["id"])

    async def find(self, intent: Json, others: Collection[str]) -> Found:
        is_undecided = False
        async for batch in self._list("/messages/batches", "after_id"):
            if batch["id"] == intent.get("after") or _time(batch) < intent.get("since", 0):
                break
            if batch["id"] in others or sum(batch["request_counts"].values()) != intent["count"]:
                continue
            if batch["processing_status"] != "ended":
                is_undecided = True
            elif await self._is_ours(batch["id"]):
                return Found(batch["id"])
        return Found(is_undecided=is_undecided)

    async def _is_ours(self, batch_id: str) -> bool:
        results: Any = self.results(batch_id)
        with suppress(GoneError):  # its owner has just deleted it
            async with aclosing(results):
                return self.number_of(await anext(results)) is not None
        return False

    async def progress(self, batch_id: str) -> Progress:
        status = (await self._call("GET", f"/messages/batches/{batch_id}"))["processing_status"]
        return Progress(status == "ended", status == "canceling", None)

    async def cancel(self, batch_id: str) -> None:
        await self._call("POST", f"/messages/batches/{batch_id}/cancel")

    async def results(self, batch_id: str) -> AsyncIterator[Result]:
        # Not from `results_url`, which could send the API key to another host than the role's.
        async for line in self._read_lines(f"/messages/batches/{batch_id}/results"):
            result = line["result"]
            is_refused = result["type"] == "errored" and from_http(None, {}, result["error"]).kind == "fatal"
            yield Result(line["custom_id"], result.get("message"), is_refused)

    async def delete(self, batch_id: str | None) -> None:
        if batch_id:
            await self._delete(f"/messages/batches/{batch_id}")


def _time(batch: Json) -> float:
    return datetime.fromisoformat(batch["created_at"]).timestamp()


def batch_api(provider: Provider, http: httpx2.AsyncClient, name: str, endpoint: str) -> BatchApi:
    return (_Anthropic if provider.vendor == "anthropic" else _OpenAI)(provider, http, name, endpoint)
