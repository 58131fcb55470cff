"""An App as a script, as a fleet's worker and producer, and in a notebook."""

import asyncio
import signal
import sys
import textwrap
from decimal import Decimal
from subprocess import PIPE, CompletedProcess

import pytest

from dispatcher import Dispatcher
from dispatcher.local.stack import find_running_stack
from tests.support.manual import snippets
from tests.support.provider import Reply, ToolCall

pytestmark = pytest.mark.slow

FIRST = snippets("docs/getting-started.md", "python")[0]
TYPED = snippets("docs/python.md", "python")[0]
HAIKU = 1, 5  # USD for a million tokens
HEAD = """
import asyncio, os, sys
from concurrent.futures import ThreadPoolExecutor as Pool
from dispatcher import App
from tests.support.gates import tell
app = App(maxCostPerRequest=2)
"""


def save(fleet, text, name="app.py"):
    (fleet.folder / name).write_text(text)


async def start(fleet, *arguments, env=None):
    place = {"cwd": fleet.folder, "env": fleet.env | (env or {})}
    return await asyncio.create_subprocess_exec(sys.executable, *arguments, **place, stdout=PIPE, stderr=PIPE)


async def finish(process):
    out, err = await process.communicate()
    return CompletedProcess((), process.returncode, out.decode(), err.decode())


async def python(fleet, *arguments, env=None):
    return await finish(await start(fleet, *arguments, env=env))


async def test_the_first_file_stays_in_its_budget_with_no_yaml_and_no_redis_and_a_rerun_does_the_rest(
    solo, provider, no_server
):
    (solo.folder / "role.yaml").unlink()
    long = FIRST.replace('["I was charged twice.", "It crashes on start."]', '[f"ticket {n}" for n in range(40)]')
    provider.script = lambda call: Reply("bug", hidden_tokens=4000)
    save(solo, long.replace("maxCostPerRequest=2", "maxCostPerRequest=0.5"))
    first = await python(solo, "app.py", env=provider.env | no_server)
    done = first.stdout.count("'bug'")
    assert 10 < done < 40 and f"label: {done} of 40 items are done" in first.stderr, first
    assert Decimal("0.25") < provider.bill(*HAIKU) <= Decimal("0.5")

    save(solo, long)
    second = await python(solo, "app.py", env=provider.env)
    assert (second.stdout, second.stderr) == (f"{['bug'] * 40}\n", "")
    assert sum(not call.cut for call in provider.calls) == 40
    assert len((solo.folder / "labels.csv").read_text().splitlines()) == 41


async def test_the_readmes_app_runs(solo, provider):
    save(solo, snippets("README.md", "python")[0])
    provider.script = lambda call: "refund"
    ended = await python(solo, "app.py", env=provider.env)
    assert (ended.stdout, ended.stderr) == ("refund\n", "")


async def test_without_a_key_it_names_the_variable_under_a_short_traceback(solo, provider):
    save(solo, snippets("README.md", "python")[0])
    ended = await python(solo, "app.py", env=provider.env | {"ANTHROPIC_API_KEY": ""})
    assert ended.stderr.endswith("needs an API key: set ANTHROPIC_API_KEY\n") and ended.stderr.count("File ") < 10


async def test_the_same_file_is_a_fleets_worker_and_its_producer(fleet, provider):
    save(fleet, FIRST)
    provider.script = lambda call: "refund" if "twice" in call.prompt else "bug"
    await fleet.worker("--role", "app.py:app", env=provider.env)
    produced = await python(fleet, "app.py")  # it has no API key
    assert (produced.stdout, produced.stderr) == ("['refund', 'bug']\n", "")
    (request,) = {task.request for task in await fleet.client.tasks()}
    assert Decimal(str((await fleet.client.usage(request)).cost)) == provider.bill(*HAIKU) > 0
    assert (await fleet.client.config()).settings.max_cost_per_request == 2


async def test_a_fleet_that_would_spend_more_than_the_app_allows_is_refused_unless_an_operator_chose_so(fleet):
    save(fleet, STEPS)
    await fleet.worker("--role", "app.py:app")
    save(fleet, STEPS.replace("Request=2", "Request=1"))
    call = "print(step.run_sync('quick'))"
    assert "maxCostPerRequest=1, but the fleet" in (await python(fleet, "app.py", call)).stderr
    assert await fleet.client.tasks() == []
    await fleet.client.set_config({"maxCostPerRequest": 5})
    assert (await python(fleet, "app.py", call)).stdout == "quick\n"


async def test_the_typed_example_runs_as_a_script_by_command_and_under_test(solo, provider):
    save(solo, TYPED)
    provider.script = lambda call: (
        '{"kind": "refund"}' if call.step else Reply(tool_calls=[ToolCall("lookup", {"order": 7})])
    )
    example = textwrap.indent(snippets("docs/functions.md#testing", "python")[2], "    ")
    save(solo, f"import asyncio\nfrom dispatcher import testing\nasync def t():\n{example}asyncio.run(t())", "t.py")
    script, command, test = await asyncio.gather(
        python(solo, "app.py", env=provider.env),
        solo.cli("run", "--role", "app:app", "route", '{"ticket": "x", "vip": true}', env=provider.env),
        python(solo, "t.py"),
    )
    assert [(each.stdout, each.stderr) for each in (script, command, test)] == [
        ("refund\n", ""),
        ("people\n", ""),
        ("", ""),
    ]
    assert [call.tool_results for call in provider.calls if call.step] == [["shipped"]] * 2


@pytest.mark.parametrize(
    "script",
    [
        "double.run_sync(1)",
        "asyncio.run(double.map([1]))",
        "double.run_sync(int(sys.argv[9])) if len(sys.argv) > 9 else sys.exit(2)",
        "import dispatcher; dispatcher.SyncDispatcher.local('app.py:app')",
    ],
)
async def test_a_script_with_no_guard_is_told_so_and_starts_no_loop(solo, script):
    save(solo, f"{HEAD}tell('imported')\n@app.task\ndef double(n): tell('ran')\n{script}")
    ended = await python(solo, "app.py", *"123456789")
    assert ended.returncode == 1 and 'under `if __name__ == "__main__":`' in ended.stderr.splitlines()[-1]
    assert (len(solo.untold("imported")), solo.untold("ran")) == (2, [])


async def test_a_role_that_names_no_app_gets_one_line(fleet):
    save(fleet, f"{HEAD}print('hello')\n")
    save(fleet, f"{HEAD}@app.task\ndef f(): ...\nf.run_sync()", "unguarded.py")
    complaints = {
        "app.py": "as in app.py:app",
        "app.py:os": "is a module, not an App",
        "none.py:app": "No such file",
        "unguarded.py:app": "__main__",
    }
    for role, complaint in complaints.items():
        ended = await fleet.cli("worker", "--role", role)
        assert ended.returncode and not ended.stdout and complaint in ended.stderr.splitlines()[-1]
        assert "Traceback" not in ended.stderr
    assert "cannot be app.py:app" in (await fleet.cli("init", "--role", "app.py:app")).stderr


STEPS = f"""{HEAD}
@app.task
async def step(name: str) -> str:
    tell("started", name)
    while name != "quick" and not os.path.exists("go"):
        await asyncio.sleep(0.01)
    tell("ended", name)
    return name

if __name__ == "__main__":
    exec(sys.argv[1])
"""


async def test_a_script_waits_for_what_it_dispatched(solo):
    save(solo, STEPS)
    script = await start(solo, "app.py", "asyncio.run(step.dispatch('a'))")
    assert b"waiting for the dispatched tasks (1)" in await script.stderr.readline()
    (solo.folder / "go").touch()
    assert ((await finish(script)).returncode, solo.untold("ended")) == (0, ["a"])


async def test_ctrl_c_cancels_a_run_on_the_fleet(fleet):
    save(fleet, STEPS)
    await fleet.worker("--role", "app.py:app")
    script = await start(fleet, "app.py", "step.using(task_id='t').run_sync('a')")
    await fleet.told("started")
    script.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in (await finish(script)).stderr
    assert (await fleet.client.get("t")).state == "cancelled"


async def test_ctrl_c_keeps_a_maps_work_and_only_a_changed_function_outdates_it(solo):
    save(solo, STEPS)
    call = "print(asyncio.run(step.map(['quick', 'a', 'b'], out='o.jsonl', max_concurrency=1)).results)"
    script = await start(solo, "app.py", call)
    assert [await solo.told("started") for _ in range(2)] == ["quick", "a"]
    script.send_signal(signal.SIGINT)
    assert b"stopping: waiting for 1 step" in await script.stderr.readline()
    (solo.folder / "go").touch()
    assert "KeyboardInterrupt" in (await finish(script)).stderr

    save(solo, STEPS.replace("Request=2", "Request=3") + "    pass  # a longer script\n")
    assert (await python(solo, "app.py", call)).stdout == "['quick', 'a', 'b']\n"
    assert solo.untold("ended") == ["quick", "a", "b"]
    save(solo, STEPS.replace("return name", "return name.upper()"))
    assert "step has changed since" in (await python(solo, "app.py", call)).stderr


async def test_a_deploy_hands_a_task_to_the_changed_function_and_a_stray_thread_is_refused(fleet):
    save(fleet, STEPS)
    old = await fleet.worker("--role", "app.py:app", "--grace", "0")
    script = await start(fleet, "app.py", "print(step.run_sync('a'))")
    await fleet.told("started")
    stray = (
        "return await asyncio.get_running_loop().run_in_executor(Pool(), step.run_sync, 'x') if name == 'b' else 'new'"
    )
    save(fleet, STEPS.replace("return name", stray))
    await old.stop()
    (fleet.folder / "go").touch()
    await fleet.worker("--role", "app.py:app")
    assert (await finish(script)).stdout == "new\n"
    failed = await fleet.client.wait(await fleet.client.dispatch("step", "b"))
    assert "from outside any task" in failed.error.message


async def test_a_task_gets_a_client_of_its_fleet_and_cannot_close_it_for_the_next(fleet):
    body = "async with await app.client() as d: return (await d.count()).total"
    save(fleet, f"{HEAD}@app.task\nasync def count() -> int:\n    {body}\n")
    await fleet.worker("--role", "app.py:app")
    assert [await fleet.client.run("count", "", tenant=tenant) for tenant in "ab"] == ["1", "2"]


async def test_a_script_shares_the_queue_of_a_dispatcher_up_that_runs_its_app(solo):
    script = f"{HEAD}@app.task\ndef one() -> int: return 1\nif __name__ == '__main__':\n"
    for name in ("app", "other"):
        save(solo, f"{script}    print(one.using(task_id='{name}').run_sync())", f"{name}.py")
    up = await solo.spawn("up", "--role", "app.py:app")
    await up.logged("Ready.")
    ended = await asyncio.gather(python(solo, "app.py"), python(solo, "other.py"))
    assert [each.stdout for each in ended] == ["1\n"] * 2, ended
    async with Dispatcher(find_running_stack(solo.folder).url) as client:
        assert [task.id for task in await client.tasks()] == ["app"]
    await up.stop()


CELLS = [
    "from dispatcher import App\nimport os, threading\napp = App(maxCostPerDay=2)\nseen, factor = [], 2",
    "@app.task\nasync def times(ctx, n: int) -> int:\n"
    "    seen.append(n)\n"
    "    async with ctx.spend(cost=0.25):\n"
    "        return n * factor",
    "print(await times.run(1), times.run_sync(2), seen)",
    "factor = 10\nprint((await times.map([3], out='o.jsonl')).results)",
    "@app.task\ndef times(n: int) -> str:\n    return 'x' * n",
    "print(times.run_sync(2), (await (await app.client())._periods())[0].cost)",
    "try: await times.map([3], out='o.jsonl')\nexcept Exception as error: print(type(error).__name__)",
    "app = App()\n@app.task\nasync def times(n: int): raise SystemExit(n)",
    "try: await times.run(1)\nexcept Exception as error: print(type(error).__name__)",
    "import time\nwhile len(os.listdir(os.environ['TMPDIR'])) > 1: time.sleep(0.01)",
]
NOTEBOOK = """
import ast, asyncio, inspect, sys
async def main():
    names = {"__name__": "__main__"}
    for cell in sys.argv[1:]:
        ran = eval(compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(ran):
            await ran
asyncio.run(main())
"""


async def test_cells_share_their_variables_redefine_a_task_and_replace_the_app(solo):
    ended = await python(solo, "-c", NOTEBOOK, *CELLS)
    assert ended.stdout.splitlines() == ["2 4 [1, 2]", "[30]", "xx 0.75", "ConflictError", "TaskFailedError"], ended


async def test_a_cell_that_changes_a_helper_or_a_constant_outdates_saved_results(solo):
    helper = "def helper(n):\n global calls\n calls += n in {{1, None}}\n return [Scale().of(n) for _ in 'x'][0] + {}"
    scale = "class Scale:\n    def of(self, n): return n * factor * {}"
    again = "try: print((await f.map([1], out='o.jsonl')).results, calls)\nexcept ConflictError: print('outdated')"
    cells = ["from dispatcher import App, ConflictError\napp, factor, calls = App(), 2, 0"]
    cells += [scale.format(1), helper.format(0), "@app.task\ndef f(n: int) -> int: return helper(n)", again]
    for change, undo in [(helper.format(1), helper.format(0)), (scale.format(2), scale.format(1))]:
        cells += [change, again, undo]
    cells += ["factor = 3", again, "factor, unused = 2, 1", again]
    ended = await python(solo, "-c", NOTEBOOK, *cells)
    assert ended.stdout.splitlines() == ["[2] 1", "outdated", "outdated", "outdated", "[2] 1"], ended


async def test_a_notebook_refuses_a_call_from_a_tasks_bare_thread_but_not_from_its_own(solo):
    cells = [
        "import asyncio\nfrom concurrent.futures import ThreadPoolExecutor\nfrom dispatcher import App\napp = App()",
        "@app.task\ndef inner() -> int: return 1",
        "def in_pool():\n    with ThreadPoolExecutor() as pool: return pool.submit(inner.run_sync).result()",
        "@app.task\ndef bare() -> int: return in_pool()",
        "@app.task\nasync def proper() -> int: return await asyncio.to_thread(inner.run_sync)",
        "try: await bare.run()\nexcept Exception as error: print('from outside any task' in str(error))",
        "print(await proper.run(), in_pool())",
    ]
    ended = await python(solo, "-c", NOTEBOOK, *cells)
    assert ended.stdout.splitlines() == ["True", "1 1"], ended


async def test_an_app_that_no_import_would_define_runs_in_the_scripts_own_process(solo):
    inside = "if __name__ == '__main__':\n    @app.task\n    def pid(): return os.getpid()\n"
    save(solo, f"{HEAD}{inside}    print(pid.run_sync() == os.getpid())")
    package = solo.folder / "shop"
    package.mkdir()
    save(solo, "import os\ndef where(): return os.getpid()", "shop/helper.py")
    on_top = "from .helper import where\npid = app.task(where)\nif __name__ == '__main__':\n"
    save(solo, f"{HEAD}{on_top}    print(pid.run_sync() == os.getpid())", "shop/main.py")
    ended = await asyncio.gather(python(solo, "app.py"), python(solo, "-m", "shop.main"))
    assert [(each.stdout, each.stderr) for each in ended] == [("True\n", ""), ("False\n", "")]
