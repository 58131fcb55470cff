import pytest

from dispatcher.limits import MAX_PROMPT_BYTES
from tests.support.servers import free_port

AGENT = [{"name": "writer", "prompt": "Write."}]
LOCAL = {"ROLEBOX_DISPATCH_REDIS_URL": ""}


def assert_refused(done, *words):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert all(word in line for word in words), line


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["submit", "ecko", "x"], "", ["unknown subagent", "echo"]),
        (["run", "echo", "-"], "é" * (MAX_PROMPT_BYTES // 2 + 1), ["prompt is over the limit", "--input"]),
        (["submit", "echo", "x", "--schema", "absent\x1b[2J.json"], "", ["absent"]),
        (["submit", "echo", "x", "--schema", "-"], "type: nonsense", ["schema"]),
        (["submit", "echo", "x", "--priority", "soon"], "", ["--priority", "integer"]),
        (["submit", "echo", "caf\udce9"], "", ["prompt is not UTF-8"]),
        (["wait", "absent"], "", ["unknown or expired"]),
        (["budget", "p", "--cost", "nan"], "", ["cost"]),
        (["cancel"], "", ["--parent"]),
    ],
    ids=["subagent", "prompt size", "file", "schema", "option", "prompt bytes", "id", "budget", "nothing to cancel"],
)
async def test_bad_input_gets_one_line_and_stores_nothing(fleet, arguments, stdin, words):
    await fleet.publish()
    before = set(fleet.redis.keys())
    done = await fleet.cli(*arguments, stdin=stdin)
    assert_refused(done, *words)
    assert "\x1b" not in done.stderr
    assert set(fleet.redis.keys()) == before


async def test_an_empty_parent_is_refused_since_a_new_request_would_escape_the_budget(fleet):
    fleet.role(top={"model": "test/dear"})
    await fleet.publish()
    for command in (["submit", "echo", "x"], ["run", "echo", "x"], ["ask", "x"], ["mcp"]):
        done = await fleet.cli(*command, "--parent", "")
        assert (done.returncode, "error: parent must be" in done.stderr) == (2, True), done.stderr
    assert await fleet.client.tasks() == []


async def test_a_bad_setting_is_named_and_nothing_is_published(fleet):
    fleet.role(maxConcurent=3)
    assert_refused(await fleet.cli("worker"), "role.yaml", "maxConcurent", "maxConcurrent")
    fleet.role()
    variable = "ROLEBOX_DISPATCH_MAX_QUEUE_DEPTH"
    assert_refused(await fleet.cli("run", "echo", "x", env={variable: "many", **LOCAL}), variable)
    assert fleet.redis.keys() == []


async def test_an_unreachable_redis_is_named_without_its_password(fleet):
    address = f"127.0.0.1:{free_port()}"
    for arguments in (["run", "echo", "x"], ["worker"]):
        done = await fleet.cli(*arguments, "--redis-url", f"redis://:hunter2@{address}")
        assert_refused(done, "cannot reach Redis", address)
        assert "hunter2" not in done.stderr
    assert fleet.redis.keys() == []


async def test_a_missing_api_key_stops_a_local_run_before_it_submits(fleet):
    fleet.role(AGENT, top={"model": "anthropic/claude-sonnet-4-6"})
    assert_refused(await fleet.cli("run", "writer", "x", env=LOCAL), "ANTHROPIC_API_KEY")
    assert [path.name for path in fleet.folder.iterdir()] == ["role.yaml"]


async def test_a_model_option_that_a_running_fleet_would_ignore_is_refused(fleet):
    fleet.role(AGENT, top={"model": "test/dear"})
    await fleet.publish()
    await fleet.client.create_team("desk", members={"ada": "writer"})
    for command in (["run", "writer"], ["submit", "writer"], ["team", "assign", "desk"]):
        assert_refused(await fleet.cli(*command, "x", "--model", "test/cheap"), "test/dear", "--model")
    assert await fleet.client.tasks() == []
    assert (await fleet.cli("submit", "writer", "x", "--model", "test/dear")).returncode == 0


async def test_the_model_option_limits_a_command_that_would_act_on_every_model(fleet):
    subagents = [{"name": name, "handler": "handlers.py:fail", "model": f"m/{name}"} for name in "ab"]
    fleet.role(subagents, handlers="def fail(ctx): raise KeyError")
    await fleet.worker()
    a, b = [await fleet.client.wait(await fleet.client.dispatch(name, "x")) for name in "ab"]

    async def on_a(*command):
        return (await fleet.cli(*command, "--model", "m/a")).stdout

    async def paused():
        return {pool.model for pool in (await fleet.client.status()).pools if pool.paused}

    for listed in (await on_a("tasks"), await on_a("failures")):
        assert a.id in listed and b.id not in listed
    await on_a("pause")
    assert await paused() == {"m/a"}
    await fleet.client.pause("m/b")
    await on_a("resume")
    assert await paused() == {"m/b"}
    await on_a("retry", "--code", "exception")
    assert [bool((await fleet.client.get(task)).retried_as) for task in (a, b)] == [True, False]


async def test_init_overwrites_nothing(fleet):
    (fleet.folder / "role.yaml").unlink()
    (fleet.folder / "handlers.py").write_text("mine")
    assert_refused(await fleet.cli("init"), "handlers.py exists")
    assert {path.name: path.read_text() for path in fleet.folder.iterdir()} == {"handlers.py": "mine"}
