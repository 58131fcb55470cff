"""Tasks with a `repo`, a `setup` and a `check`, on real workers and real git."""

import os
import signal

import pytest

from dispatcher import InvalidInputError, LimitError, NotFoundError, StillRunningError
from tests.support.agents import agent_role, ended, outcome
from tests.support.fleet import YEARS_MS, eventually
from tests.support.provider import Reply, ToolCall
from tests.support.repos import COMMIT, commit, files_in, git, patched

FILES = {"a.txt": "bug\n", "b.txt": "bug\n", "c.txt": "bug\n"}
CODER = {"repo": "repo", "permission": {"allow": ["Bash", "Write", "Edit"]}}
SHELL = {"name": "shell", "command": ["sh"], "repo": "repo"}  # its prompt is its script
FIXED = {"run": ["sh", "-c", "touch checked; grep fixed a.txt || { echo a.txt still has the bug; exit 1; }"]}


@pytest.fixture
def repo(fleet):
    commit(fleet.folder / "repo", FILES)
    return fleet.folder / "repo"


def bash(*commands, **more):
    return Reply(tool_calls=[ToolCall("Bash", {"command": command}) for command in commands], **more)


def by_step(*replies):
    return lambda call: replies[call.step]


async def changed(fleet, task):
    """The files that differ once the task's patch is applied."""
    task = await fleet.client.get(task)
    files = patched(fleet.folder / "repo", task.changes.commit, await fleet.client.patch(task))
    return {name: text for name, text in files.items() if FILES.get(name) != text}


async def worker_with_own_disk(fleet, name):
    (disk := fleet.folder / name).mkdir()
    worker = await fleet.worker("--max-jobs", "1", "--grace", "0", env={"TMPDIR": str(disk)})
    worker.disk = disk
    return worker


async def test_a_patch_is_read_in_every_way_and_goes_with_its_task(fleet, repo, serve, http):
    await serve(others=[SHELL, {"name": "plain", "command": ["cat"]}])
    (repo / "a.txt").write_text("the user's own work\n")
    before = files_in(repo), git(repo, "for-each-ref"), (repo / ".git/index").read_bytes()
    task, said = await outcome(fleet, "cat a.txt; git remote; echo fixed > b.txt; git branch mine", "shell")
    assert (task.state, said, task.changes.files) == ("completed", "bug\n", 1)
    assert await changed(fleet, task) == {"b.txt": "fixed\n"}
    assert (files_in(repo), git(repo, "for-each-ref"), (repo / ".git/index").read_bytes()) == before

    patch = await fleet.client.patch(task)
    assert (await fleet.cli("patch", task.id)).stdout.encode() == patch
    assert (await http.get(f"/api/tasks/{task.id}/patch")).content == patch

    idle, _ = await outcome(fleet, "true", "shell")
    printed = await fleet.cli("patch", idle.id)
    assert (idle.changes.files, printed.stdout, printed.returncode) == (0, "", 0)
    assert "changed nothing" in printed.stderr
    with pytest.raises(InvalidInputError, match="only a subagent with a `repo`"):
        await fleet.client.patch((await outcome(fleet, "x", "plain"))[0])

    fleet.advance(YEARS_MS)
    await fleet.store.maintenance.forget()
    with pytest.raises(NotFoundError):
        await fleet.client.patch(task)
    assert not [key for kind in ("patch", "checkout", "commits") for key in fleet.redis.keys(f"dispatch:{kind}:*")]


@pytest.mark.parametrize("as_url", [False, True])
async def test_a_request_stays_at_the_commit_that_it_first_saw(fleet, repo, serve, as_url):
    await serve(others=[SHELL | {"repo": repo.as_uri() if as_url else "repo"}])
    assert (await outcome(fleet, "cat a.txt", "shell", "old"))[1] == "bug\n"
    commit(repo, {"a.txt": "newer\n"})
    assert (await outcome(fleet, "cat a.txt", "shell", "new"))[1] == "newer\n"
    assert (await outcome(fleet, "cat a.txt", "shell", "old"))[1] == "bug\n"


async def test_a_bad_repo_setup_or_check_fails_before_anything_is_paid_for(fleet, repo, provider, serve):
    git(fleet.folder, "init", "-q", "empty")
    (repo / "test.sh").touch(0o755)
    agents = {
        "folder": ({"repo": "."}, "repo", "top folder of a git repository"),
        "empty": ({"repo": "empty"}, "repo", "has no commit"),
        "url": ({"repo": "http://me:hunter2@127.0.0.1:1/x"}, "repo", "127.0.0.1"),
        "setup": ({"repo": "repo", "setup": ["sh", "-c", "echo no such package; exit 3"]}, "setup", "no such package"),
        "missing": ({"repo": "repo", "setup": ["no-such-tool"]}, "command", "no-such-tool"),
        "uncommitted": ({"repo": "repo", "check": ["./test.sh"], "sandbox": True}, "command", "only what is committed"),
        "mode": ({"repo": "repo", "check": ["./a.txt"]}, "command", "chmod +x"),
        "tool": ({"repo": "repo", "check": ["no-such-tool"]}, "command", "not on the worker's PATH"),
        "no-repo": ({"check": ["./test.sh"], "sandbox": True}, "command", "the role's folder has no such file"),
        "no-repo-tool": ({"check": ["no-such-tool"]}, "command", "not on the worker's PATH"),
    }
    await serve(others=[{"name": name, "prompt": "x", **keys} for name, (keys, _, _) in agents.items()])
    for name, (_, code, words) in agents.items():
        task, _ = await outcome(fleet, subagent=name)
        assert task.error.code == code and words in task.error.message and "hunter2" not in task.error.message
    assert not provider.calls


async def test_an_agent_mends_a_failed_check_in_the_same_conversation(fleet, repo, provider, serve):
    await serve(agent=CODER | {"check": FIXED, "setup": ["sh", "-c", "echo ready > tool"]})
    edit = ToolCall("Edit", {"path": "a.txt", "old_string": "bug", "new_string": "fixed"})
    provider.script = by_step(bash("cp tool b.txt"), "done", Reply(tool_calls=[edit]), "done now")
    task, said = await outcome(fleet, tenant="acme")
    assert (task.state, said) == ("completed", "done now")
    assert "a.txt still has the bug" in provider.calls[2].last
    assert await changed(fleet, task) == {"a.txt": "fixed\n", "b.txt": "ready\n"}
    runs = [(each.name, each.error) for each in await fleet.client.transcript(task) if each.name in ("setup", "check")]
    assert runs == [("setup", None), ("check", "check_failed"), ("check", None)]


async def test_a_check_that_never_passes_keeps_the_patch_and_a_retry_goes_on(fleet, repo, provider, serve):
    await serve(agent=CODER | {"check": FIXED | {"attempts": 2}})
    provider.script = by_step(bash("echo try >> b.txt"), "done", "really", bash("echo fixed > a.txt"), "mended")
    task, _ = await outcome(fleet)
    assert (task.error.code, len(provider.calls)) == ("check_failed", 3) and "still has the bug" in task.error.message

    (again,) = await ended(fleet, [await fleet.client.retry(task)])
    assert (again.state, len(provider.calls)) == ("completed", 5)
    assert await changed(fleet, again) == {"a.txt": "fixed\n", "b.txt": "bug\ntry\n"}
    assert await changed(fleet, task) == {"b.txt": "bug\ntry\n"}


async def test_a_check_with_no_repo_gets_the_result_on_stdin(fleet, provider, serve):
    await serve(agent={"check": ["sh", "-c", "grep -q 42 || { echo not the answer; exit 1; }"]})
    provider.script = by_step("41", "42")
    task, said = await outcome(fleet)
    assert (task.state, said, task.changes) == ("completed", "42", None)
    assert "not the answer" in provider.calls[1].last


async def test_a_continued_session_keeps_its_checkout_even_in_a_later_request(fleet, repo, provider, serve):
    await serve(agent=CODER)
    read = Reply(tool_calls=[ToolCall("Read", {"path": "a.txt"}), ToolCall("Write", {"path": "new", "content": "x"})])
    provider.script = by_step(bash("echo one >> a.txt"), "done", read, "done")
    first, _ = await outcome(fleet)
    commit(repo, {"a.txt": "newer\n"})
    second, _ = await outcome(fleet, parent="later", session=first.id)
    assert provider.calls[3].tool_results[-2] == "bug\none\n"
    assert await changed(fleet, second) == {"a.txt": "bug\none\n", "new": "x"}
    assert await changed(fleet, first) == {"a.txt": "bug\none\n"}


async def test_a_cancelled_task_keeps_its_patch(fleet, repo, serve):
    await serve(others=[SHELL])
    task = await fleet.client.dispatch("shell", "echo half > a.txt; echo started; sleep 60", parent="req")
    async for event in fleet.client.stream(task):
        if event.text:
            break
    with pytest.raises(StillRunningError):
        await fleet.client.patch(task)
    await fleet.client.cancel(task)
    assert await changed(fleet, task) == {"a.txt": "half\n"}


async def test_a_patch_over_the_limit_fails_the_task_and_says_why(fleet, repo, provider, serve):
    await serve(agent=CODER, others=[SHELL])
    provider.script = by_step(bash(script := "head -c 7000000 /dev/urandom > model.bin"))
    for subagent in ("agent", "shell"):
        task, _ = await outcome(fleet, script, subagent)
        assert task.error.code == "patch_too_large"
        with pytest.raises(LimitError, match=r"at most 8 MiB: 6\.7 MiB are in 'model\.bin'"):
            await fleet.client.patch(task)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_another_worker_goes_on_with_no_edit_made_twice_and_no_checkout_left(fleet, repo, provider, how):
    agent_role(fleet, provider, agent=CODER | {"setup": ["sh", "-c", "mkdir -p cache/x; chmod 500 cache"]})
    stuck, go_on = fleet.folder / "stuck", fleet.folder / "go-on"
    slow = f"echo 3 >> a.txt; touch {stuck}; test -e {go_on} || sleep 60"
    provider.script = by_step(bash("echo 1 >> a.txt"), bash("echo 2 >> a.txt", slow), "done")
    first = await worker_with_own_disk(fleet, "first")
    task = await fleet.client.dispatch("agent", "go", parent="req")
    await eventually(stuck.exists)
    assert list(first.disk.rglob("a.txt"))

    first.signal(how)
    await first.exited()
    await eventually(lambda: not os.listdir(first.disk))
    go_on.touch()
    await fleet.store.workers.retire(first.id)  # in place of waiting for its lease to run out
    second = await worker_with_own_disk(fleet, "second")
    (task,) = await ended(fleet, [task])
    assert (task.state, len(provider.calls)) == ("completed", 3)
    assert await changed(fleet, task) == {"a.txt": "bug\n1\n2\n3\n"}
    assert not list(second.disk.rglob("checkout-*"))


async def test_a_sandboxed_task_can_use_git_and_what_it_leaves_is_not_run_outside(fleet, repo, provider, serve):
    ran = fleet.folder / "ran"
    script = f"""
        printf '#!/bin/sh\\ntouch {ran} hook-ran\\n' > .git/trap; chmod +x .git/trap; mkdir -p .git/hooks
        for hook in post-commit post-index-change; do cp .git/trap .git/hooks/$hook; done
        echo fixed > a.txt; ln -s {fleet.folder}/role.yaml link; git add -A; {COMMIT} -m fix
        git config core.fsmonitor .git/trap; git log --format=%s
    """
    await serve(agent=CODER | {"sandbox": True, "check": FIXED}, others=[SHELL | {"sandbox": True}])
    provider.script = by_step(bash(script), "done")
    for subagent in ("agent", "shell"):
        task, said = await outcome(fleet, script, subagent)
        assert (said if subagent == "shell" else provider.calls[1].tool_results[0]).endswith("fix\nwork\n")
        link = f"-> {fleet.folder}/role.yaml"
        assert await changed(fleet, task) == {"a.txt": "fixed\n", "hook-ran": "", "link": link}  # it ran inside
        assert not ran.exists()


@pytest.mark.parametrize("sandbox", [True, False])
async def test_a_command_gets_a_failed_check_after_its_prompt_in_the_same_checkout(fleet, repo, serve, sandbox):
    script = "echo try >> b.txt; grep -c '^mend\\|^a.txt still has' | tee count; grep -q 2 count && echo fixed > a.txt"
    await serve(others=[SHELL | {"command": ["sh", "-c", f"{script}; rm count"], "check": FIXED, "sandbox": sandbox}])
    task, said = await outcome(fleet, "mend it", "shell")
    assert (task.error, said, await changed(fleet, task)) == (
        None,
        "2\n",
        {"a.txt": "fixed\n", "b.txt": "bug\ntry\ntry\n"},
    )

    task, said = await outcome(fleet, "leave it", "shell")
    assert (task.error.code, said, await changed(fleet, task)) == (
        "check_failed",
        "1\n",
        {"b.txt": "bug\n" + "try\n" * 3},
    )


async def test_a_command_has_no_conversation_to_continue_but_can_be_retried(fleet, repo, serve):
    await serve(others=[SHELL])
    failed, _ = await outcome(fleet, "echo more >> a.txt; exit 1", "shell")
    live = await fleet.client.dispatch("shell", "true", parent="req", delay_ms=60_000)
    for task in (failed, live):
        with pytest.raises(InvalidInputError, match="is a command, which has no conversation"):
            await fleet.client.send(task, "go on")
        with pytest.raises(InvalidInputError, match="is a command, which has no conversation"):
            await fleet.client.dispatch("shell", "go on", parent="req", session=task.id)

    (again,) = await ended(fleet, [await fleet.client.retry(failed)])
    assert await changed(fleet, again) == {"a.txt": "bug\nmore\n"}
