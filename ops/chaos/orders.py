"""An order is the prompt of a task, as JSON: what the task is to do, and the limits that it counts against.

name, request, tenant   who it is. The provider bills a call to these
seconds                 how long it works, or how long each answer of the model takes
limits                  the names of those limits; {parent} stands for its parent's id
key, on_conflict        those options of the task
failures                its first so many attempts raise an exception
sleep                   how long a handler sleeps between its steps or calls
secret                  a text that must be gone once its request has been erased
padding                 words in its result
children                [subagent, order] of each, for a tree
tools                   what the model asks an agent to call, one a step
"""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import yaml

ROLE = Path(__file__).with_name("role.yaml")
SETTINGS = yaml.safe_load(ROLE.read_text())
SUBAGENTS = {each["name"]: each for each in SETTINGS["subagents"]}
CALLERS = ("agent", "program", "asker", "coder")  # their result is an answer of the provider
MAPPERS = ("labeller", "sorter")  # their calls go into OpenAI's and Anthropic's batches
_BILLED = (*CALLERS, *MAPPERS, "replayed")
EDITS = ("one", "two", "fixed")  # the lines that a coding agent adds to its log, one a step
RIVALS = {"heavy": 3, "light": 0.5}  # by their weights, the tenants that always have waiters on one model
SECRET = "only-in-erased-requests"
STALE_MS = 10_000  # the callers' time-out, which alone ends a silent stream

# A thread cannot be stopped, so it has to be over within the tenth of the lease that a worker has to stop its tasks.
_LONGEST_SECONDS = {"quick": 0, "work": 0.3, "paid": 0.5, "slow": 0.8, "agent": 0.3, "program": 0.3, "rival": 2}
_LONGEST_SECONDS |= {"asker": 1}
_CHILDREN = {
    "work": 10,
    "quick": 6,
    "thread": 4,
    "flaky": 1,
    "paid": 1,
    "agent": 0.3,
    "ask": 0.2,
    "durable": 0.5,
    "tree": 4,
}
_DEPTH = 3
_KEYS = 4  # of a tenant

Order = dict[str, Any]


class Orders:
    """Makes those of one request."""

    def __init__(self, rng: random.Random, request: str, tenant: str | None) -> None:
        self._random = rng
        self._request = request
        self._tenant = tenant

    def make(self, subagent: str, name: str, *, sync: bool = False, may_have_key: bool = True, depth: int = 1) -> Order:
        rng, model = self._random, SUBAGENTS[subagent]["model"]
        seconds = round(rng.uniform(0, _LONGEST_SECONDS.get(subagent, 0.1)), 3)
        order: Order = {"name": name, "request": self._request, "tenant": self._tenant, "seconds": seconds}
        order["limits"] = [f"slots {model}", *([f"tenant {self._tenant} {model}"] if self._tenant else [])]
        if not sync:
            order["limits"] += [f"background {model}", f"parent {model} {{parent}}"]
        if subagent in _BILLED:
            order["padding"] = 12
        elif rng.random() < 0.005:
            order["padding"] = rng.choice([3000, 40_000])  # an upload in one call, or in two
        if subagent not in _BILLED and (subagent == "flaky" or rng.random() < 0.03):
            order["failures"] = rng.choice([1, 2, 99])
        if subagent in ("durable", "replayed"):
            order["sleep"] = round(rng.uniform(0, 2), 3)
        if subagent == "agent":
            order["tools"] = rng.choices(["look_up", "refund"], k=rng.randint(0, 2))
        if may_have_key and subagent not in ("slow", "crash", "rival") and rng.random() < 0.1:
            # Only the top of a tree has a key of the one kind, and only a leaf of the other, so no wait is a circle.
            kind = "leaf" if subagent != "tree" else "top" if depth == 1 else name
            self.set_key(order, f"{kind}-{rng.randrange(_KEYS)}")
        if subagent == "tree":
            weights = _CHILDREN | ({"tree": 0} if depth + 1 == _DEPTH else {})
            order["children"] = [
                (kind, self.make(kind, f"{name}.{place}", depth=depth + 1))
                for place, kind in enumerate(rng.choices([*weights], [*weights.values()], k=4))
            ]
        return order

    def set_key(self, order: Order, key: str) -> None:
        order["key"] = key
        order["limits"].append(f"key {self._tenant}:{key}")


def options_of(subagent: str, order: Order) -> dict[str, Any]:
    options = {name: order[name] for name in ("key", "on_conflict") if name in order}
    return options | ({"timeout_ms": STALE_MS} if subagent in _BILLED else {})


def with_secret(order: Order) -> Order:
    children = [(subagent, with_secret(child)) for subagent, child in order.get("children", ())]
    return {"secret": SECRET, **order, "children": children}  # first, since lists show only the start of a prompt


def result_of(execution: str, padding: int) -> str:
    """No two stretches of it are alike, so a chunk that is lost, repeated or another execution's shows."""
    return " ".join([execution, *(f"{execution[:4]}é{number}" for number in range(padding))])
