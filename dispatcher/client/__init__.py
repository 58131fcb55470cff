"""The asyncio client. `Dispatcher` inherits its verbs from one class for each topic.

To add a verb, write a method in its topic's class that calls its Redis function, and add it to `SyncDispatcher`.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from dispatcher.client.batches import BatchVerbs
from dispatcher.client.fleet import FleetVerbs
from dispatcher.client.lists import ListVerbs
from dispatcher.client.submitting import SubmitVerbs
from dispatcher.client.tasks import TaskVerbs
from dispatcher.client.teams import TeamVerbs
from dispatcher.names import DEFAULT_NAMESPACE


class Dispatcher(SubmitVerbs, BatchVerbs, ListVerbs, FleetVerbs, TaskVerbs, TeamVerbs):
    """A producer's handle on one namespace. It uses two connections, however many tasks it submits or awaits.

    Once it has reached Redis, a call rides out an outage of up to `patience` seconds (None: any), and then raises
    UnavailableError.
    """

    @classmethod
    @asynccontextmanager
    async def local(
        cls, role: str | os.PathLike[str] = "role.yaml", *, namespace: str = DEFAULT_NAMESPACE, **options: Any
    ) -> AsyncIterator[Self]:
        """Starts a Redis server and workers, and yields a client of them. Options: `model`, `workspace`, `workers`."""
        from dispatcher.local.stack import local_stack  # not at the top: most programs never start a stack

        async with local_stack(role, namespace=namespace, **options) as url, cls(url, namespace) as client:
            if workspace := options.get("workspace"):
                options["workspace"] = os.path.abspath(workspace)
            again = partial(cls.local, Path(role).absolute(), namespace=namespace, **options)
            client._start_map_stack = lambda data, needs: again(data=data, needs=needs)
            yield client
