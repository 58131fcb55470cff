"""Checks a whole set-up: the role, its providers, Redis and the fleet. It changes nothing, and spends no tokens."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dispatcher import Dispatcher
from dispatcher.config import FleetConfig, Role, Subagent
from dispatcher.config.fleet import DEFAULT_MODEL
from dispatcher.config.role import matching_rule
from dispatcher.errors import ConfigError, DispatchError
from dispatcher.local.stack import find_server
from dispatcher.results.notices import advice_on, describe_outage
from dispatcher.types import Status
from workers.attempt.user_code import UnusableError, load_handler, locate_program
from workers.programs.adapters import ADAPTERS
from workers.programs.mcp_servers import Servers
from workers.programs.sandbox import sandbox_problem
from workers.providers.errors import from_http
from workers.providers.provider import Providers, vendor_of
from workers.runners.command import GATEWAY_URL
from workers.runners.handler import Parameters

if TYPE_CHECKING:
    from workers.runners.agent.models import AgentModel

ANSWER_SECONDS = 10
NEARLY_FULL = 0.9
FAULTS_SHOWN = 20

Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level  # a problem makes tasks fail or wait; a warning may be as intended
    area: Literal["role", "provider", "redis", "fleet"]
    text: str
    advice: str = ""  # empty where the text says what to do


async def examine(read_role: Callable[[], Role] | None, url: str | None, namespace: str, online: bool) -> list[Finding]:
    """Runs every check. It contacts only the servers that the role names, and with `online` public providers too."""
    role = None
    findings: list[Finding] = []
    try:
        role = read_role() if read_role else None
    except ConfigError as error:
        findings.append(Finding("problem", "role", str(error)))
    if not read_role:
        findings.append(Finding("warning", "role", "there is no role.yaml here to check", "name it with --role"))

    fleet, fleet_findings = await _check_redis_and_fleet(url, namespace, role) if url else (None, [_check_local_mode()])
    if role:
        try:
            config = FleetConfig(role.published, fleet.live if fleet else {})
        except ConfigError as error:
            config = FleetConfig(role.published)
            findings.append(Finding("problem", "role", f"it does not fit the live values: {error}"))
        findings += [
            *_check_role(role, config),
            *await _check_sandbox(role),
            *await _check_mcp_servers(role),
            *await _check_providers(role, config, online),
        ]
    return findings + fleet_findings


def _check_role(role: Role, config: FleetConfig) -> Iterator[Finding]:
    yield Finding("ok", "role", f"{role.name} loads from {role.path}, with {_count(len(role.subagents), 'subagent')}")
    if not role.subagents and not config.delegate_model:
        yield Finding("warning", "role", "there is nothing to dispatch to", "add a subagent under `subagents:`")
    if role.ignored_keys:
        advice = "they have no effect here; a limit counts only in the `dispatch:` block of the main file"
        yield Finding("warning", "role", f"passed over: {', '.join(role.ignored_keys)}", advice)
    if (config.settings.worker_provider or config.settings.worker_model) and not config.delegate_model:
        text = "`delegate` has only half of its model's name"
        yield Finding("warning", "role", text, "set both workerProvider and workerModel")
    for key in role.models:
        if key not in {config.planner_model, config.delegate_model, *(each.model for each in role.subagents.values())}:
            text = f"nothing uses models.{key}, so its limits hold for no task"
            if any(each.kind != "agent" and each.gateway for each in role.subagents.values()):
                text += ", unless a call through the gateway names that model"
            yield Finding("warning", "role", text, "spell it as the subagent's `model` is spelled, or remove it")

    for hook in filter(None, (role.on_startup, role.on_shutdown, role.on_job_start, role.on_job_end)):
        try:
            load_handler(hook, role.folder, "hook")
        except ConfigError as error:
            yield Finding("problem", "role", str(error), "fix it: no worker starts until then")

    for subagent in role.subagents.values():
        if subagent.handler:
            try:
                Parameters(load_handler(subagent.handler, role.folder), subagent.handler)
            except ConfigError as error:
                yield Finding("problem", "role", f"{subagent.id}: {error}", _advice_on_code(error))
        elif subagent.command and not shutil.which(locate_program(subagent.command, role.folder)[0]):
            text = f"{subagent.id}: there is no program {subagent.command[0]} to run"
            yield Finding("problem", "role", text, "install it wherever a worker runs, and make it executable")
        elif subagent.program and (why := ADAPTERS[subagent.program].why_missing()):
            yield Finding("problem", "role", f"{subagent.id}: {why}", "do so wherever a worker runs")
        elif subagent.command or subagent.program:
            yield _check_gateway(role, subagent)
        elif subagent.python_tools or subagent.output_type:
            yield from _check_agent_code(role, subagent)


def _advice_on_code(error: BaseException) -> str:
    return f"fix it: no worker {'takes its tasks' if isinstance(error, UnusableError) else 'starts'} until then"


def _check_agent_code(role: Role, agent: Subagent) -> Iterator[Finding]:
    from workers.runners.agent.answers import OutputType  # imported here, since pydantic-ai is slow to load
    from workers.tools.toolbox import load_python_tools

    try:
        load_python_tools(agent, role.folder)
        if agent.output_type:
            OutputType(agent.output_type, role.folder)
    except ConfigError as error:
        yield Finding("problem", "role", f"{agent.id}: {error}", _advice_on_code(error))


def _check_gateway(role: Role, command: Subagent) -> Finding:
    """Says whether the gateway meters a command's model calls, and so whether budgets bind them."""
    if not command.gateway:
        text = f"{command.id} has `gateway: false`, so no budget binds its model calls"
        return Finding("warning", "role", text, "remove that if it calls Anthropic, OpenAI or a compatible server")
    argv, providers = command.command or (ADAPTERS[str(command.program)].executable,), Providers(role.models)
    if command.command and Path(argv[0]).name == "codex" and not any(GATEWAY_URL in each for each in argv):
        text = f"{command.id}: Codex takes no address from its environment, so its calls do not reach the gateway"
        return Finding("problem", "role", text, "write `program: codex` in place of the command")
    if command.program:  # unlike a command, it can do nothing without its model
        try:
            providers.reachable(command.model)
        except ConfigError as error:
            return Finding("problem", "role", f"{command.id}: {error}", "do so wherever a worker runs")
    if not (vendors := providers.vendors(command.model)):
        text = f"{command.id}: the gateway has no provider, so it refuses every model call"
        return Finding("warning", "role", text, "if it calls a model, give the worker that model's key or baseUrl")
    if command.model != DEFAULT_MODEL:
        try:
            providers.for_request(vendor_of(command.model), providers.get(command.model).model_name, command.model)
        except ConfigError as error:
            return Finding("warning", "role", f"{command.id}: the gateway refuses calls on its model", str(error))
    protocols = " and ".join("Anthropic's" if vendor == "anthropic" else "OpenAI's" for vendor in vendors)
    text = f"{command.id}: the gateway meters its calls in {protocols} protocols"
    if Path(argv[0]).name not in ("claude", "codex", "opencode"):  # programs/environment.py overrules their settings
        text += ", unless it takes an address and a key from files of its own"
    return Finding("ok", "role", text)


async def _check_sandbox(role: Role) -> list[Finding]:
    if not (ids := ", ".join(each.id for each in role.subagents.values() if each.sandbox)):
        return []
    if problem := await sandbox_problem(role.folder):
        return [Finding("problem", "role", f"{ids}: {problem}")]
    return [Finding("ok", "role", f"{ids}: a sandbox can be made here")]


async def _check_mcp_servers(role: Role) -> list[Finding]:
    async def start(name: str) -> Finding:
        try:
            tools = await servers.tools(name)
        except DispatchError as error:
            return Finding("problem", "role", str(error), f"check mcp.{name}, or try its command by hand")
        return Finding("ok", "role", f"the MCP server {name} offers {_count(len(tools), 'tool')}")

    async with Servers(role) as servers:
        return await asyncio.gather(*map(start, role.mcp))


async def _check_providers(role: Role, config: FleetConfig, online: bool) -> list[Finding]:
    keys = dict.fromkeys(filter(None, [*config.agent_models, config.planner_model]))
    if not keys:
        return []
    from workers.runners.agent.models import Models  # takes seconds to import, and only agents need it

    models = Models(role.models)

    async def check(key: str) -> Finding:
        try:
            model = models.get(key)
            config.check_prices([key])
            if config.cost_limit and model.provider.unbounded:
                raise ConfigError(f"A limit refuses every call on {key}: {model.provider.unbounded}")
            for agent in role.subagents.values():
                if agent.kind == "agent" and agent.model == key:
                    for each in (key, *model.config.fallback):
                        models.get(each).settings(agent, None)
            state = await _try_provider(model) if online or model.config.base_url else "is set up; --online tries it"
        except ConfigError as error:
            if key in config.agent_models:
                return Finding("problem", "provider", str(error))
            return Finding("warning", "provider", str(error), "only `dispatcher ask` needs this model")
        return Finding("ok", "provider", f"{key} {state}")

    try:
        return await asyncio.gather(*map(check, keys))
    finally:
        await models.aclose()


async def _try_provider(model: AgentModel) -> str:
    """Asks for the list of models, which is free. The reply is not quoted, as providers repeat the key in it."""
    if not (list_models := model.model_lister):
        return "is set up; its provider has no free request to try"
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await list_models()
    except Exception as error:  # each SDK has its own error classes
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        if not isinstance(status, int):
            advice = "start it, or correct its baseUrl" if model.config.base_url else "check the network"
            raise ConfigError(f"The server of {model.key} does not answer: {advice}") from None
        # A 403 does not count: a valid key may lack the right to list models.
        if status != 403 and from_http(status, {}, str(error)).code == "provider_auth":
            advice = f"check {model.config.api_key_env}" if model.config.api_key_env else "give it a valid one"
            raise ConfigError(f"The server of {model.key} refuses the API key: {advice}") from None
        return f"is reached, but its server answers {status} when asked for its models"
    return "answers"


def _check_local_mode() -> Finding:
    if program := find_server():
        return Finding("ok", "redis", f"no URL is given and no `up` runs here, so commands start their own {program}")
    text = "no URL is given and no server is installed, so commands use a slower stand-in, and `up` cannot run"
    return Finding("warning", "redis", text, "install redis-server 7 or later, or valkey-server")


async def _check_redis_and_fleet(
    url: str, namespace: str, role: Role | None
) -> tuple[FleetConfig | None, list[Finding]]:
    """Returns the fleet's settings, if it has any, and the findings about its Redis and its workers."""
    findings: list[Finding] = []
    stored = None
    try:
        async with Dispatcher(url, namespace, patience=0) as client:
            findings += _check_server(*await client._server())
            if found := await client._refreshed_config():
                stored = found.config
                findings += _check_fleet(await client.status(), stored, role)
                findings += _report_audit(await client._audit())
            else:
                text = f"namespace {namespace} has no settings and no worker, so it takes no task"
                findings.append(Finding("problem", "fleet", text, "start `dispatcher worker`, or check --namespace"))
    except DispatchError as error:
        findings.append(
            Finding("problem", "redis", str(error), "check the URL, and that the server runs and is writable")
        )
    return stored, findings


def _check_server(address: str, info: dict[str, str]) -> Iterator[Finding]:
    """Reads Redis's INFO for what could lose tasks: replication, eviction, memory and persistence."""
    if not info:
        text = f"{address} answers, but this user may not run INFO, so eviction and persistence are unchecked"
        yield Finding("warning", "redis", text, "allow it with ACL SETUSER NAME +info")
        return
    product = "Valkey" if "valkey_version" in info else "Redis"
    yield Finding("ok", "redis", f"{product} {info.get(f'{product.lower()}_version', '')} answers at {address}")

    if info.get("role") == "slave":
        yield Finding("problem", "redis", "it is a replica", "use the URL of the master, or a redis+sentinel:// URL")
    elif info.get("cluster_enabled") == "1" and info.get("connected_slaves") == "0":
        text = "the namespace's shard has no replica, so nothing takes over if this node is lost"
        yield Finding("warning", "redis", text, "add one with `redis-cli --cluster add-node --cluster-slave`")

    cap, used = int(info.get("maxmemory", 0)), int(info.get("used_memory", 0))
    policy = info.get("maxmemory_policy", "noeviction")
    no_eviction = "set maxmemory-policy to noeviction"
    if policy.startswith("allkeys") and cap:
        text = f"maxmemory-policy {policy} would drop tasks, so workers refuse to start"
        yield Finding("problem", "redis", text, no_eviction)
    elif policy.startswith("allkeys"):
        yield Finding(
            "warning", "redis", f"maxmemory-policy {policy} would drop tasks if maxmemory were set", no_eviction
        )
    elif policy != "noeviction" and cap:
        text = f"when memory is short, maxmemory-policy {policy} drops the counts behind rate limits"
        yield Finding("warning", "redis", text, no_eviction)
    if cap and used >= cap * NEARLY_FULL:
        text = f"it uses {used / cap:.0%} of its maxmemory, and takes no new task at 100%"
        advice = "raise maxmemory, or lower sessionRetentionMs and unreadRetentionMs"
        yield Finding("problem" if used >= cap else "warning", "redis", text, advice)

    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        yield Finding("problem", "redis", "its last write to disk failed", "see its log, and free or repair the disk")
    elif info.get("aof_enabled") == "1":
        yield Finding("ok", "redis", "its append-only file is on")
    else:
        text = "its append-only file is off, so a crash loses every task since the last snapshot, if any"
        yield Finding("warning", "redis", text, "set appendonly to yes")


def _check_fleet(status: Status, config: FleetConfig, role: Role | None) -> Iterator[Finding]:
    if status.workers:
        hosts = _count(len({worker.host for worker in status.workers}), "host")
        yield Finding("ok", "fleet", f"{_count(len(status.workers), 'live worker')} on {hosts}")
    else:
        yield Finding("problem", "fleet", "no worker is alive, so no task runs", "start `dispatcher worker`")
    for unserved in status.unserved:
        advice = f"start a worker that can; {_count(unserved.waiting, 'task')} waiting"
        yield Finding("problem", "fleet", str(unserved), advice)
    if status.sweeper:
        yield Finding("ok", "fleet", "a sweeper is alive")
    elif status.workers:
        yield Finding("ok", "fleet", "no sweeper is alive, so a worker does the sweeps")
    else:
        text = "no sweeper is alive either, so old results are not deleted"
        yield Finding("warning", "fleet", text, "start `dispatcher sweeper`, if the fleet often has no worker")

    if role and (differences := config.published.differences(role.published)):
        text = f"its settings differ from the role's (fleet -> role): {'; '.join(differences)}"
        advice = "run `dispatcher config apply` if the role is right; it cannot join live workers until they agree"
        yield Finding("warning", "fleet", text, advice)
    for line in config.overrides():
        yield Finding("warning", "fleet", line, "if that is no longer wanted, run `dispatcher config unset KEY`")
    if catalogue := {tool for worker in status.workers for tool in worker.tools}:
        named = (*config.settings.denied_tools, *config.settings.allowed_tools)
        if unknown := [rule for rule in named if not any(matching_rule(tool, [rule]) for tool in catalogue)]:
            text = f"deniedTools or allowedTools names what no worker has: {', '.join(unknown)}"
            yield Finding("warning", "fleet", text, "check the spelling")
    for period in (status.day, status.month):
        if period.exhausted:
            text = f"new tasks are refused and accepted ones wait: {period.exhausted}"
            yield Finding("warning", "fleet", text, "raise that limit, or wait for the period to turn")
    for pool in status.pools:
        if outage := pool.outage:
            yield Finding("problem", "fleet", describe_outage(pool.model, outage, status.now), advice_on(outage))
        if pool.overrun:
            text = f"{pool.model} can pass a limit: {pool.overrun}. Its later calls reserve more, to cover that"
            advice = "compare its `price` and `allow` under models: with the provider's bill"
            yield Finding("warning", "fleet", text, advice)
        if pool.paused_ms:
            text = f"{pool.model} is paused for {pool.paused_ms / 1000:.0f} s more, after a 429 from its provider"
            yield Finding("warning", "fleet", text, f"if it recurs, set models.{pool.model}.requestsPerMinute")


def _report_audit(faults: list[str]) -> Iterator[Finding]:
    if not faults:
        yield Finding("ok", "fleet", "every slot and counter agrees with the tasks")
    for fault in faults[:FAULTS_SHOWN]:
        yield Finding("problem", "fleet", fault, "a sweeper or a worker repairs this at its next global sweep")
    if len(faults) > FAULTS_SHOWN:
        yield Finding("problem", "fleet", f"and {len(faults) - FAULTS_SHOWN} more of the kind")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
