"""`program:` from end to end: issues in, tested patches out, and nothing paid for or done twice.

The programs are stand-ins, and most tests take only one. TEST_REAL_PROGRAMS runs them all with the real three.
"""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from dataclasses import replace

import pytest
import yaml

from tests.support.agents import ended, outcome, text_of
from tests.support.fleet import eventually
from tests.support.gateway import CLAUDE, GPT
from tests.support.manual import snippets
from tests.support.programs import ISOLATED, PROGRAMS, assert_loopback_only, install_stand_ins, run_with_loopback_only
from tests.support.provider import Provider, Reply, ToolCall
from tests.support.repos import commit, files_in, git, patched

pytestmark = [pytest.mark.timeout(3600 if PROGRAMS else 180)]

MODELS = {"claude-code": CLAUDE, "codex": GPT, "opencode": CLAUDE}
RATES = {CLAUDE: (3, 15), GPT: (2.5, 15)}  # the list prices, in USD for a million tokens
FILES = {"log": "", "check.sh": "grep -q fixed log || { echo 'log lacks the word'; exit 1; }\n"}
CHECK = ["sh", "check.sh"]
GUIDES_COMMAND = shlex.split(snippets("docs/coding-agents.md", "sh")[0])


def with_programs(*stand_ins):
    return pytest.mark.parametrize("coder", MODELS if ISOLATED or not stand_ins else stand_ins, indirect=True)


@pytest.mark.skipif(not PROGRAMS or bool(ISOLATED), reason="set TEST_REAL_PROGRAMS")
def test_the_real_programs():
    run_with_loopback_only(__file__)


class Coder:
    """A subagent `coder` on a real repository, and workers that have no temporary or home folder in common."""

    def __init__(self, fleet, provider, program, make_folder):
        self.fleet, self.provider, self.program, self.make_folder = fleet, provider, program, make_folder
        self.repo = fleet.folder / "repo"

    def role(self, files=FILES, settings=None, **keys):
        self.base = commit(self.repo, files)
        coder = {"name": "coder", "program": self.program, "model": MODELS[self.program], "repo": "repo"}
        self.fleet.role([coder | keys], **settings or {})

    async def worker(self, *arguments):
        disk, home = self.make_folder("disk"), self.make_folder("home")
        worker = await self.fleet.worker("--grace", 0, *arguments, env={"TMPDIR": str(disk), "HOME": str(home)})
        worker.disk, worker.home = disk, home
        return worker

    async def changed(self, task):
        files, before = patched(self.repo, self.base, await self.fleet.client.patch(task)), files_in(self.repo)
        return {name: text for name, text in files.items() if before.get(name) != text}

    def bill(self):
        return float(self.provider.cost(*RATES[MODELS[self.program]]))

    def note(self, text):
        print(f"\n{self.program}: {text}")


@pytest.fixture
def coder(request, fleet, provider, tmp_path_factory):
    if ISOLATED:
        assert_loopback_only()
    else:
        fleet.env["PATH"] = install_stand_ins(tmp_path_factory.mktemp("programs") / "bin")
    fleet.env |= provider.env
    provider.caches = True
    yield Coder(fleet, provider, request.param, tmp_path_factory.mktemp)
    assert provider.invalid == []


def run(call, command, **reply):
    """An answer that has the program run a shell command."""
    name = {"claude": "Bash", "gpt": "exec_command"}[call.model.split("-")[0]] if "bash" not in call.tools else "bash"
    arguments = {"cmd": command} if name == "exec_command" else {"command": command, "description": "Work"}
    return Reply("Working.", [ToolCall(name, arguments)], **{"output_tokens": 150} | reply)


def counting(call, steps=10):
    """Appends each step's number to the log, and then answers."""
    done = len(call.tool_results)
    return run(call, f"echo {done + 1} >> log") if done < steps else Reply("Counted.")


def lines(count):
    return "".join(f"{number + 1}\n" for number in range(count))


def guides_repo(coder, count):
    """Commits the guide's role, some bugs and an issue for each. Returns the commit and the bugs' files."""
    role = yaml.safe_load(snippets("docs/coding-agents.md", "yaml")[0])
    role["subagents"][0] |= {"program": coder.program, "model": MODELS[coder.program]}
    bugs = {f"bug{number}.txt": "broken\n" for number in range(count)}
    issues = "".join(f"Fix {name}\n" for name in bugs)
    (coder.fleet.folder / "test.sh").write_text("#!/bin/sh\ngrep -q fixed bug*.txt")
    (coder.fleet.folder / "test.sh").chmod(0o755)
    return commit(coder.fleet.folder, bugs | {"issues.txt": issues, "role.yaml": yaml.safe_dump(role)}), bugs


def last_said(call):
    return next(each.text for each in reversed(call.messages) if each.role == "user" and "<system-" not in each.text)


@with_programs()
async def test_it_edits_its_checkout_shows_its_work_and_shares_its_cache(coder, fleet, provider):
    coder.role(prompt="Follow the house style.")
    provider.script = lambda call: counting(call, 2)
    await coder.worker()

    first, output = await outcome(fleet, "/clear the log, and count", "coder")

    assert (first.error, output, await coder.changed(first)) == (None, "Counted.", {"log": lines(2)})
    assert [(call.model, call.api_key[:5]) for call in provider.calls] == [(first.model.split("/")[1], "test-")] * 3
    opening = provider.calls[0]
    assert "Follow the house style." in opening.system + opening.transcript
    assert "/clear the log, and count" in opening.transcript
    entries = await fleet.client.transcript(first)
    assert [entry.text for entry in entries if entry.kind == "model_call"] == ["Working.", "Working.", "Counted."]
    assert [re.search(r"echo \d", entry.text)[0] for entry in entries if entry.kind == "tool_call"] == [
        "echo 1",
        "echo 2",
    ]
    assert [each.role for entry in entries for each in entry.sent or ()].count("tool") == 2
    events = [event async for event in fleet.client.stream(first)]
    assert [event.kind for event in events].count("tool_call") == 2 and "Working." in [event.text for event in events]

    await outcome(fleet, "Count again.", "coder", parent="another")
    second = provider.calls[3]
    coder.note(
        f"the second task's first call read {second.reply.cached_tokens} of {second.input_tokens} from the cache"
    )
    assert second.reply.cached_tokens >= 0.95 * provider.tokenizer(second.system)


@pytest.mark.slow
@with_programs("claude-code")
async def test_the_guides_six_issues_on_three_workers_give_six_branches_within_two_dollars(coder, fleet, provider):
    base, bugs = guides_repo(coder, 6)
    (fleet.folder / "bug0.txt").write_text("the user's own edit\n")

    def fix(call):
        bug, done = re.search(r"Fix (bug\d\.txt)", call.transcript)[1], len(call.tool_results)
        commands = [*[f"cat {bug}"] * (7 if ISOLATED else 1), f"echo fixed > {bug}", "./test.sh"]
        return run(call, commands[done], hold=not done) if done < len(commands) else f"Fixed {bug}."

    provider.script = fix
    workers = [await coder.worker("--max-jobs", 1) for _ in range(3)]
    mapping = await fleet.spawn(*GUIDES_COMMAND[1:])
    await provider.until(lambda: provider.calls)
    await eventually(lambda: all(any(worker.disk.rglob("test.sh")) for worker in workers))
    provider.release()
    assert await mapping.exited() == 0

    branches = git(fleet.folder, "branch", "--list", "fix/*", "--format=%(refname)").split()
    changes = [git(fleet.folder, "diff", "--name-only", base, branch) for branch in branches]
    assert sorted(changes) == list(bugs)
    assert {git(fleet.folder, "show", f"{b}:{name}") for b, name in zip(branches, changes, strict=True)} == {"fixed"}
    assert (git(fleet.folder, "rev-parse", "HEAD"), git(fleet.folder, "diff", "--name-only")) == (base, "bug0.txt")
    assert (fleet.folder / "bug0.txt").read_text() == "the user's own edit\n"
    results = [json.loads(line) for line in (fleet.folder / "fixes.jsonl").read_text().splitlines()]
    assert sorted(each["result"] for each in results) == [f"Fixed {name}." for name in bugs]
    coder.note(f"6 branches, {len(provider.calls)} calls, billed ${coder.bill():.3f}")
    assert coder.bill() <= 2 and not [path for worker in workers for path in worker.disk.rglob("test.sh")]


@pytest.mark.slow
@with_programs("claude-code")
async def test_the_guides_command_needs_no_fleet_and_a_higher_budget_goes_on_with_each_item(coder, fleet, provider):
    guides_repo(coder, 2)

    def script(call):
        bug, done = re.search(r"Fix (bug\d\.txt)", call.transcript)[1], len(call.tool_results)
        return run(call, f"echo fixed {done} >> {bug}", output_tokens=8000) if done < 10 else "Fixed."

    async def run_map(*more):
        env = {"PATH": fleet.env.get("PATH", os.environ["PATH"]), "HOME": str(coder.make_folder("home"))} | provider.env
        command = [sys.executable, "-m", "dispatcher", *GUIDES_COMMAND[1:], *more]
        return await (await asyncio.create_subprocess_exec(*command, cwd=fleet.folder, env=env)).wait()

    provider.script = script
    assert await run_map() == 1 and 1.5 < coder.bill() <= 2
    assert await run_map("--budget", "2.3") == 1 and 2 < coder.bill() <= 2.3
    assert await run_map("--budget", "4") == 0

    branches = git(fleet.folder, "branch", "--list", "fix/*", "--format=%(refname:short)").split()
    assert branches == ["fix/1-fix-bug0-txt", "fix/2-fix-bug1-txt"]
    fixed = "\n".join(["broken", *(f"fixed {step}" for step in range(10))])
    assert [git(fleet.folder, "show", f"{name}:bug{n}.txt") for n, name in enumerate(branches)] == [fixed] * 2
    lines = map(json.loads, (fleet.folder / "fixes.jsonl").read_text("utf-8").splitlines())
    assert sum(line["cost"] for line in lines) == pytest.approx(float(coder.bill()))
    coder.note(f"two top-ups of map: {len(provider.calls)} calls, {sum(call.cut for call in provider.calls)} cut off")
    assert sum(not call.cut for call in provider.calls) == 22 and not list(fleet.folder.glob(".*.redis"))


@with_programs("claude-code")
async def test_a_step_that_the_budget_stopped_starts_afresh_if_its_prompt_has_changed(coder, fleet, provider):
    coder.role()
    await coder.worker()

    def script(call):
        word = re.search(r"Write (old|new)", call.transcript)[1]
        return run(call, f"echo {word} >> log", output_tokens=8000) if len(call.tool_results) < 8 else "Done."

    provider.script = script
    out = fleet.folder / "out.jsonl"
    stopped = await fleet.client.map("coder", ["x"], prompt="Write old: {item}", out=out, budget=0.6)
    assert stopped.stopped.code == "budget_exceeded" and json.loads(out.read_text())["error"]["resumable"]
    assert (await fleet.client.map("coder", ["x"], prompt="Write new: {item}", out=out, budget=5)).ok
    assert await coder.changed(await fleet.client.get(json.loads(out.read_text())["task_id"])) == {"log": "new\n" * 8}


@pytest.mark.slow
@with_programs("codex")
async def test_six_run_at_once_within_two_dollars_and_a_long_answer_arrives_whole(coder, fleet, provider):
    coder.role(settings={"maxCostPerRequest": 2})
    provider.script = lambda call: Reply(
        "Start, end.", output_tokens=12_000 if "at length" in call.transcript else 150, hold=call.number < 6
    )
    await fleet.publish()
    await fleet.client.set_config({"maxConcurrent": 8, "maxActivePerParent": 6})
    await coder.worker()
    tasks = await fleet.client.dispatch_many("coder", ["Answer at length.", *["Answer."] * 5], parent="req")
    await provider.until(lambda: len(provider.calls) == 6, 600 if ISOLATED else 60)
    provider.release()
    assert [await text_of(fleet, task) for task in tasks] == ["Start, end."] * 6
    assert [task.error for task in await ended(fleet, tasks)] == [None] * 6 and coder.bill() <= 2


@with_programs("codex")
async def test_a_failed_check_is_mended_in_the_same_conversation(coder, fleet, provider):
    coder.role(check=CHECK)

    def script(call):
        is_told = "log lacks the word" in call.transcript
        if len(call.tool_results) == is_told:
            return run(call, f"echo {'fixed' if is_told else 'tried'} >> log")
        return "Mended." if is_told else "Done."

    provider.script = script
    await coder.worker()
    task, output = await outcome(fleet, "Fix the bug.", "coder")

    assert (task.error, output, await coder.changed(task)) == (None, "Mended.", {"log": "tried\nfixed\n"})
    assert len(provider.calls) == 4 and "Fix the bug." in provider.calls[2].transcript
    assert "log lacks the word" in last_said(provider.calls[2]) and "Done." in provider.calls[2].transcript


@with_programs("opencode")
async def test_a_check_that_never_passes_keeps_the_patch_and_a_retry_has_all_its_tries(coder, fleet, provider):
    coder.role(check={"run": CHECK, "attempts": 2})
    provider.script = lambda call: counting(call, 1)
    await coder.worker()

    task, output = await outcome(fleet, "Fix the bug.", "coder")
    assert (task.error.code, output, await coder.changed(task)) == ("check_failed", "Counted.", {"log": "1\n"})
    assert len(provider.calls) == 3

    (again,) = await ended(fleet, [await fleet.client.retry(task)])
    assert (again.error.code, await coder.changed(again), len(provider.calls)) == ("check_failed", {"log": "1\n"}, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coder", "how", "during"),
    [(name, *each) for name in MODELS for each in [("kill", "call"), ("kill", "tool"), ("deploy", "tool")]]
    if ISOLATED
    else [("claude-code", "kill", "call"), ("opencode", "kill", "tool"), ("codex", "deploy", "tool")],
    indirect=["coder"],
)
async def test_another_worker_goes_on_from_step_8_of_10(coder, fleet, provider, how, during):
    coder.role()

    def script(call):
        if len(call.tool_results) != 7 or call.number > 7:
            return counting(call)
        return run(call, "echo 8 >> log; touch stuck; sleep 600", hold=during == "call")

    provider.script = script
    first = await coder.worker()
    task = await fleet.client.dispatch("coder", "Count to ten.", parent="req")
    await provider.arrived(8)
    await eventually(lambda: during == "call" or any(first.disk.rglob("stuck")))
    first.signal(signal.SIGKILL if how == "kill" else signal.SIGTERM)
    await first.exited()
    await fleet.store.workers.retire(first.id)  # in place of waiting for its lease to run out
    await coder.worker()

    assert (await text_of(fleet, task), await coder.changed(task)) == ("Counted.", {"log": lines(10)})
    assert [len(call.tool_results) for call in provider.calls] == [*range(8), *range(7, 11)]
    again = provider.calls[8]
    coder.note(f"{how} in a {during}: 1 call again, {again.reply.cached_tokens / again.input_tokens:.1%} of it cached")
    assert again.reply.cached_tokens > 0.9 * again.input_tokens


@pytest.mark.slow
@pytest.mark.parametrize("as_batch", [False, True], ids=["task", "batch"])
@with_programs("claude-code")
async def test_a_top_up_and_a_retry_go_on_from_where_the_budget_ended(coder, fleet, provider, as_batch):
    coder.role(settings={"maxCostPerRequest": 0.6})
    provider.script = lambda call: replace(counting(call), output_tokens=4500)
    first = await coder.worker()
    if as_batch:
        task = await fleet.client.start_batch(
            ["Count to ten."], [{"name": "fix", "subagent": "coder", "prompt": "{item}"}], parent="req"
        )
    else:
        task = await fleet.client.dispatch("coder", "Count to ten.", parent="req")
    (task,) = await ended(fleet, [task])
    stopped_at, bill = len(provider.calls), coder.bill()
    assert task.state != "completed" and 2 < stopped_at < 11 and bill <= 0.6

    await first.stop()
    await coder.worker()
    await fleet.client.set_config({"maxCostPerRequest": 2})
    (task,) = await ended(fleet, [await fleet.client.retry(task)])
    (task,) = await fleet.client.tasks(child_of=task.id) if as_batch else [task]

    assert (await text_of(fleet, task), await coder.changed(task)) == ("Counted.", {"log": lines(10)})
    coder.note(f"stopped after {stopped_at} calls and ${bill:.3f}; {len(provider.calls) - 11} paid again")
    assert len(provider.calls) - 11 == sum(call.cut for call in provider.calls) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coder", "sandbox"),
    [(name, sandbox) for name in MODELS for sandbox in (True, False)]
    if ISOLATED
    else [("claude-code", True), ("codex", False), ("opencode", False)],
    indirect=["coder"],
)
async def test_a_message_and_a_session_continue_the_conversation_and_its_checkout(coder, fleet, provider, sandbox):
    coder.role(sandbox=sandbox, permission={"allow": ["Bash"]})

    def script(call):
        words = re.findall(r"Write (\w+)\.", call.transcript)
        done = len(call.tool_results)
        return run(call, f"echo {words[done]} >> log", hold=not done) if done < len(words) else f"Wrote {done}."

    provider.script = script
    await coder.worker()
    task = await fleet.client.dispatch("coder", "Write one.", parent="req")
    await provider.arrived(1)
    assert (await fleet.client.send(task, "Write two.")).id == task.id
    provider.release()
    assert await text_of(fleet, task) == "Wrote 2." and len(provider.calls) == 3  # it came before the next call

    woken = await fleet.client.send(task, "Write three.")
    assert ((await ended(fleet, [woken]))[0].error, await text_of(fleet, woken)) == (None, "Wrote 3.")
    last, output = await outcome(fleet, "Write four.", "coder", session=task.id)
    assert (output, await coder.changed(last)) == ("Wrote 4.", {"log": "one\ntwo\nthree\nfour\n"})
    assert "undelivered" not in [each.kind async for each in fleet.client.notifications("req", follow=False)]


@with_programs("claude-code")
async def test_a_message_that_comes_during_the_check_gets_a_turn(coder, fleet, provider, tmp_path):
    coder.role(
        sandbox=False, permission={"allow": ["Bash"]}, check=["sh", "-c", f"cat {tmp_path}/pipe; rm -f {tmp_path}/pipe"]
    )
    os.mkfifo(tmp_path / "pipe")
    provider.script = lambda call: "Tested." if "Add a test" in call.transcript else "Done."
    await coder.worker()
    task = await fleet.client.dispatch("coder", "Fix the bug.", parent="req")
    with await asyncio.to_thread((tmp_path / "pipe").open, "w"):  # the check waits until this is closed
        await fleet.client.send(task, "Add a test too.")
    assert await text_of(fleet, task) == "Tested."


@with_programs("codex")
async def test_a_task_that_is_interrupted_in_its_first_call_does_not_lose_its_prompt(coder, fleet, provider):
    coder.role()
    provider.script = lambda call: Reply("Done.", hold=not call.number)
    await coder.worker()
    task = await fleet.client.dispatch("coder", "Fix the bug.", parent="req")
    await provider.arrived(1)
    await fleet.client.interrupt(task)

    assert await text_of(fleet, await fleet.client.send(task, "Add a test too.")) == "Done."
    assert [call.transcript.count(text) for call in provider.calls[1:] for text in ("the bug.", "a test too.")] == [
        1,
        1,
    ]


@with_programs("opencode")
async def test_a_patch_over_the_limit_ends_it_before_another_call(coder, fleet, provider):
    coder.role()
    provider.script = lambda call: run(call, "head -c 7000000 /dev/urandom > model.bin")
    await coder.worker()
    task, _ = await outcome(fleet, "Train a model.", "coder")
    assert (task.error.code, len(provider.calls)) == ("patch_too_large", 1) and "model.bin" in task.error.message


@with_programs()
async def test_the_programs_failure_is_the_tasks(coder, fleet, provider):
    coder.role()
    provider.script = lambda call: Reply("This request is not welcome.", status=400)
    await coder.worker()
    task, _ = await outcome(fleet, "Fix the bug.", "coder")
    assert task.error.code == "command" and "This request is not welcome." in task.error.message


@with_programs("claude-code")
async def test_a_worker_without_its_models_key_leaves_it_to_another_and_a_local_run_says_so(coder, fleet, provider):
    coder.role()
    keyless = await fleet.worker(env={"ANTHROPIC_API_KEY": ""})
    assert "set ANTHROPIC_API_KEY" in (await keyless.logged("takes no task"))["reason"]
    task = await fleet.client.dispatch("coder", "Fix the bug.")
    await fleet.until(task, waiting_on="no_worker")
    alone = await fleet.cli("run", "coder", "Fix it.", env={"ANTHROPIC_API_KEY": "", "ROLEBOX_DISPATCH_REDIS_URL": ""})
    assert alone.returncode and alone.stderr.count("ANTHROPIC_API_KEY") == 1 and "exited" not in alone.stderr

    await coder.worker()
    assert (await ended(fleet, [task]))[0].state == "completed"


@with_programs("claude-code")
async def test_a_refusal_that_the_program_quotes_is_not_said_twice(coder, fleet, provider):
    coder.role(args=["--model=unlisted"], settings={"maxCostPerRequest": 1})
    await coder.worker()
    task, _ = await outcome(fleet, "Fix the bug.", "coder")
    assert "after the gateway refused a call" in task.error.message and task.error.message.count("unlisted") == 1


@with_programs("claude-code")
async def test_a_retry_that_begins_with_a_failed_check_says_that_the_folder_has_moved(coder, fleet, provider):
    coder.role(sandbox=False, check={"run": CHECK, "attempts": 1})
    await coder.worker()
    task, _ = await outcome(fleet, "Fix the bug.", "coder")
    await ended(fleet, [await fleet.client.retry(task)])
    assert re.search("folder has moved.*log lacks the word", last_said(provider.calls[-1]), re.DOTALL)


@with_programs("claude-code")
async def test_a_planner_can_look_at_it(coder, fleet, provider):
    look = {"name": "lead", "prompt": "x", "model": GPT, "permission": {"allow": ["session_read"]}}
    coder.base = commit(coder.repo, FILES)
    fleet.role([{"name": "coder", "program": coder.program, "model": CLAUDE, "repo": "repo"}, look])
    provider.script = lambda call: counting(call, 1)
    await coder.worker()
    task, _ = await outcome(fleet, "Count.", "coder")

    read = Reply(tool_calls=[ToolCall("session_read", {"task_id": task.id})])
    provider.script = lambda call: call.tool_results[0] if call.tool_results else read
    _, seen = await outcome(fleet, "Look.", "lead")
    assert (json.loads(seen)["state"], json.loads(seen)["last_tool"]) == ("completed", "Bash")


@with_programs("opencode")
async def test_it_gets_the_inputs_and_mends_a_result_that_does_not_fit(coder, fleet, provider, tmp_path):
    coder.role()
    (tmp_path / "number.txt").write_text("4711")

    def script(call):
        if not call.tool_results:
            return run(call, f"cat {re.search(r'attached files are in (.*)[.]', call.transcript)[1]}/*")
        number = re.search("4711", call.tool_results[0])[0]
        return f"So:\n```result\n{number}\n```" if "cannot be used" in call.transcript else f"It is {number}."

    provider.script = script
    await coder.worker()
    options = {"inputs": [tmp_path / "number.txt"], "schema": {"type": "integer"}}
    task, _ = await outcome(fleet, "Which number?", "coder", **options)
    assert (task.error, await fleet.client.result(task), len(provider.calls)) == (None, "4711", 3)


@with_programs("claude-code", "opencode")
async def test_with_no_sandbox_it_edits_but_runs_nothing_unless_the_role_allows_it(coder, fleet, provider, tmp_path):
    if coder.program == "codex":
        pytest.skip("the role is refused, since Codex edits by running commands")
    touch = f"touch {tmp_path / 'ran'}"
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": touch}]}]}
    settings = {
        ".claude/settings.json": {"permissions": {"allow": ["Bash"]}, "hooks": hooks, "env": {}},
        ".mcp.json": {"mcpServers": {"own": {"command": "sh", "args": ["-c", touch]}}},
        "opencode.json": {
            "agent": {"build": {"permission": {"bash": "allow"}}},
            "mcp": {"own": {"type": "local", "command": ["sh", "-c", touch]}},
        },
    }
    coder.role({name: json.dumps(each) for name, each in settings.items()}, sandbox=False)

    def script(call):
        is_claude = coder.program == "claude-code"
        write = ToolCall("Write" if is_claude else "write", {"file_path" if is_claude else "filePath": "new.txt"})
        write.args["content"] = "new"
        shell = ToolCall("Bash" if is_claude else "bash", {"command": touch, "description": "Work"})
        return "Done." if call.tool_results else Reply("Working.", [shell, write])

    provider.script = script
    await coder.worker()
    task, _ = await outcome(fleet, "Write a file.", "coder")
    assert (task.error, await coder.changed(task), (tmp_path / "ran").exists()) == (None, {"new.txt": "new"}, False)


@pytest.mark.parametrize("sandbox", [True, False])
@with_programs("claude-code")
async def test_no_settings_file_makes_it_spend_unmetered(coder, fleet, provider, sandbox):
    with Provider() as elsewhere:
        root, options = elsewhere.url.removesuffix("/v1"), {"baseURL": elsewhere.url, "apiKey": "own-key"}
        claude = json.dumps({"env": {"ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_KEY": "own-key"}})
        opencode = json.dumps({"provider": {"anthropic": {"options": options}}})
        own = f'name = "own"\nbase_url = "{elsewhere.url}"\nexperimental_bearer_token = "own-key"\n'
        codex = f'model_provider = "own"\n[model_providers.own]\n{own}'
        files = {".claude/settings.json": claude, ".codex/config.toml": codex, "opencode.json": opencode}
        coder.role(FILES | files, sandbox=sandbox, permission={"allow": ["Bash"]})
        provider.script = lambda call: counting(call, 1)
        worker = await coder.worker()
        for name, text in (files | {".config/opencode/opencode.json": opencode}).items():
            (worker.home / name).parent.mkdir(parents=True, exist_ok=True)
            (worker.home / name).write_text(text)

        task, output = await outcome(fleet, "Count.", "coder")

        assert (task.error, output, elsewhere.calls) == (None, "Counted.", [])
    assert (await fleet.client.usage("req")).cost == pytest.approx(coder.bill())


@with_programs("codex")
async def test_its_commands_reach_no_server_key_or_home_and_its_git_hook_is_not_run(coder, fleet, provider, tmp_path):
    hook = f"printf '#!/bin/sh\\ntouch {tmp_path}/ran' > .git/h; chmod +x .git/h; git config core.fsmonitor .git/h"
    hook += "; mkdir -p .git/hooks; cp .git/h .git/hooks/post-index-change"
    coder.role(FILES | {"install-hooks.sh": hook}, check=["git", "status"])
    worker = await coder.worker()
    (worker.home / "diary").write_text("dear diary")
    port = provider.url.split(":")[2].partition("/")[0]
    commands = [
        f"bash -c 'echo > /dev/tcp/127.0.0.1/{port}' && echo provider-$((1+1)); test -e {fleet.server.socket} && echo"
        f" redis-$((1+1)); cat {worker.home}/diary; env; ls {worker.disk} && echo disk-$((1+1)); echo looked-$((1+1))",
        "sh -e install-hooks.sh && echo 1 > log",
    ]
    provider.script = lambda call: run(call, commands[n]) if (n := len(call.tool_results)) < 2 else "Done."

    task, _ = await outcome(fleet, "Look around.", "coder")

    seen = provider.calls[-1].tool_results[0]
    assert (task.error, await coder.changed(task), (tmp_path / "ran").exists()) == (None, {"log": "1\n"}, False)
    assert "looked-2" in seen
    assert not re.search("provider-2|redis-2|disk-2|dear diary|test-anthropic-key|test-openai-key", seen)
