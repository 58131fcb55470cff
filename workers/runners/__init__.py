"""The ways to run a task: agent, handler, command, program and batch. Each is a module with a class `Runner`."""

from __future__ import annotations

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from dispatcher.errors import ConfigError
from workers.attempt.attempt import Attempt
from workers.attempt.host import Host

if TYPE_CHECKING:
    from workers.runners.agent import Runner as AgentRunner
    from workers.runners.program import Runner as ProgramRunner


class Runner(Protocol):
    def __init__(self, host: Host) -> None:
        """Prepares the runner, once in each worker. Raises ConfigError if the worker should not start."""

    async def run(self, attempt: Attempt) -> str:
        """Returns the whole output. It is cancelled when the task is stopped."""


class Runners:
    """Loads each runner when it is first needed: the agent's libraries take seconds, and many roles have no agent."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._loaded: dict[str, Runner] = {}
        self._loading = asyncio.Lock()

    async def get(self, kind: str) -> Runner:
        if kind not in self._loaded:
            async with self._loading:
                if kind not in self._loaded:
                    module = await asyncio.to_thread(import_module, f"{__name__}.{kind}")
                    self._loaded[kind] = module.Runner(self._host)
        return self._loaded[kind]

    async def model_problem(self, kind: str, key: str) -> str | None:
        """Returns why this worker's agents or programs cannot call the model, such as a missing API key, or None."""
        try:
            if kind == "program":
                await cast("ProgramRunner", await self.get(kind)).check_model(key)
            elif kind == "agent" and key:
                await cast("AgentRunner", await self.get(kind)).models.load(key)
        except ConfigError as error:
            return str(error)
        return None

    def refused_efforts(self) -> dict[str, list[str]]:
        """Returns the efforts that the planner cannot have, for each model in use that refuses any."""
        agent = cast("AgentRunner | None", self._loaded.get("agent"))
        return agent.models.refused_efforts(self._host.role.planner) if agent else {}

    async def close(self) -> None:
        if agent := self._loaded.get("agent"):
            await cast("AgentRunner", agent).close()
