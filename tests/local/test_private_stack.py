import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
import textwrap
from socket import SO_PEERCRED, SOL_SOCKET
from subprocess import PIPE

import pytest
import redis

from dispatcher import ConfigError, Dispatcher
from dispatcher.local.stack import find_server
from tests.support.fleet import STOCK, eventually
from tests.support.servers import RedisServer

OWN = [{"name": "own", "handler": "handlers.py:own"}]


async def script(solo, text, env=None):
    (solo.folder / "script.py").write_text(textwrap.dedent(text))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "script.py", cwd=solo.folder, env=solo.env | (env or {}), stdout=PIPE, stderr=PIPE
    )
    out, err = await process.communicate()
    return out.decode(), err.decode()


def test_a_worker_with_no_agent_loads_no_model_library_to_list_its_tools():
    code = "import sys, workers.process.pool, workers.tools.toolbox; sys.exit('pydantic_ai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, env={})


async def test_two_commands_at_once_in_a_deep_folder_each_get_a_private_stack(solo):
    deep = solo.folder.joinpath(*["a deep 文件夹 %41?"] * 12)
    deep.mkdir(parents=True)
    (solo.folder / "role.yaml").rename(deep / "role.yaml")
    solo.folder = deep
    runs = asyncio.gather(solo.cli("run", "hold", "a"), solo.cli("run", "hold", "b", env={"TMPDIR": str(deep)}))
    assert {await solo.told("started"), await solo.told("started")} == {"a", "b"}
    (socket,) = solo.temporary.glob("*/redis.sock")
    assert (stat.S_IMODE(socket.parent.stat().st_mode), stat.S_IMODE(socket.stat().st_mode)) == (0o700, 0o600)
    async with Dispatcher(f"unix://{socket}") as client:
        assert [task.prompt for task in await client.tasks()] == ["a"]
        assert int((await client._store.server_info())["tcp_port"]) == 0
    solo.open("a", "b")
    assert [done.stdout for done in await runs] == ["a\n", "b\n"]
    assert os.listdir(deep) == ["role.yaml"]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGKILL, -signal.SIGKILL)]
)
async def test_a_signal_leaves_no_process_behind_not_even_a_handlers_own(solo, number, status):
    handlers = """
        import subprocess, time
        from tests.support.gates import tell
        def own(ctx):
            subprocess.Popen(["sleep", "600"])
            tell("started")
            while True:
                ctx.progress()
                time.sleep(0.01)
    """
    solo.role(OWN, handlers=handlers)
    command = await solo.spawn("run", "own", "x")
    await solo.told("started")
    command.signal(number)
    assert await asyncio.wait_for(command.exited(), 30) == status
    assert command.logs == []


async def test_ctrl_c_ends_a_stack_whose_worker_hangs_as_it_starts(solo):
    solo.role(OWN, handlers="from tests.support.gates import *\ntell('importing')\nwait_at('never')")
    command = await solo.spawn("run", "own", "x")
    await solo.told("importing")
    command.signal(signal.SIGINT)
    assert await asyncio.wait_for(command.exited(), 30) == 130


async def test_a_worker_that_crashes_is_replaced_and_what_handlers_print_stays_off_stdout(solo):
    handlers = """
        import os
        def own(ctx):
            print("chatter", flush=True)
            if ctx.attempt == 1:
                os._exit(9)
            return f"attempt {ctx.attempt}"
    """
    solo.role(OWN, handlers=handlers, leaseMs=2000)
    done = await solo.cli("run", "own", "x")
    assert (done.returncode, done.stdout) == (0, "attempt 2\n")
    assert done.stderr.count("chatter") == 2
    assert "died, and is starting again" in done.stderr


@pytest.mark.parametrize("is_real", [True, False])
async def test_a_server_that_is_killed_comes_back_with_its_tasks(solo, no_server, is_real):
    run = asyncio.create_task(solo.cli("run", "hold", "a", env={} if is_real else no_server))
    await solo.told("started")
    (socket,) = solo.temporary.glob("*/redis.sock")
    with redis.Redis(unix_socket_path=str(socket), single_connection_client=True) as client:
        peer = client.connection._sock.getsockopt(SOL_SOCKET, SO_PEERCRED, 12)
    os.kill(int.from_bytes(peer[:4], sys.byteorder), signal.SIGKILL)
    solo.open("a")
    assert (await run).stdout == "a\n"


async def test_a_worker_that_cannot_start_is_one_error_however_many_there_are(tmp_path, capfd):
    (tmp_path / "role.yaml").write_text(json.dumps({"name": "r", "subagents": OWN}))
    (tmp_path / "handlers.py").write_text("import no_such_module")
    with pytest.raises(ConfigError, match=r"cannot load the handler handlers\.py:own: .*no_such_module"):
        async with Dispatcher.local(tmp_path, workers=2):
            pass
    assert capfd.readouterr() == ("", "")


async def test_a_server_that_is_too_old_is_passed_over_and_one_that_fails_is_reported(solo):
    program = solo.folder / "redis-server"
    for version, status, line in ((6, 0, ""), (7, 2, "error: the local Redis server exited with status 3")):
        program.write_text(f"#!/bin/sh\n[ $1 = --version ] && echo Redis server v={version}.2.0\nexit 3")
        program.chmod(0o755)
        done = await solo.cli("run", "echo", "x", env={"PATH": str(solo.folder)})
        assert done.returncode == status
        assert done.stderr.startswith(line)


async def test_a_script_that_has_imported_its_own_workers_module_gets_a_stack(solo, no_server):
    (solo.folder / "workers.py").write_text("MINE = 'mine'\ndef shout(ctx): return ctx.prompt.upper()")
    solo.role([{"name": "shout", "handler": "workers.py:shout"}])
    text = """
        import sys, workers
        from dispatcher import SyncDispatcher
        with SyncDispatcher.local("role.yaml") as d:
            print(d.run("shout", "hi", parent="p"), sys.modules["workers"].MINE)
    """
    env = {"PYTHONPATH": str(solo.folder), **no_server}
    assert await script(solo, text, env) == ("HI mine\n", "")


async def test_a_script_that_is_its_own_handler_file_cannot_start_stacks_without_end(solo):
    solo.role([*STOCK, {"name": "own", "handler": "script.py:own"}])
    text = """
        from dispatcher import SyncDispatcher
        def own(ctx): return "x"
        with SyncDispatcher.local("role.yaml"): pass
    """
    _, err = await script(solo, text)
    assert 'if __name__ == "__main__"' in err.splitlines()[-1]


def test_valkey_will_do_for_a_server(tmp_path, monkeypatch):
    program = tmp_path / "valkey-server"
    program.write_text("#!/bin/sh\necho Valkey server v=9.1.0")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_server() == str(program)


@pytest.fixture(scope="module")
def fake():
    with RedisServer(fake=True) as server:
        yield server


def test_large_binary_values_errors_and_pipelines_pass_whole(fake):
    value = bytes(range(256)) * 20_000
    with redis.Redis(unix_socket_path=fake.socket) as client:
        pipeline = client.pipeline(transaction=False).set("k", value).lpop("k").evalsha("0" * 40, 0).mget("k", "none")
        stored, wrong_type, no_script, values = pipeline.execute(raise_on_error=False)
    assert (stored, values) == (True, [value, None])
    assert "WRONGTYPE" in str(wrong_type)
    assert isinstance(no_script, redis.exceptions.NoScriptError)


def test_the_stand_in_server_has_the_same_data_after_a_kill_a_torn_record_and_a_rewrite():
    script = """
        redis.call('SADD', 'set', 1, 2, 3, 4, 5, 6, 7, 8, 9)
        redis.call('SPOP', 'set', 3)
        redis.call('SPOP', 'set')
        redis.call('SPOP', 'none')
        redis.call('XADD', 'stream', 'MAXLEN', '~', 5, '*', 'star', '*')
        redis.call('INCR', 'count')
    """

    def read(client):
        return client.smembers("set"), client.xrange("stream"), client.get("count"), client.ttl("brief") > 0

    server = RedisServer(fake=True)
    file = server.folder / "data"
    server.options = [file]
    with server:
        server.redis.set("brief", 1, ex=600)
        for _ in range(2):  # the second start reads what the first has rewritten
            server.redis.eval(script, 0)
            before = read(server.redis)
            server.process.kill()
            server.process.wait()
            file.write_bytes(file.read_bytes() + b"*2\r\n*2\r\n$4\r\nincr\r\n$5\r\ncount\r\n*2\r\n$4\r\nin")
            server.start()
            assert read(server.redis) == before


@pytest.mark.parametrize("command", [("BLPOP", "list", 0), ("SUBSCRIBE", "channel")])
async def test_a_client_that_is_gone_takes_nothing_meant_for_others(fake, command):
    gone = redis.UnixDomainSocketConnection(fake.socket, client_name="gone")
    gone.send_command(*command)
    gone.disconnect()
    await eventually(lambda: "gone" not in [client.get("name") for client in fake.redis.client_list()])
    fake.redis.rpush("list", "element")
    assert fake.redis.publish("channel", "message") == 0
    assert fake.redis.lpop("list") == "element"
