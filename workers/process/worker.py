"""Starts a worker, runs its background services, and stops it. It also works out which subagents the worker can run."""

from __future__ import annotations

import asyncio
import json
import os
import resource
import secrets
import socket
from collections.abc import Callable, Collection, Iterable
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import structlog

from dispatcher import Dispatcher
from dispatcher.config import FleetConfig, Role
from dispatcher.errors import ClaimLostError, ConfigError, DispatchError
from dispatcher.names import BATCH, DELEGATE, PLANNER, subagent_id
from dispatcher.store import Store
from dispatcher.store.functions import StoredConfig
from dispatcher.support import traces
from dispatcher.support.startup import collector_paused
from dispatcher.support.waits import best_effort, first_of, with_services
from workers.attempt.host import Capacity, Host, LiveSettings, join_fleet
from workers.gateway import Gateway
from workers.process.claim_loop import TaskWorker
from workers.process.lease import Lease, LeaseOwner, Watchdog
from workers.process.ledger import Ledger
from workers.process.provider_batches import tend_provider_batches
from workers.process.supervised import Supervision
from workers.process.sweeper import clean_after_erasures, run_when_due, tidy_as_tasks_end
from workers.programs.mcp_servers import Servers
from workers.programs.program import can_set_up
from workers.programs.sandbox import sandbox_problem
from workers.runners import Runners

log = structlog.get_logger()

DEFAULT_MAX_JOBS = 100
_AUTO_MAX_JOBS = 1000
_FILES_A_JOB = 4  # a call through the gateway has three sockets
DEFAULT_GRACE_SECONDS = 25.0
_HAND_BACK_SECONDS = 3.0
_SUSPECTS_POLL_SECONDS = 0.5
_TROUBLE_POLL_SECONDS = 1.0


async def run_worker(
    role: Role,
    url: str,
    namespace: str,
    *,
    stop: asyncio.Event,
    workspace: Path | None = None,
    max_jobs: int | None = None,
    grace: float = DEFAULT_GRACE_SECONDS,
    preload: Iterable[str] | None = None,
    only: frozenset[str] | None = None,
    is_private: bool = False,
    is_local: bool = False,
    publishes_tools: bool = True,
    supervision: Supervision | None = None,
    in_test: bool = False,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Works until `stop` is set, and then lets tasks finish for `grace` seconds. Cancelling it skips the grace.

    `preload` names the kinds of runner to load and check before any task, instead of all that the role uses.
    A worker that `is_private` is the only one there will be, so it also claims the tasks that it has no API key for,
    and fails them.
    A worker that `is_local` shares daily and monthly limits with the other local stacks of its workspace.
    A worker `in_test` never sweeps, and its retry policies have no back-off.
    A worker with no `supervision` shares its process with a user's program, so it tunes nothing there.
    """
    supervision = supervision or Supervision()
    worker_id = f"{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(3)}"
    async with AsyncExitStack() as exits:
        client = await exits.enter_async_context(Dispatcher(url, namespace, patience=None))
        store = client._store
        # Calls that still wait for Redis at shutdown raise ClaimLostError, which tasks already handle.
        exits.push_async_callback(store.link.close, lambda: ClaimLostError("the worker has stopped"))
        await _refuse_evicting_server(store)
        # The role is tried out before it is published, so that a broken one changes nothing.
        stored = await store.load_config()
        live = LiveSettings(store, StoredConfig("", FleetConfig(role.published, stored.config.live if stored else {})))
        servers = await exits.enter_async_context(Servers(role))
        published = stored.config if stored and stored.config.published.applied else live.config
        capacity = Capacity(max_jobs or _default_max_jobs(published), parked_unit=max_jobs or DEFAULT_MAX_JOBS)
        _allow_open_files(_FILES_A_JOB * capacity.limit)
        host = Host(role, (workspace or role.folder).resolve(), client, live, capacity, servers, in_test)
        exits.callback(host.sources.close)
        host.only, checks_keys = only, not (is_private or in_test)
        exits.push_async_callback(host.store_thread.close)
        gateway = Gateway(role, url, namespace)
        exits.push_async_callback(gateway.close)
        host.admit_to_gateway = gateway.admit
        runners = Runners(host)
        exits.push_async_callback(runners.close)
        with collector_paused() if supervision.channel else nullcontext():
            for kind in sorted(kinds_needed(role, only) if preload is None else preload):
                await runners.get(kind)
        sandboxed = [each.id for each in host.subagents if each.sandbox]
        if sandboxed and (problem := await sandbox_problem(role.folder)):
            host.unusable |= dict.fromkeys(sandboxed, problem)
        worker = TaskWorker(worker_id, host, runners, only_suspects=supervision.only_suspects)
        await exits.enter_async_context(worker.hooks(role))
        exits.enter_context(traces.exporting())  # unless onStartup has set up tracing itself

        ledger = Ledger(store, live, host.workspace)
        if is_local:  # before it is listed, which tells the stack's owner to submit
            await ledger.join()
            exits.push_async_callback(ledger.leave)
        live.revision, live.config = await join_fleet(store, role, worker_id, is_replacement=supervision.is_replacement)
        exits.push_async_callback(_retire, store, worker_id)
        await _update_abilities(host, runners, checks_keys=checks_keys)

        owner = LeaseOwner(
            id=worker_id,
            workspace=host.workspace,
            can_sweep=lambda: not (in_test or supervision.only_suspects or worker.draining),
            serves=lambda: host.serves,
            about=partial(_about, host),
            attempts=worker.attempts,
            unreported=worker.unreported,
            on_lost=worker.lease_lost,
            on_renewed=worker.lease_renewed,
        )
        lease = Lease(store, live, owner, Watchdog(supervision, live, worker.attempts))
        exits.push_async_callback(lease.stop)
        await lease.start()

        def settings_changed() -> None:
            lease.renew_now()  # leaseMs may be shorter now
            worker.settings_changed()
            host.recheck.set()

        live.on_change = settings_changed
        ended = asyncio.Event()
        worker.on_end = ended.set
        supervision.tell("nodes", store.server.cluster.nodes)
        supervision.tell("ready", worker_id)
        on_ready()
        where = {"pid": os.getpid(), "redis": str(store.server), "namespace": namespace}
        log.info("worker ready", worker=worker_id, **where, max_jobs=capacity.limit)
        if role.ignored_keys:
            log.info("role keys passed over", keys=", ".join(role.ignored_keys))
        services = [worker.main(), live.follow(), tidy_as_tasks_end(store, live, host.workspace, ended)]
        services.append(_follow_suspects(host, worker, supervision))
        services.append(_follow_abilities(host, runners, lease.renew_now, checks_keys=checks_keys))
        services += [run_when_due(store, live), clean_after_erasures(store, live, host.workspace, worker_id)]
        if is_local:
            services.append(ledger.follow())
        if not supervision.only_suspects:
            services.append(tend_provider_batches(host, worker_id))
        if publishes_tools and not in_test:
            services.append(_publish_tools(host, lease))
        work = _work_until(stop, supervision.retire, worker, grace)
        await with_services(work, services)
    log.info("worker stopped", worker=worker_id)


def _default_max_jobs(config: FleetConfig) -> int:
    """Returns the default --max-jobs. It is higher for --concurrency, and for `auto` on models that run no program."""
    if isinstance(slots := config.published.own_slots, int):
        return max(2 * slots, DEFAULT_MAX_JOBS)
    has_auto = any(map(config.is_auto, config.models))
    return _AUTO_MAX_JOBS if has_auto and not any(map(config.is_auto, config.program_models)) else DEFAULT_MAX_JOBS


def _allow_open_files(count: int) -> None:
    """Raises the soft limit, which is often 256 or 1,024, if it is lower."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _about(host: Host) -> str:
    """Describes this worker to the fleet, as JSON with the fields of `WorkerStatus`."""
    versions = {name: version for name, version in host.versions.all(host.live.config).items() if name in host.serves}
    process = {"host": socket.gethostname(), "pid": os.getpid(), "max_jobs": host.capacity.limit}
    tools = {"tools": host.tools, "barred_tools": host.barred_tools, "refused_efforts": host.refused_efforts}
    trouble = next((host.lacks[name] for name in host.trouble.copy() if name in host.lacks), None)
    return json.dumps({**process, **tools, "versions": versions, "lacks": host.lacks, "trouble": trouble})


async def _work_until(stop: asyncio.Event, retire: asyncio.Event, worker: TaskWorker, grace: float) -> None:
    async def retired() -> None:
        await retire.wait()
        await worker.drain(None)

    try:
        await first_of(stop.wait(), retired(), worker.out_of_suspects.wait(), seconds=None)
        if stop.is_set():
            log.info("worker stopping", tasks=len(worker.executions), grace_seconds=grace)
            await worker.drain(grace)
    finally:
        await worker.hand_back(_HAND_BACK_SECONDS)


async def _publish_tools(host: Host, lease: Lease) -> None:
    """Publishes the worker's tools. It runs in the background, since MCP servers can take a minute to start."""
    module = await asyncio.to_thread(import_module, "workers.tools.toolbox")
    host.tools = await module.catalogue(host.role, host.servers)
    host.barred_tools = module.barred_by_role(host.role, host.tools)
    lease.renew_now()
    await asyncio.Future()  # a service that returned would end the worker


async def _retire(store: Store, worker_id: str) -> None:
    async with best_effort(_HAND_BACK_SECONDS):  # the lease will run out instead
        await store.workers.retire(worker_id)


async def _refuse_evicting_server(store: Store) -> None:
    info = await store.server_info()
    policy = info.get("maxmemory_policy", "")
    if int(info.get("maxmemory", 0)) and policy.startswith("allkeys"):
        raise ConfigError(f"Redis has maxmemory-policy {policy}, which would drop tasks: set it to noeviction")


async def _follow_suspects(host: Host, worker: TaskWorker, supervision: Supervision) -> None:
    """Watches for suspects (see pool.py). A process that was started for them runs them; any other asks for one."""
    supervision.on_isolate = worker.isolate
    with host.store.signals.watch("suspects") as watch:
        while True:
            groups = 1  # look again soon, if Redis does not answer
            with suppress(DispatchError):
                groups, is_our_turn = await host.store.workers.suspects(worker.id, asks=not supervision.only_suspects)
                if groups and supervision.only_suspects:
                    worker.isolate()
                elif is_our_turn:
                    supervision.tell("suspects", groups)
            await watch.changed(_SUSPECTS_POLL_SECONDS if groups else host.live.settings.watchdog_interval_ms / 1000)


def resolve_only(role: Role, names: Iterable[str]) -> frozenset[str]:
    """Returns the ids of the subagents that `--only` names, in any spelling that `dispatch` takes."""
    ids = set()
    for name in names:
        wanted = subagent_id(name)
        found = [each.id for each in role.published.subagents if wanted in each.aliases]
        if wanted in (*role.subagents, PLANNER, DELEGATE):
            found = [wanted]
        if len(found) != 1:
            known = ", ".join(found or [*sorted(role.subagents), PLANNER, DELEGATE])
            raise ConfigError(f"--only {name!r} must name exactly one subagent: choose from {known}")
        ids.add(found[0])
    return frozenset(ids)


def kinds_needed(role: Role, only: Collection[str] | None) -> set[str]:
    """Returns the kinds of runner to load before the first task."""
    built_in = [PLANNER] if role.published.planner_model or role.settings.worker_model else []
    names = only or [*role.subagents, *built_in]
    return {role.subagents[name].kind if name in role.subagents else "agent" for name in names}


async def _follow_abilities(host: Host, runners: Runners, publish: Callable[[], None], *, checks_keys: bool) -> None:
    """Keeps `host.serves` up to date.

    A change of the settings can move a subagent to a model whose key is missing. After a task could not be set up, its
    subagent is left out until `can_set_up` succeeds.
    """
    while True:
        await first_of(host.recheck.wait(), seconds=_TROUBLE_POLL_SECONDS if host.trouble else None)
        host.recheck.clear()
        if host.trouble and await can_set_up():
            host.trouble.clear()
        await _update_abilities(host, runners, checks_keys=checks_keys)
        publish()


async def _update_abilities(host: Host, runners: Runners, *, checks_keys: bool) -> None:
    """Sets `host.serves` to the subagents that this worker can run, and `host.lacks` to the others, with reasons."""
    config = host.live.config
    published = {each.id: each.model for each in config.published.subagents}
    needs = {name: (own.kind, published.get(name, own.model)) for name, own in host.role.subagents.items()}
    needs |= {PLANNER: ("agent", config.planner_model or ""), DELEGATE: ("agent", config.delegate_model or "")}
    lacks = {}
    for name, (kind, model) in needs.items():
        if host.only and name not in host.only:
            lacks[name] = "the worker's --only leaves it out"
        elif name in host.trouble:
            lacks[name] = host.trouble[name]
        elif checks_keys and (problem := host.unusable.get(name) or await runners.model_problem(kind, model)):
            lacks[name] = problem
            if name in host.role.subagents and name not in host.lacks:
                log.warning("this worker takes no task of a subagent", subagent=name, reason=problem)
    served = [name for name in needs if name not in lacks]
    host.serves, host.lacks = [*served, *filter(None, map(host.signatures.get, served)), BATCH], lacks
    if config.planner_model or config.delegate_model:
        host.refused_efforts = runners.refused_efforts()
