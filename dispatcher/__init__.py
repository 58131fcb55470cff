"""Run LLM sub-agent tasks on many workers, under limits and budgets that hold for the whole fleet."""

from dispatcher.client import Dispatcher
from dispatcher.client.blocking import SyncDispatcher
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
from dispatcher.notices import Notice
from dispatcher.types import Page, Task

__all__ = [
    "BudgetExceededError",
    "ClaimLostError",
    "ConfigError",
    "ConflictError",
    "DispatchError",
    "Dispatcher",
    "InvalidInputError",
    "LimitError",
    "NotFoundError",
    "Notice",
    "Page",
    "QueueFullError",
    "StillRunningError",
    "StoreFullError",
    "SyncDispatcher",
    "Task",
    "TaskFailedError",
    "UnavailableError",
    "WaiterTimeoutError",
]
