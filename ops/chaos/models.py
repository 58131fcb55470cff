"""The models of a run: the tests' scripted provider, told how to answer an order and when to misbehave."""

from __future__ import annotations

import json
import random
import secrets
from dataclasses import replace
from typing import Any

from ops.chaos.orders import EDITS, SETTINGS, Order, result_of
from ops.chaos.record import Record, today
from tests.support.provider import Call, Reply, ToolCall
from tests.support.provider_batches import Batch, BatchProvider
from tests.support.quota import Quota
from workers.providers.calls import TRIVIAL_PROMPT

# Model keys by the name that the provider knows.
_KEYS = {key.partition("/")[2]: key for key, model in SETTINGS["models"].items() if "baseUrl" in model}
TROUBLED = ("chat", "messages")  # the models that the faults strike
_QUOTA = 10  # open calls of the model under `auto`, which the fleet is not told

# Each is a list of changes to a reply, of which a call gets one.
TROUBLES: dict[str, list[dict[str, Any]]] = {
    "outage": [{"status": status, "bills_all": False} for status in (503, 529, 500)],
    "429": [{"status": 429, "retry_after": wait, "bills_all": False} for wait in (0.3, 1.5, None)],
    "broken": [
        {"drop": True, "after_chunks": 1, "bills_all": True},
        {"end_early": True, "after_chunks": 2, "bills_all": True},
        {"status": 504, "bills_all": True},
        {"stream_error": "overloaded_error", "after_chunks": 1},
        {"report_usage": False},
    ],
    "brown-out": [{"status": 504, "bills_all": True}, {"drop": True, "after_chunks": 0, "bills_all": True}, {}],
    "silent": [{"hold": True, "after_chunks": 1}, {}, {}],
}
# One follows every third batch. A create that fails and makes no batch is left out: the fleet then waits five minutes.
_BATCH_TROUBLES = [("upload", "lost"), ("create", "lost"), ("poll", 500), ("results", "unsent"), ("delete", 503)]

# The trivial call that tests a model that fails. Some task pays for it, but the provider cannot tell which.
_PROBE: Order = {"name": "probe", "request": None, "tenant": None, "seconds": 0, "padding": 0}


def _order_of(call: Call) -> Order:
    return _PROBE if call.prompt == TRIVIAL_PROMPT else json.JSONDecoder().raw_decode(call.prompt)[0]


class Models(BatchProvider):
    """It writes each call down when that ends, with its bill, and then forgets it."""

    caches = runs_batches = False

    def __init__(self, record: Record, seed: int) -> None:
        self.trouble: dict[str, str] = {}  # by model name, a key of TROUBLES
        self._record = record
        self._random = random.Random(f"models {seed}")
        self._quota = Quota(self._answer, open_calls=_QUOTA)
        self._under_quota = {"accepted": 0, "refused": 0, "peak": 0}
        self._batch_name: str | None = None  # the fleet's name for the batch whose lines are being answered
        super().__init__(lambda call: self._within_quota(call) if call.model == "auto" else self._answer(call))

    def note_quota(self) -> None:
        self._record.add("quota", limit=_QUOTA, **self._under_quota)

    def note_what_is_left(self) -> None:
        self._on_loop(self._note_what_is_left)

    def _note_what_is_left(self) -> None:
        for call in self.in_flight:
            self._note(call, None)
        for why in self.invalid:
            self._record.add("problem", problem=f"the provider refused a request: {why}")
        names = {batch.id: _name_of(batch) for batch in self.batches}
        files = (file["filename"].removesuffix(".jsonl") for file, _ in self.files.values())
        for name in {*files, *(names.keys() & self.kept)}:
            self._record.add("kept", batch=names.get(name, name))

    def _answer(self, call: Call) -> Reply:
        """Answers with nearly as much output as the dispatcher allows for, so that a budget has little slack.

        That is the cap, or on a model that stops on a hang-up the 1,000 tokens that it may write in its first second.
        """
        order, rng = _order_of(call), self._random
        stops = SETTINGS["models"][_KEYS[call.model]].get("stopsOnHangUp", False)
        tokens = 1 if order is _PROBE else rng.randint(750, 1000) * (1 if stops else 2)
        reply = Reply(chunks=3, chunk_delay=order["seconds"] / 3, output_tokens=tokens, bills_all=not stops)
        if tool := _next_tool(call, order):
            reply.tool_calls = [replace(tool, id=f"call_{secrets.token_hex(6)}")]
        reply.text = result_of(secrets.token_hex(8), order["padding"])
        if not call.body.get("stream"):
            reply.delay = order["seconds"]
        trouble = "outage" if self._batch_name and rng.random() < 0.05 else self.trouble.get(call.model)
        is_spared = not trouble or (trouble == "silent" and order is _PROBE)  # the judge could not tell who went stale
        return reply if is_spared else replace(reply, **rng.choice(TROUBLES[str(trouble)]))

    def _within_quota(self, call: Call) -> Reply:
        quota, counts = self._quota, self._under_quota
        reply: Reply = quota(call)
        counts["accepted" if reply.status == 200 else "refused"] += 1
        counts["peak"] = max(counts["peak"], len(quota._open))
        for history in (quota.accepted, quota.refused, quota.counted, quota._worked):
            history.clear()
        return reply

    def _accept(self, batch: Batch) -> Any:
        rng = self._random
        self._loop.call_later(rng.uniform(0, 3), self._run_batch, batch, rng.random() < 0.15)
        if rng.random() < 1 / 3:
            step, fault = rng.choice(_BATCH_TROUBLES)
            self.faults[step].append(fault)
        # The provider's lists take time in proportion to these.
        self.batches = [each for each in self.batches if self._is_in_use(each)]
        self.steps.clear()
        self._work(batch, rng.randrange(len(batch.lines)))  # so that a cancel finds some lines paid for
        return super()._accept(batch)

    def _is_in_use(self, batch: Batch) -> bool:
        files = [batch.fields.get(f"{name}_file_id") for name in ("input", "output", "error")]
        return any(file in self.files for file in files) if batch.fields else not batch.is_deleted

    def _run_batch(self, batch: Batch, expires: bool) -> None:
        if batch.status == "in_progress":
            self._end_batch(batch, "expired" if expires else None)

    def _work(self, batch: Batch, count: int | None = None) -> None:
        self._batch_name = _name_of(batch)
        super()._work(batch, count)
        self._batch_name = None

    def _end(self, call: Call, closed_early: bool = False) -> None:
        if call.ended_at is None:
            self._loop.call_soon(self._note, call, self._batch_name)  # a batch's line is billed just after its end
            self.calls.clear()
            self.counted.clear()
        super()._end(call, closed_early)

    def _note(self, call: Call, batch: str | None) -> None:
        order, reply, key = _order_of(call), call.reply, _KEYS[call.model]
        record = self._record.about(request=order["request"], at=call.arrived_at, batch=batch)
        broken = reply.status != 200 or reply.drop or reply.end_early or reply.stream_error
        record.add(
            "call",
            ended=call.ended_at,
            hung_up=call.closed_early,
            model=key,
            worker=call.api_key,
            name=order["name"],
            execution=reply.text.partition(" ")[0],
            outcome="failed" if broken else "silent" if reply.hold else "cut" if call.cut else "answered",
            is_last=not reply.tool_calls,
        )
        if call.input_tokens:
            price = SETTINGS["models"][key]["price"]
            cost = (call.input_tokens * price["input"] + call.output_tokens * price["output"]) / 10**6
            payer = {"tenant": order["tenant"], "unreported": not reply.report_usage, "model": key}
            record.add("billed", **payer, cost=cost / 2 if batch else cost, day=today(call.arrived_at))
            if order is _PROBE:
                record.add("probe")


def _next_tool(call: Call, order: Order) -> ToolCall | None:
    if "Bash" not in call.tools:
        return next((ToolCall(tool, {"step": call.step}) for tool in order.get("tools", [])[call.step :]), None)
    # A coding agent makes its last edit only once the check has asked for it.
    edits = EDITS if f"the log lacks {EDITS[-1]}" in call.transcript else EDITS[:-1]
    return next(
        (ToolCall("Bash", {"command": f"echo {edit} >> log"}) for edit in edits[len(call.tool_results) :]), None
    )


def _name_of(batch: Batch) -> str:
    return str(next(iter(batch.lines))).rpartition("-")[0]
