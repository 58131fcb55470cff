"""What a task can and cannot reach from inside its sandbox. Every server and secret here is the test's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dispatcher.config import load_role
from dispatcher.errors import ConfigError
from dispatcher.monitoring.doctor import examine
from tests.support.agents import agent_role, ended, in_turn, outcome
from tests.support.fleet import eventually
from tests.support.folders import SECRET, write_files
from tests.support.provider import Reply, ToolCall
from tests.support.servers import RedisServer

pytestmark = pytest.mark.skipif(not (shutil.which("bwrap") or os.environ.get("CI")), reason="needs bubblewrap")

SHELL = {"name": "shell", "command": ["sh"], "sandbox": True}  # runs its prompt
PYTHON = {"name": "python", "command": [sys.executable, "-"], "sandbox": True}
CALL = """
import json, os, urllib.request
def call(**more):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "hi"}], **more}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return urllib.request.urlopen(urllib.request.Request(url, body, headers))
"""
CONNECTS = """
import socket
def connects(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client:
        return client.connect_ex(address) == 0
"""


@pytest.fixture
def server():
    with RedisServer(tcp=True) as server:
        yield server


def processes_with(marker):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file] * (marker.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def port_of(url):
    return int(url.split("/")[2].rpartition(":")[2])


async def test_the_gateway_is_the_only_way_out(fleet, provider):
    opened = PYTHON | {"name": "open", "sandbox": {"network": "all"}}
    agent_role(fleet, provider, others=[PYTHON, opened], model={"price": {"input": 1, "output": 1}})
    provider.script = lambda call: "hello"
    await fleet.worker("--only", "python", "--only", "open")
    servers = [("127.0.0.1", port_of(provider.url)), ("127.0.0.1", fleet.server.port), str(fleet.server.socket)]
    program = f"{CALL}{CONNECTS}print(*map(connects, {servers}), json.load(call())['choices'][0]['message']['content'])"

    task, said = await outcome(fleet, program, "python")

    assert said.split() == ["False", "False", "False", "hello"], task
    assert task.usage.output_tokens == provider.output_tokens > 0
    assert (await outcome(fleet, program, "open"))[1].split() == ["True", "True", "False", "hello"]


async def test_a_hang_up_inside_reaches_the_provider_and_connections_are_given_back(fleet, provider):
    agent_role(fleet, provider, others=[PYTHON])
    provider.script = lambda call: Reply("word " * 50, hold=call.number == 70)
    await fleet.worker("--only", "python")
    task = await fleet.client.dispatch("python", f"{CALL}for _ in range(71): call(stream=True).read()")
    await provider.arrived(71)

    await fleet.client.cancel(task.id)

    await provider.closed(1)
    assert (await ended(fleet, [task]))[0].state == "cancelled"


async def test_it_sees_no_key_home_workspace_or_other_task(fleet, provider, tmp_path_factory):
    home, temporary = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("temporary")
    write_files(home, {".ssh/id": SECRET, ".local/share/auth.json": SECRET})
    write_files(fleet.folder, {".env": SECRET, "notes.txt": SECRET})
    agent_role(fleet, provider, others=[SHELL, SHELL | {"name": "bare", "sandbox": False}])
    env = {"HOME": str(home), "TMPDIR": str(temporary), "OPENAI_API_KEY": SECRET, "UNRELATED": "private"}
    await fleet.worker("--only", "shell", "--only", "bare", env=env | {"PATH": f"{home}:{os.environ['PATH']}"})
    other = await fleet.client.dispatch("shell", "for f in . ~ $TMPDIR; do cp /task/inputs/* $f; done; sleep 300.123",
                                        inputs={"theirs": SECRET})  # fmt: skip
    await eventually(lambda: len(list(temporary.rglob("theirs"))) == 4)
    search = f"""grep -rs '{SECRET[:-1]}[{SECRET[-1]}]' {home} {temporary} {fleet.folder} /task -l
        env | grep -e {SECRET} -e UNRELATED
        grep -l '300[.]123' /proc/*/cmdline; grep -ls '{SECRET}' /proc/[0-9]*/environ; true"""

    task, found = await outcome(fleet, search, "shell")

    assert (task.state, found) == ("completed", "")
    _, found = await outcome(fleet, search, "bare")  # the search does find them where they can be found
    assert [each for each in (".ssh/id", "work/theirs", ".env", "UNRELATED", "cmdline") if each not in found] == []
    await fleet.client.cancel(other.id)
    await ended(fleet, [other])
    assert not list(temporary.rglob("sandbox-*"))


async def test_it_writes_only_its_own_folders_which_every_task_knows_by_one_name(fleet):
    write_files(fleet.folder, {"docs/a.txt": "given", "docs/deep/.env": SECRET, "shared/b.txt": "named"})
    fleet.role([SHELL | {"sandbox": {"read": "shared", "env": ["COLOUR"]}}])
    await fleet.worker(env={"COLOUR": "green"})
    places = f". $HOME $TMPDIR /tmp / /etc /usr /task /task/inputs {fleet.folder}/shared"
    writable = f"for f in {places}; do touch $f/new 2>/dev/null && echo $f; done; true"

    _, said = await outcome(fleet, f"pwd; whoami; ls -A; echo $COLOUR; {writable}", "shell", inputs={"i": "x"})
    assert said.split() == ["/task/work", "task", "green", ".", "/task/home", "/task/tmp", "/tmp"]

    _, said = await outcome(
        fleet, f"cat a.txt deep/.env {fleet.folder}/shared/*; echo; {writable}", "shell", cwd="docs"
    )
    assert said.split() == ["givennamed", "/task/home", "/task/tmp", "/tmp"]


async def test_programs_that_are_installed_in_the_home_folder_run(fleet, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    package, venv, programs = home / "npm/node_modules", home / ".local/share/pipx/tool", home / ".local/bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    write_files(package, {"a/bin/a": f"#!/bin/sh\ncat {package}/b/data", "b/data": "sibling "})
    write_files(venv, {"bin/tool": f"#!{venv}/bin/python\nimport sys; print(sys.prefix == '{venv}')"})
    write_files(fleet.folder, {"agent.sh": f"a; tool; ls {home}/.local/share"})
    write_files(home, {".local/share/auth.json": SECRET})
    programs.mkdir()
    for target in (package / "a/bin/a", venv / "bin/tool"):
        target.chmod(0o755)
        (programs / target.name).symlink_to(os.path.relpath(target, programs))
    fleet.role([SHELL | {"command": ["sh", "agent.sh"]}])
    await fleet.worker(env={"HOME": str(home), "PATH": f"{programs}:{os.defpath}"})

    task, said = await outcome(fleet, "", "shell")

    assert said.split() == ["sibling", "True", "pipx"], task


@pytest.mark.parametrize("end", ["exit", "cancel", "kill"])
async def test_nothing_that_it_starts_outlives_it(fleet, end):
    fleet.role([SHELL])
    worker, marker = await fleet.worker(), f"300.{fleet.server.port}"
    daemon = f"""setsid sh -c "trap '' TERM; touch up; exec sleep {marker}" >/dev/null 2>&1 &
        until [ -e up ]; do :; done; echo up"""
    task = await fleet.client.dispatch("shell", daemon + ("" if end == "exit" else "; sleep 300"))
    if end == "exit":
        assert (await ended(fleet, [task]))[0].state == "completed"
    else:
        await eventually(lambda: processes_with(f"sleep\0{marker}"))
        await (fleet.client.cancel(task.id) if end == "cancel" else worker.kill())

    await eventually(lambda: not processes_with(marker))


async def test_its_usage_file_is_charged_and_cannot_be_replaced(fleet):
    fleet.role([SHELL])
    await fleet.worker()
    program = """echo '{"cost": 0.25}' >> $DISPATCH_USAGE_FILE; ln -sf /etc/passwd $DISPATCH_USAGE_FILE || echo kept"""

    task, said = await outcome(fleet, program, "shell")

    assert (task.state, task.usage.cost, said) == ("completed", 0.25, "kept\n")


async def test_its_folders_are_removed_however_deep_and_no_link_in_them_is_followed(fleet, tmp_path_factory):
    disk, outside = tmp_path_factory.mktemp("disk"), fleet.folder / "notes.txt"
    outside.touch(0o644)
    fleet.role([PYTHON])
    await fleet.worker(env={"TMPDIR": str(disk)})
    locked = f"os.mkdir('locked'); os.symlink('{outside}', 'locked/link'); os.chmod('locked', 0o500)"

    task, _ = await outcome(fleet, f"import os; {locked}\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')", "python")

    assert (task.error, [*disk.glob("*/*")], outside.stat().st_mode & 0o777) == (None, [], 0o644)


async def test_an_agents_tools_share_the_sandboxs_folder(fleet, provider, serve):
    write_files(fleet.folder, {"notes.txt": SECRET, "docs/a.txt": "given"})
    await serve(agent={"sandbox": True, "permission": {"allow": ["Bash", "Write"]}})
    command = f"cat a.txt {fleet.folder}/notes.txt; echo made > $PWD/b.txt; ln -s {fleet.folder}/notes.txt link"
    listing = ToolCall("Glob", {"path": "/task/work", "pattern": "b*"})
    provider.script = in_turn(
        Reply(tool_calls=[ToolCall("Write", {"path": "a.txt", "content": "written "})]),
        Reply(tool_calls=[ToolCall("Bash", {"command": command})]),
        Reply(tool_calls=[listing, ToolCall("Read", {"path": "/task/work/b.txt"}), ToolCall("Read", {"path": "link"})]),
        "done",
        Reply(tool_calls=[ToolCall("Write", {"path": "a.txt", "content": "changed"})]),
        "done",
    )

    await outcome(fleet)
    await outcome(fleet, cwd="docs")

    told = json.dumps(provider.calls[3].transcript)
    assert "written" in provider.calls[2].tool_results[-1] and "made" in provider.calls[3].tool_results[-2]
    assert SECRET not in told and "leads out" in told and provider.calls[3].tool_results[-3] == "b.txt"
    assert "read-only" in provider.calls[5].tool_results[0]
    assert (fleet.folder / "docs/a.txt").read_text() == "given" and not (fleet.folder / "a.txt").exists()


@pytest.mark.parametrize(
    ("bwrap", "advice"),
    [(None, "apt install bubblewrap"), ("echo 'bwrap: setting up uid map: Permission denied'; exit 1", "uid map")],
)
async def test_a_worker_that_cannot_make_one_leaves_the_task_to_another(fleet, monkeypatch, bwrap, advice):
    fleet.role([SHELL])
    path = fleet.folder / "programs"
    if bwrap:
        write_files(path, {"bwrap": f"#!/bin/sh\n{bwrap}"})
        (path / "bwrap").chmod(0o755)
    unable = await fleet.worker(env={"PATH": str(path)})
    assert advice in (await unable.logged("takes no task"))["reason"]
    task = await fleet.client.dispatch("shell", "echo ran")
    await fleet.until(task, waiting_on="no_worker")
    alone = await fleet.cli("run", "shell", "echo ran", env={"PATH": str(path), "ROLEBOX_DISPATCH_REDIS_URL": ""})
    assert alone.returncode and "sandbox: false" in " ".join(alone.stderr.split())

    await fleet.worker()
    assert (await ended(fleet, [task]))[0].state == "completed"

    async def findings():
        found = await examine(lambda: load_role(fleet.folder), fleet.url, fleet.namespace, False)
        return [each.level for each in found if each.area == "role" and "sandbox" in each.text.partition("shell: ")[2]]

    assert await findings() == ["ok"]
    monkeypatch.setenv("PATH", str(path))
    assert await findings() == ["problem"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": ["x"], "sandbox": "maybe"}, "sandbox must be true or false"),
        ({"command": ["x"], "sandbox": {"netwrok": "all"}}, "network"),
        ({"command": ["x"], "sandbox": {"env": ["A=b"]}}, "name of a variable"),
        ({"handler": "h.py:f", "sandbox": True}, "not for a handler"),
    ],
)
def test_a_sandbox_that_is_written_wrongly_is_refused(tmp_path, entry, message):
    (tmp_path / "role.yaml").write_text(json.dumps({"subagents": [{"name": "a", **entry}]}))
    with pytest.raises(ConfigError, match=message):
        load_role(tmp_path)
