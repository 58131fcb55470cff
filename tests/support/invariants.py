"""What must be true of a namespace between any two calls, worked out from its raw keys.

It takes several commands, so nothing may be changing the namespace meanwhile.
"""

import json
import re
from collections import Counter, defaultdict

from dispatcher.store import library
from dispatcher.store.workers import read_spec

AMOUNTS = ("input_tokens", "output_tokens", "cost")
# What a namespace keeps for as long as it exists, or for a few minutes by itself.
LASTING = {
    "config",
    "sequence",
    "events",
    "metrics",
    "models",
    "pulse",
    "auto",
    "pool",
    "provider",
    "sent",
    "tenant",
    "minute",
    "minute-calls",
}
OF_WORKERS = {"workers", "worker"}
_DECLARATION = re.search(r"declare_record\('task', \{(.*?)\n\}", library.source(), re.DOTALL)[1]
TASK_FIELDS = {name: int if form == "number" else str for name, form in re.findall(r"(\w+) = '(\w+)',", _DECLARATION)}


def snapshot(redis, namespace):
    """kind -> id -> value. A sorted set is a dict in order."""
    keys = redis.keys(f"{namespace}:*")
    with redis.pipeline(transaction=False) as pipe:
        for key in keys:
            pipe.type(key)
        types = pipe.execute()
        for key, kind in zip(keys, types, strict=True):
            read = {"hash": pipe.hgetall, "set": pipe.smembers}.get(kind, pipe.exists)
            read = pipe.get if key.startswith(f"{namespace}:task:") else read
            read = pipe.hkeys if key.startswith(f"{namespace}:checkout:") else read  # its patch is not text
            pipe.zrange(key, 0, -1, withscores=True) if kind == "zset" else read(key)
        values = pipe.execute()
    found = defaultdict(dict)
    for key, kind, value in zip(keys, types, values, strict=True):
        name, _, subject = key.removeprefix(f"{namespace}:").partition(":")
        found[name][subject] = dict(value) if kind == "zset" else json.loads(value) if name == "task" else value
    return found


def grouped(tasks, by, where):
    groups = defaultdict(set)
    for task_id, task in tasks.items():
        if where(task):
            groups[by(task)].add(task_id)
    return dict(groups)


def members(keys):
    return {subject: set(value) for subject, value in keys.items()}


def owner(task):
    """The parent whose queue a task waits in."""
    if "lane" in task:
        return f"{tenant(task)}\t"
    return (f"{task['tenant']}\t" if "tenant" in task else "") + task.get("owner", task["parent"])


def tenant(task):
    return task.get("tenant", "")


def check_invariants(redis, namespace="dispatch"):
    keys = snapshot(redis, namespace)
    for task in keys["task"].values():
        for name, value in task.items():  # JSON writes a whole number of 15 digits as a float
            assert isinstance(value, TASK_FIELDS[name]) or (TASK_FIELDS[name] is int and value >= 1e14), (name, task)
    tasks = keys["task"] = {name: task | read_spec(task["spec"]) for name, task in keys["task"].items()}

    def agree(kind, by, where):
        assert members(keys[kind]) == grouped(tasks, by, where), f"{kind} does not agree with the tasks"

    def model(task):
        return task["model"]

    _check_the_index(keys["index"].get("", ()), keys["unlisted"].get("", set()), tasks)
    agree("slots", model, lambda task: "slot_at" in task)
    agree("sync-slots", model, lambda task: "slot_at" in task and "lane" in task)
    agree("waiters", model, lambda task: task.get("at") == "queue")
    agree("queue", lambda t: f"{t['model']}\t{owner(t)}", lambda t: t.get("at") == "queue")
    agree(
        "jobs",
        lambda t: f"{t['subagent']}\tsuspects" if "suspect" in t else t.get("signature", t["subagent"]),
        lambda task: task.get("at") == "job",
    )
    asking = set(keys["asking"].pop("", ()))
    assert asking == {task_id for task_id, task in tasks.items() if "asking" in task}
    agree("asking", lambda task: task["request"], lambda task: "asking" in task)
    agree("held", lambda task: task["worker"], lambda task: "token" in task)
    agree("seats", lambda task: task["team"], lambda task: "seat" in task)
    agree("team-live", lambda task: task["team"], lambda task: "team" in task and "ended_at" not in task)
    agree("turns", lambda task: task["session"], lambda task: "session" in task)
    assert keys["staged"].get("", {}).keys() == keys["stagings"].get("", {}).keys()
    assert keys["job-lines"].get("", set()) == keys["jobs"].keys()
    _check_blocked(keys, tasks)
    _check_keys(keys, tasks)
    _check_the_timer(keys, tasks)
    _check_journals(keys, tasks)
    _check_lines(keys, tasks)
    assert keys["patch"].keys() == {name for name, task in tasks.items() if "changes" in task}

    for task_id, task in tasks.items():
        ended = "ended_at" in task
        assert ended == (task["state"] not in ("pending", "running", "parked")), task_id
        assert not (ended and "at" in task), f"{task_id} has ended and stands in a line"
        assert task["state"] != "pending" or "at" in task, f"{task_id} is pending and stands in no line"
        assert (task["state"] == "running") == (task.get("at") == "worker"), task_id
        assert task["state"] not in ("running", "parked") or "token" in task, f"{task_id} has no worker"
        assert task["state"] != "running" or "slot_at" in task or "model" not in task, f"{task_id} runs with no slot"
        assert task["state"] != "parked" or "slot_at" not in task, f"{task_id} is parked with a slot"
        assert not ended or "token" in task or not task.keys() & {"slot_at", "seat", "reservations"}, (
            f"{task_id} holds on"
        )
        session = keys["session"].get(task.get("session"), task)
        assert tenant(session) == tenant(task), f"{task_id} is in the session of another tenant"

    active = Counter((t["model"], owner(t)) for t in tasks.values() if "slot_at" in t and "lane" not in t)
    counted = {(name, parent): int(n) for name, counts in keys["parents"].items() for parent, n in counts.items()}
    assert counted == active

    _check_reservations(keys, tasks, namespace)
    if "deferred" not in keys and keys["waiters"]:
        _check_no_slot_is_idle(keys, tasks, active)
    _check_shares(keys, tasks, active)
    return keys


def _check_blocked(keys, tasks):
    expected = grouped(tasks, lambda task: f"{task['at']}\t{task['subject']}", lambda task: "subject" in task)
    found = members(keys["blocked"])
    dependants = {name: found.pop(name) for name in list(found) if name.startswith("dependency\t")}
    assert found == expected, "the blocked sets do not agree with the tasks"
    blockers = Counter(task_id for ids in dependants.values() for task_id in ids)
    assert blockers == {task_id: int(task["blockers"]) for task_id, task in tasks.items() if "blockers" in task}

    holds = {name: ids for name, ids in found.items() if name.startswith(("no_worker\t", "tenant_budget\t"))}
    counts = {name: Counter({of: int(count) for of, count in held.items()}) for name, held in keys["holds"].items()}
    assert counts.pop("", {}) == {name: len(ids) for name, ids in holds.items()}
    assert counts == {name: Counter(tenant(tasks[each]) for each in ids) for name, ids in holds.items()}


def _check_keys(keys, tasks):
    """A key lists its live tasks. The one that has got past it holds it, and nobody waits for a free key."""

    def subject(task):
        return f"{tenant(task)}\t{task['key']}"

    assert members(keys["keyed"]) == grouped(tasks, subject, lambda task: "key" in task and "ended_at" not in task)
    holders = {name: state["holder"] for name, state in keys["key"].items() if "holder" in state}
    for name, holder in holders.items():
        assert subject(tasks[holder]) == name
        is_stopping = "token" in tasks[holder] or holder in keys["stopping"] or "open" in tasks[holder]
        assert "ended_at" not in tasks[holder] or is_stopping, f"{holder} keeps its key"
    assert members(keys["stopping"]) == grouped(
        tasks,
        lambda step: step["parent"],
        lambda step: step.keys() >= {"item", "ended_at", "token"} and "key" in tasks.get(step["parent"], ()),
    )
    for task_id, task in tasks.items():
        if task.get("at") == "key":
            assert holders[subject(task)] != task_id
        elif "key" in task and (
            "token" in task or task.get("at") not in (None, "delay", "dependency", "session", "member")
        ):
            assert holders[subject(task)] == task_id, f"{task_id} goes on without its key"


def _check_the_timer(keys, tasks):
    """Each deadline and delay is a step of its task's tenant, and each tenant with steps has a turn."""
    steps = {(of, *step.split("\t", 1)): time for of, own in keys["timer"].items() for step, time in own.items()}
    found = {
        (of, kind, name.partition(" ")[2] if kind == "admit_due" else name): at
        for (of, kind, name), at in steps.items()
    }
    expected = {
        (tenant(task), kind, task_id): int(task[field])
        for task_id, task in tasks.items()
        for kind, field in [("admit_due", "due_at"), ("expire_task", "expires_at")]
        if field in task
    }
    assert {step: at for step, at in found.items() if step[1] in ("admit_due", "expire_task")} == expected
    assert keys["due"].get("", {}).keys() == keys["timer"].keys()


def _check_journals(keys, tasks):
    """Each journal is one task's, and counts its steps' bytes. A sleeper waits for a time in it, and holds nothing."""
    owners = Counter(task["journal"].removeprefix("journal:") for task in tasks.values() if "journal" in task)
    for name, journal in keys["journal"].items():
        assert owners[name.partition(":")[0]] == 1, f"journal {name} is not exactly one task's"
        results = [text for field, text in journal.items() if field.startswith("step:") and not text.isdigit()]
        assert int(journal.get("step_bytes", 0)) == sum(len(text.encode()) for text in results), name
    for task_id, task in tasks.items():
        if task.get("at") == "sleep":
            journal = keys["journal"][task["journal"].removeprefix("journal:")]
            assert task["due_at"] in [int(at) for field, at in journal.items() if field.startswith("sleep:")], task_id
            assert not task.keys() & {"token", "slot_at", "seat", "reservations"}, f"{task_id} sleeps and holds on"


def _check_lines(keys, tasks):
    """A step's open line is in one provider's batch, and its batch and its request count it. It holds no slot."""
    with_line = {task_id: task for task_id, task in tasks.items() if "line" in task}
    assert Counter(each for lines in keys["lines"].values() for each in lines.values()) == Counter(with_line.keys())
    assert keys["provider-batch"].keys() == keys["provider-batches"].get("", {}).keys() >= keys["lines"].keys()
    of_tasks = {name: names for name, names in keys["provider-batches"].items() if name}
    assert of_tasks == grouped(keys["provider-batch"], lambda each: each["batch"], bool)
    counted = {name: int(each["lines"]) for name, each in (tasks | keys["budget"]).items() if "lines" in each}
    assert counted == Counter(name for t in with_line.values() for name in (t["parent"], f"request:{t['request']}"))
    for task_id, task in with_line.items():
        assert "token" in task or "ended_at" in task or task["at"] == "provider_batch", task_id
        assert "token" in task or "slot_at" not in task, f"{task_id} has a line and a slot"


def _check_reservations(keys, tasks, namespace):
    reserved, open_calls, waiting = defaultdict(Counter), defaultdict(set), defaultdict(set)
    for task_id, task in tasks.items():
        for call, model in json.loads(task.get("reservations", "{}")).items():
            open_calls[model].add(f"{call}:{task_id}")
            reservation = json.loads(keys["reservations"][model][f"{call}:{task_id}"])
            amounts = dict(zip(AMOUNTS, map(int, reservation["reserved"].split()), strict=True))
            for scope in (name for name in ("request", "session") if f" {name}= " in reservation["held"]):
                reserved[f"{scope}:{task.get(scope, task_id)}"].update(amounts)
        if line := json.loads(task.get("line", "{}")):
            amounts = dict(zip(AMOUNTS, map(int, line["reserved"].split()), strict=True))
            for scope in (name for name in ("request", "session") if f" {name}= " in line["held"]):
                reserved[f"{scope}:{task.get(scope, task_id)}"].update(amounts)
        for call, wait in json.loads(task.get("waits", "{}")).items():
            if "line" in wait:
                waiting[wait["line"]].add(f"{call}:{task_id}")
    assert members(keys["reservations"]) == open_calls
    kinds = ("budget-line", "call-line", "prefix-line")
    assert {f"{namespace}:{kind}:{of}": set(calls) for kind in kinds for of, calls in keys[kind].items()} == waiting
    for name, account in keys["budget"].items():
        for amount in AMOUNTS:
            assert int(account.get(f"reserved_{amount}", 0)) == reserved[name][amount], name


def _check_the_index(entries, unlisted, tasks):
    """Each task stands once in each of its scopes, under its present state, and so does each live request."""
    expected = [("l", request) for request in {task["request"] for task in tasks.values() if "ended_at" not in task}]
    assert all(tasks[task_id]["state"] == "running" for task_id in unlisted)
    for task_id, task in tasks.items():
        state = "pending" if task_id in unlisted else task["state"]
        scopes = ["f", "r" + task["request"], "tenant" in task and "t" + task["tenant"]]
        scopes.append("nested" in task and "p" + task["parent"])
        if "above" in task and task.keys() & {"ended_at", "adopted_at"}:
            scopes += ["a" + ancestor for ancestor in task["above"].split("\t")]
        facts = state, task.get("subagent", ""), task.get("model", ""), int(task["seq"]), task_id
        expected += [(scope, *facts) for scope in scopes if scope]
    marks = {entry for entry in entries if entry.startswith("m\t")}
    not_batches = [task for task in tasks.values() if task.get("subagent") != "@batch"]
    marked = [task for task in not_batches if int(task["seq"]) * 0.6180339887498949 % 1 < 1 / 16]
    assert marks == {f"m\t{int(t['created_at']):013}\t{int(t['seq']):013}" for t in marked}, "a time mark is wrong"
    split = [entry.split("\t") for entry in entries if entry not in marks]
    found = [tuple(e) if len(e) == 2 else (e[0], e[2], e[4], e[5], int(e[7]), e[8]) for e in split]
    assert Counter(found) == Counter(expected), "the index does not agree with the tasks"


def _limits(keys, model):
    pools = json.loads(keys["config"][""]["pools"])
    limits = pools.get(model, pools["*"])
    if limits.get("auto") and (slots := keys["pool"].get(model, {}).get("auto_slots")):
        limits["maxConcurrent"] = int(slots) + limits["syncReservedSlots"]
    return limits | ({"maxActivePerParent": 10**9} if limits.get("softCap") else {})


def _check_no_slot_is_idle(keys, tasks, active):
    paused = json.loads(keys["config"][""].get("paused", "{}"))
    for name, waiters in keys["waiters"].items():
        if paused.get(name, paused.get("*")):
            continue
        limits = _limits(keys, name)
        used = len(keys["slots"].get(name, ()))
        background = used - len(keys["sync-slots"].get(name, ()))
        for task in (tasks[task_id] for task_id in waiters if used < limits["maxConcurrent"]):
            share = keys["share"][f"{name}\t{tenant(task)}"]
            assert _at_tenant_cap(share) or (
                "lane" not in task
                and (
                    background >= limits["maxConcurrent"] - limits["syncReservedSlots"]
                    or active[name, owner(task)] >= limits["maxActivePerParent"]
                )
            ), f"a slot of {name} is free while an eligible task waits"


def _at_tenant_cap(share):
    return int(share.get("running", 0)) >= int(share.get("max_concurrent", 10**9))


def _check_shares(keys, tasks, active):
    """Each tenant's share counts its tasks, and each pool counts its waiters by what they wait for."""
    counts, capped = defaultdict(Counter), defaultdict(Counter)
    for task in tasks.values():
        if "slot_at" in task or task.get("at") == "queue":
            name, share = task["model"], f"{task['model']}\t{tenant(task)}"
            counts[share]["running" if "slot_at" in task else "waiting"] += 1
        if task.get("at") == "queue":
            capped[name]["waiting"] += 1
            if _at_tenant_cap(keys["share"][share]):
                capped[name]["tenant_capped"] += 1
            elif active[name, owner(task)] >= _limits(keys, name)["maxActivePerParent"]:
                capped[name]["parent_capped"] += 1

    def numbers(record, *fields):
        return Counter({field: int(record[field]) for field in fields if field in record})

    assert {name: numbers(share, "running", "waiting") for name, share in keys["share"].items()} == counts
    for name, pool in keys["pool"].items():
        if "deferred" not in keys:
            assert numbers(pool, "waiting", "parent_capped", "tenant_capped") == capped[name], name


def _is_lasting(key, keys):
    """The namespace's day and month stay, and so do a tenant's settings."""
    if key == "tenants:":
        return all(name in keys["tenant"] or f"tenant:{name}" in keys["budget"] for name in keys["tenants"][""])
    if key.startswith("budget:tenant:"):
        return any(field.startswith("limit_") for field in keys["budget"][key.removeprefix("budget:")])
    return key == "budget:namespace" or key.startswith("prefix:")  # the second kind expires by itself


def leftovers(redis, namespace="dispatch"):
    """The keys that should be gone once all tasks have ended and retention has passed."""
    keys = snapshot(redis, namespace)
    left = [f"{kind}:{subject}" for kind in keys.keys() - LASTING - OF_WORKERS for subject in keys[kind]]
    left = [key for key in left if not _is_lasting(key, keys)]
    return sorted(left + redis.keys("arq:*"))
