"""`doctor` and `health`. The checks themselves are called in this process, and the commands as processes."""

import asyncio
import json
import socket
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dispatcher.config import load_role
from dispatcher.monitoring.doctor import examine
from tests.support.fleet import ROOT, Fleet, eventually
from tests.support.programs import install_stand_ins
from tests.support.servers import RedisServer, free_port


async def findings(fleet, area, *, online=False):
    """What is not in order in one area, as lines."""
    found = await examine(partial(load_role, fleet.folder, env={}), fleet.url, fleet.namespace, online)
    return [f"{each.level}: {each.text} -> {each.advice}" for each in found if each.area == area and each.level != "ok"]


def assert_lines(lines, *wanted):
    """Each of `wanted` is a level and some words of the line in its place."""
    assert len(lines) == len(wanted), lines
    for line, (level, words) in zip(lines, wanted, strict=True):
        assert line.startswith(level) and words in line, line


async def sweeping(fleet):
    async def has_a_pulse():
        return (await fleet.client.status()).sweeper

    await fleet.sweeper()
    await eventually(has_a_pulse)


@contextmanager
def answering(status):
    """An HTTP server that repeats the caller's key, as providers do. `seen` has each request's path and key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers["authorization"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [], "key": self.headers["authorization"]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


async def test_a_sound_fleet_has_nothing_to_report_even_from_a_machine_with_no_role(tmp_path):
    with RedisServer("--appendonly", "yes") as server:
        async with Fleet(server, tmp_path) as fleet:
            await asyncio.gather(fleet.worker(), sweeping(fleet))
            await fleet.client.dispatch("hold", "a", parent="p")
            result = await fleet.cli("doctor")
            assert result.returncode == 0
            assert {line.split()[0] for line in result.stdout.splitlines()} == {"ok"}
            assert "1 live worker on 1 host" in result.stdout

            (tmp_path / "role.yaml").unlink()
            assert (await fleet.cli("doctor")).returncode == 0
            assert (await fleet.cli("doctor", "--role", "other.yaml")).returncode == 2


async def test_a_broken_role_does_not_stop_the_other_checks_and_no_password_is_shown(fleet):
    fleet.role(maxConcurent=2)
    result = await fleet.cli("doctor", "--json", "--redis-url", f"redis://:hunter2@127.0.0.1:{free_port()}")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (2, False)
    assert [(each["level"], each["area"]) for each in report["findings"]] == [("problem", "role"), ("problem", "redis")]
    assert "did you mean maxConcurrent?" in result.stdout and "hunter2" not in result.stdout + result.stderr


async def test_a_handler_that_prints_does_not_spoil_the_json_and_local_mode_needs_no_fleet(fleet):
    fleet.role([{"name": "a", "handler": "handlers.py:f"}], handlers="print('hello')\ndef f(ctx): pass")
    result = await fleet.cli("doctor", "--json", env={"ROLEBOX_DISPATCH_REDIS_URL": ""})
    assert (result.returncode, json.loads(result.stdout)["ok"]) == (0, True)


async def test_each_fault_of_a_role_is_listed(fleet, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (fleet.folder / "leaves.py").write_text("raise SystemExit(0)")
    fleet.role(
        [
            {"name": "missing", "handler": "tests.support.handlers:nothing", "skills": ["x"]},
            {"name": "leaves", "handler": "leaves.py:f"},
            {"name": "absent", "command": ["no-such-program"]},
            {"name": "present", "command": [sys.executable]},
            {"name": "direct", "command": [sys.executable], "gateway": False},
        ],
        top={
            "onStartup": "nowhere.py:startup",
            "models": {"defualt": {"maxConcurrent": 2}},
            "mcp": {
                "good": {"command": [sys.executable, str(ROOT / "tests/support/docs_server.py")]},
                "bad": {"command": [sys.executable, "-c", "pass"]},
            },
        },
        workerProvider="openai",
    )
    assert_lines(
        await findings(fleet, "role"),
        ("warning", "passed over: missing.skills"),
        ("warning", "set both workerProvider and workerModel"),
        ("warning", "nothing uses models.defualt"),
        ("problem", "cannot load the hook nowhere.py:startup"),
        ("problem", "missing: cannot load the handler"),
        ("problem", "exits as it is imported"),
        ("problem", "no-such-program"),
        ("warning", "present: the gateway has no provider"),
        ("warning", "direct has `gateway: false`, so no budget binds"),
        ("problem", "'bad' did not start"),
    )


async def test_a_coding_program_without_its_key_is_a_problem_that_names_the_key(fleet, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", install_stand_ins(tmp_path / "bin"))
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    fleet.role([{"name": "coder", "program": "claude-code", "model": "anthropic/claude-sonnet-4-6", "sandbox": False}])
    assert_lines(await findings(fleet, "role"), ("problem", "set ANTHROPIC_API_KEY"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key")
    assert await findings(fleet, "role") == []


async def test_each_model_is_checked_for_its_key_its_price_and_its_server(fleet, monkeypatch):
    monkeypatch.setenv("LOCAL_KEY", "sk-secret")
    free = {"price": {"input": 0, "output": 0}, "apiKeyEnv": "LOCAL_KEY"}
    with answering(200) as good, answering(401) as refusing, answering(404) as terse:
        models = {
            "anthropic/good": free | {"baseUrl": good.url},
            "b/refusing": free | {"baseUrl": refusing.url},
            "c/down": free | {"baseUrl": f"http://127.0.0.1:{free_port()}/v1"},
            "d/keyless": {"baseUrl": good.url, "apiKeyEnv": "UNSET_KEY"},
            "e/unpriced": {"baseUrl": good.url},
            "f/terse": free | {"baseUrl": terse.url},
        }
        subagents = [{"name": key[0], "model": key} for key in models]
        fleet.role(subagents, top={"models": models, "model": "gpt-4"}, maxCostPerRequest=1)
        lines = await findings(fleet, "provider")
    assert_lines(
        lines,
        ("problem", "b/refusing refuses the API key: check LOCAL_KEY"),
        ("problem", "c/down does not answer"),
        ("problem", "set UNSET_KEY"),
        ("problem", "e/unpriced has no known price"),
        ("warning", "only `dispatcher ask` needs this model"),
    )
    assert good.seen == [("/v1/models", "Bearer sk-secret")]
    assert "sk-secret" not in str(lines)


async def test_a_public_provider_is_contacted_only_when_that_is_asked_for(fleet, monkeypatch):
    fleet.role([{"name": "a", "model": "openai/gpt-4o"}])
    with answering(401) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
        assert (await findings(fleet, "provider"), provider.seen) == ([], [])
        assert_lines(await findings(fleet, "provider", online=True), ("problem", "refuses the API key"))


@pytest.mark.parametrize("key", ["google/gemini-3.8-flash", "mistral/mistral-large-latest", "groq/qwen3-32b"])
async def test_each_sdk_is_asked_for_its_models_in_its_own_way(fleet, monkeypatch, key):
    fleet.role([{"name": "a", "model": key}])
    with answering(401) as provider:
        monkeypatch.setenv(f"{key.partition('/')[0].upper()}_BASE_URL", provider.url)
        monkeypatch.setenv(f"{key.partition('/')[0].upper()}_API_KEY", "wrong")
        assert_lines(await findings(fleet, "provider", online=True), ("problem", "refuses the API key"))


async def test_an_agents_settings_and_functions_are_checked(fleet, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key")
    fleet.role([{"name": "a", "model": "openai/gpt-5", "temperature": 0, "pythonTools": ["gone.py:f"]}])
    assert_lines(await findings(fleet, "provider"), ("problem", "takes no temperature"))
    assert_lines(await findings(fleet, "role"), ("problem", "cannot load the tool gone.py:f"))


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("CONFIG SET maxmemory 1gb", []),
        ("CONFIG SET appendonly no", [("warning", "set appendonly to yes")]),
        ("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru", [("problem", "workers refuse to start")]),
        ("CONFIG SET maxmemory-policy allkeys-lru", [("warning", "if maxmemory were set")]),
        ("CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru", [("warning", "rate limits")]),
        ("CONFIG SET maxmemory 100kb", [("problem", "raise maxmemory")]),
        ("ACL SETUSER default -info", [("warning", "may not run INFO")]),
    ],
)
async def test_a_server_that_could_lose_or_refuse_tasks_is_reported(tmp_path, command, wanted):
    with RedisServer("--appendonly", "yes") as server:
        async with Fleet(server, tmp_path) as fleet:
            fleet.check_for_leaks = False  # some of these servers take no write
            await fleet.publish()
            server.redis.execute_command(*command.split())
            assert_lines(await findings(fleet, "redis"), *wanted)


async def test_a_replica_is_reported(fleet):
    await fleet.publish()
    fleet.redis.replicaof("127.0.0.1", free_port())
    assert any("it is a replica" in line for line in await findings(fleet, "redis"))
    fleet.redis.replicaof("no", "one")


async def test_a_server_that_cannot_write_to_its_disk_is_reported(fleet):
    await fleet.publish()
    (fleet.server.folder / "dump.rdb").mkdir()
    fleet.redis.bgsave()
    await eventually(lambda: fleet.redis.info()["rdb_last_bgsave_status"] == "err")
    assert_lines(await findings(fleet, "redis"), ("problem", "last write to disk failed"))


async def test_a_denied_tool_that_no_worker_has_is_reported(fleet):
    fleet.role(deniedTools=["READ", "r*d", "Raed"], leaseMs=600_000)
    await fleet.publish()
    await fleet.store.workers.heartbeat("w", about=json.dumps({"tools": ["Read"]}))
    assert "no worker has: Raed ->" in (await findings(fleet, "fleet"))[-1]


async def test_missing_processes_a_changed_role_and_live_overrides_are_reported(fleet):
    assert_lines(await findings(fleet, "fleet"), ("problem", "has no settings"))
    fleet.role(maxConcurrent=4)
    await fleet.publish()
    await fleet.client.set_config({"maxConcurrent": 9})
    fleet.role(maxConcurrent=4, maxSteps=5)
    assert_lines(
        await findings(fleet, "fleet"),
        ("problem", "start `dispatcher worker`"),
        ("warning", "start `dispatcher sweeper`"),
        ("warning", "maxSteps: 200 -> 5"),
        ("warning", "maxConcurrent is 9 (live), overriding 4"),
    )
    assert (await fleet.cli("doctor")).returncode == 1


async def test_a_leaked_slot_is_reported_and_left_for_the_sweeper(fleet):
    await fleet.publish()
    await fleet.client.dispatch("echo", "a", parent="p")
    fleet.redis.sadd("dispatch:slots:default", "ghost")
    assert any("ghost" in line and line.startswith("problem") for line in await findings(fleet, "fleet"))
    assert fleet.redis.srem("dispatch:slots:default", "ghost") == 1


async def health(fleet, *arguments):
    result = await fleet.cli("health", "--timeout", "60", *arguments)
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
    return result.returncode


async def test_health_follows_each_process_and_reads_no_role(fleet):
    assert await health(fleet) == 1
    worker = await fleet.worker()
    (fleet.folder / "role.yaml").unlink()
    assert [await health(fleet, *part) for part in (["worker"], ["sweeper"])] == [0, 1]

    await worker.kill()
    fleet.advance(10_001)
    await sweeping(fleet)
    assert [await health(fleet, part) for part in ("worker", "sweeper")] == [1, 0]


async def test_processes_on_another_host_do_not_make_this_one_healthy(fleet):
    fleet.role(leaseMs=600_000)
    await fleet.publish()
    await fleet.store.workers.heartbeat("far", about=json.dumps({"host": "elsewhere"}))
    await fleet.store.workers.heartbeat(None, about="elsewhere")
    assert [await health(fleet, *part) for part in ([], ["worker"], ["sweeper"])] == [0, 1, 1]


async def test_the_web_process_is_healthy_while_it_serves_and_its_token_is_not_needed_to_tell(fleet):
    port = free_port()
    web = await fleet.spawn("serve", "--port", port, env={"ROLEBOX_WEB_TOKEN": "a-long-enough-token-for-a-test"})
    await web.logged("serving")
    assert await health(fleet, "web", "--port", port) == 0
    await web.kill()
    with answering(500) as broken:
        assert [await health(fleet, "web", "--port", each) for each in (port, broken.server_port)] == [1, 1]


async def test_health_gives_up_on_a_server_that_never_answers(fleet):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        result = await fleet.cli("health", "--timeout", "0.2", "--redis-url", url, "--json")
    assert (result.returncode, json.loads(result.stdout)) == (1, {"ok": False, "detail": "no answer in 0.2 s"})
