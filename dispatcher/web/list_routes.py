"""The routes that take a filter: lists, counts, and retrying or cancelling all that it names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import ConfigDict, Field

from dispatcher.types import FailureCause, RequestPage, Task, TaskCounts, TaskFilter
from dispatcher.web.bodies import Body, with_options
from dispatcher.web.site import Here, Id

_REASONS_GIVEN = 10

router = APIRouter(prefix="/api", tags=["lists"])


@with_options(TaskFilter)
class _Filter(Body):
    model_config = ConfigDict(strict=False)  # a query is all text

    child_of: str | None = None
    """The children of a task."""

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class _PageOfTasks(_Filter):
    limit: int = Field(default=100, ge=1, le=1000)
    before: int | None = None
    """The `sequence` of the last task of the previous page."""


class Selection(_Filter, extra="forbid"):
    as_of: int | None = None
    """From GET /api/counts. Tasks that were submitted or ended later are left alone."""


@dataclass
class Retried:
    """`reasons` has the messages of the first few refusals."""

    retried: int
    refused: int
    reasons: list[str]


@dataclass
class Cancelled:
    cancelled: int


@router.get("/tasks")
async def list_tasks(site: Here, page: Annotated[_PageOfTasks, Query()]) -> list[Task]:
    """The newest tasks that match every filter."""
    return await site.client.tasks(**page.given())


@router.get("/counts")
async def count_tasks(site: Here, filters: Annotated[_Filter, Query()]) -> TaskCounts:
    """Exactly how many stored tasks match every filter."""
    return await site.client.count(**filters.given())


@router.get("/failures")
async def list_failures(site: Here, filters: Annotated[_Filter, Query()]) -> list[FailureCause]:
    """The failed tasks that have not been retried, by cause."""
    return await site.client.failures(**filters.given())


@router.get("/requests")
async def list_requests(site: Here, live: bool = False, offset: int = 0, limit: int = 100) -> RequestPage:
    """Up to 100 requests, the most recently active first. With `live`, those that have a live task, by name."""
    return await site.client.requests(live=live, offset=offset, limit=limit)


@router.post("/bulk/retry", openapi_extra=Selection.described())
async def retry_all(site: Here, request: Request) -> Retried:
    """Retries every failed task that matches."""
    report = await site.client.retry_all(**(await Selection.read(request)).given())
    reasons = [error.message for error in report.refused.values()]
    return Retried(len(report.retried), len(reasons), reasons[:_REASONS_GIVEN])


@router.post("/bulk/cancel", openapi_extra=Selection.described())
async def cancel_all(site: Here, request: Request) -> Cancelled:
    """Cancels every live task that matches. `{"state": "live"}` names them all."""
    return Cancelled(await site.client.cancel_all(**(await Selection.read(request)).given()))


@router.delete("/requests/{id}")
async def cancel_request(site: Here, parent: Id) -> Cancelled:
    """Cancels every live task of the request."""
    return Cancelled(await site.client.cancel_request(parent))
