"""Run LLM sub-agent tasks on many workers, under limits and budgets that hold for the whole fleet."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dispatcher.app import App
    from dispatcher.batches.batch import Batch
    from dispatcher.batches.job import MapReport
    from dispatcher.batches.stages import Item
    from dispatcher.client import Dispatcher
    from dispatcher.client.blocking import SyncDispatcher
    from dispatcher.client.teams import Team
    from dispatcher.context import Context, SyncContext, step
    from dispatcher.errors import (
        BudgetExceededError,
        ClaimLostError,
        ConfigError,
        ConflictError,
        DispatchError,
        InvalidInputError,
        LimitError,
        NotFoundError,
        QueueFullError,
        StillRunningError,
        StoreFullError,
        TaskFailedError,
        UnavailableError,
        WaiterTimeoutError,
    )
    from dispatcher.metered import metered_http_client, metered_sync_http_client
    from dispatcher.results.notices import Notice
    from dispatcher.results.transcript import StreamEvent, TranscriptEntry
    from dispatcher.types import Approval, Page, Task

__all__ = [
    "App",
    "Approval",
    "Batch",
    "BudgetExceededError",
    "ClaimLostError",
    "ConfigError",
    "ConflictError",
    "Context",
    "DispatchError",
    "Dispatcher",
    "InvalidInputError",
    "Item",
    "LimitError",
    "MapReport",
    "NotFoundError",
    "Notice",
    "Page",
    "QueueFullError",
    "StillRunningError",
    "StoreFullError",
    "StreamEvent",
    "SyncContext",
    "SyncDispatcher",
    "Task",
    "TaskFailedError",
    "Team",
    "TranscriptEntry",
    "UnavailableError",
    "WaiterTimeoutError",
    "metered_http_client",
    "metered_sync_http_client",
    "step",
]

# Each public name is imported when it is first used, so a program loads only what it needs. Those that are not listed
# here are in `errors`.
_MODULES = {
    "app": ["App"],
    "batches.batch": ["Batch"],
    "batches.job": ["MapReport"],
    "batches.stages": ["Item"],
    "client": ["Dispatcher"],
    "client.blocking": ["SyncDispatcher"],
    "client.teams": ["Team"],
    "context": ["Context", "SyncContext", "step"],
    "metered": ["metered_http_client", "metered_sync_http_client"],
    "results.notices": ["Notice"],
    "results.transcript": ["StreamEvent", "TranscriptEntry"],
    "types": ["Approval", "Page", "Task"],
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = next((module for module, names in _MODULES.items() if name in names), "errors")
        globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
