"""An App's tasks and agents, under `dispatcher.testing`. tests/local/test_app_files.py has real processes."""

import asyncio
import inspect
import os
import subprocess
import sys
import textwrap
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from dispatcher import App, ConfigError, InvalidInputError, TaskFailedError, testing
from tests.support.fleet import ROOT, eventually


class Order(BaseModel):
    order: int = Field(alias="Order No")
    due: date


class Login(BaseModel):
    password: SecretStr


class Label(BaseModel):
    kind: Literal["refund", "other"]


ORDER = Order(**{"Order No": 7, "due": date(2030, 1, 2)})
LOGIN = Login(password=SecretStr("sesame"))


@pytest.fixture
def app():
    return App()


def identity(app, kind, name):
    """Defines a task that takes and returns a value of this type. With None, it has no annotations."""

    def same(value):
        return value

    same.__annotations__ = {"value": kind, "return": kind} if kind else {}
    return app.task(name=name)(same)


async def test_values_arrive_and_return_as_they_were_sent(app):
    texts = ["", "7", "null", '"quoted"', '{"value": 1}', "[1] note", " é\n", "```result\nx\n```"]
    cases = {
        str: texts,
        str | None: [*texts, None],
        None: [*texts, None, 1, 1.5, True, [], {}, {"a": {"value": 1}}],
        dict: [{}, {"value": 1}, {"a": [1]}],
        list[int]: [[], [1, 2]],
        tuple[int, date]: [(1, date(2030, 1, 2))],
        Decimal: [Decimal("1.100")],
        Path: [Path("no/such/file")],
        Order: [ORDER],
        Login: [LOGIN],
    }
    tasks = {kind: identity(app, kind, f"same{number}") for number, kind in enumerate(cases)}
    async with testing.worker(app):
        for kind, values in cases.items():
            assert await asyncio.gather(*map(tasks[kind].run, values)) == values
        for kind in (str, None, Decimal, Path, Order):
            assert (await tasks[kind].map(cases[kind])).results == cases[kind]


async def test_a_value_that_would_arrive_changed_is_refused(app):
    untyped, logins = identity(app, None, "untyped"), identity(app, Login, "logins")

    @app.task
    def pair(login: Login | None = None):
        return {"pair": (1, 2)}

    @app.task
    def even(n: int) -> Annotated[int, AfterValidator(lambda n: int("odd") if n % 2 else n)]:
        return n

    async with testing.worker(app):
        with pytest.raises(InvalidInputError, match=r"argument value is not plain JSON at \[0\]: .* this date"):
            await untyped.run([date(2030, 1, 2)])
        with pytest.raises(InvalidInputError, match="item 1: the argument value is not plain JSON"):
            await untyped.map([1, ORDER])
        with pytest.raises(TaskFailedError, match=r"result is not plain JSON at \['pair'\]: .* this tuple"):
            await pair.run()
        with pytest.raises(InvalidInputError, match="item 0: it has a secret"):
            await pair.map([LOGIN])
        with pytest.raises(InvalidInputError, match="logins returns a secret"):
            await logins.map([])
        report = await even.map([1, 2])
        assert (report.results, report.done, [each.code for each in report.errors]) == ([None, 2], 1, ["schema"])


async def test_steps_sleeps_and_written_text_work_in_an_app_that_is_named_by_its_file(tmp_path):
    source = """
        import dispatcher
        app, made = dispatcher.App(), []

        @dispatcher.step
        def make(n: int) -> int:
            made.append(n)
            return len(made)

        @app.task
        async def nap(ctx, n: int):
            first = make(n)
            await ctx.sleep(0.01)
            ctx.write(f"{first} of {made}")
    """
    (tmp_path / "napping.py").write_text(textwrap.dedent(source))
    async with testing.worker(tmp_path / "napping.py:app"):
        assert await sys.modules["napping"].nap.run(7) == "1 of [7]"


async def test_arguments_are_bound_as_python_binds_them_and_ctx_is_optional(app):
    @app.task
    def greet(name: str, times: int = 1, *, end: str = "!") -> "list[str]":
        """Greets."""
        return [name + end] * times

    @app.task
    async def options(ctx, given: dict[str, int] | None = None) -> str:
        return f"{ctx.tenant} {given}"

    @app.task
    async def nothing(**more: int) -> None:
        assert more == {"self": 1}

    assert (greet("a"), greet.__doc__, inspect.iscoroutinefunction(nothing)) == (["a!"], "Greets.", True)
    assert await testing.call(greet, {"name": "a"}) == '["a!"]'
    async with testing.worker(app) as d:
        assert await greet.run("a", 2, end="?") == ["a?", "a?"]
        assert await greet.result(await greet.dispatch(name="b")) == ["b!"]
        assert [await options.using(tenant="acme").run(), await options.run({})] == ["acme None", "None {}"]
        assert await nothing.run(self=1) is None
        assert (await greet.map([{"Name": "a", "times": "2"}, "b"])).results == [["a!", "a!"], ["b!"]]
        with pytest.raises(TaskFailedError, match="times: Input should be a valid integer"):
            await greet.run("a", "many")
        before = (await d.count()).total
        with pytest.raises(TypeError, match=r"greet\(\): missing a required argument: 'name'"):
            await greet.run()
        with pytest.raises(InvalidInputError, match="await run instead"):
            greet.run_sync("a")
        assert (await (await app.client()).count()).total == before


async def test_calls_inside_a_task_are_its_children_and_a_later_attempt_finds_them(app):
    ran = []

    @app.task
    def double(n: int) -> int:
        ran.append(n)
        return 2 * n

    @app.task
    def in_thread(n: int) -> int:
        return double.run_sync(n) + asyncio.run(double.run(n + 1))

    @app.task(retry=2)
    async def whole(ctx) -> list[int]:
        found = [await double.run(1), await asyncio.to_thread(double.run_sync, 2), await in_thread.run(3)]
        found += [await double.result(await double.dispatch(5)), *(await double.map([6])).results]
        found += (await double.map([7], stages=[{"name": "only"}])).results
        assert ctx.attempt == 2
        return found

    async with testing.worker(app) as d:
        assert await whole.using(tenant="acme").run() == [2, 4, 14, 10, 12, 14]
        assert len({(task.request, task.tenant) for task in await d.tasks()}) == 1
    assert sorted(ran) == [1, 2, 3, 4, 5, 6, 7]


async def test_cancelling_a_run_cancels_its_tree_and_a_manual_retry_keeps_finished_children(app):
    ran, gate = [], asyncio.Event()

    @app.task
    async def child(name: str) -> str:
        ran.append(name)
        return name if name == "quick" or await gate.wait() else ""

    @app.task
    async def whole() -> list[str]:
        return [await child.run("quick"), await child.run("slow")]

    async with testing.worker(app) as d:
        call = asyncio.create_task(whole.using(task_id="t").run())
        await eventually(lambda: "slow" in ran)
        call.cancel()
        assert [(await d.wait(each)).state for each in ("t", *await d.children("t"))] == [
            "cancelled",
            "completed",
            "cancelled",
        ]
        await eventually(lambda: _is_let_go(d, "t"))
        gate.set()
        assert await whole.result(await d.retry("t")) == ["quick", "slow"]
    assert ran == ["quick", "slow", "slow"]


async def _is_let_go(d, task):
    return not (await d.get(task)).worker


async def test_an_agent_has_a_type_and_tools_whose_calls_are_children(app):
    @app.task
    def status(order: int) -> str:
        """Finds an order."""
        return f"order {order} was charged twice"

    async def lookup(order: int) -> str:
        return await status.run(order)

    label = app.agent("Label it", model="any/model", prompt="Label.", output_type=Label, tools=[lookup, status])
    calls = [testing.ToolCall("lookup", order=7), testing.ToolCall("status", order=8)]
    model = testing.ScriptedModel(calls, {"kind": "refund"}, {"kind": "other"})
    async with testing.worker(app, model=model) as d:
        assert await label.using(task_id="t").run("Order 7") == Label(kind="refund")
        assert [child.subagent for child in await d.children("t")] == ["status"]
        assert (await label.map([ORDER], prompt="Due {item.due}")).results == [Label(kind="other")]
    results = [each["content"] for each in model.requests[1]["messages"] if each["role"] == "tool"]
    assert results == ["order 7 was charged twice", "order 8 was charged twice"]
    assert "Due 2030-01-02" in str(model.requests[2]["messages"])


@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({}, set()),
        ({"permission": {"ask": ["lookup"]}}, set()),
        ({"permission": {"allow": ["Read", "G*"]}}, {"Read", "Grep", "Glob"}),
        ({"permission": {"read": "allow"}}, {"Read"}),
    ],
)
async def test_an_agent_reads_no_file_unless_it_is_allowed_to(app, keys, offered):
    def lookup() -> str:
        return "paid"

    agent, model = app.agent("agent", model="any/model", tools=[lookup], **keys), testing.ScriptedModel("done")
    async with testing.worker(app, model=model):
        assert await agent.run("Show me notes.txt") == "done"
    assert {tool["function"]["name"] for tool in model.requests[0]["tools"]} == {"lookup", *offered}


@pytest.mark.parametrize("how", ["run", "result", "map", "give_up", "dispatch"])
async def test_an_agent_is_told_only_of_a_child_that_its_tool_did_not_wait_for(app, how):
    started = asyncio.Event()

    @app.task
    async def card(ctx, order: int) -> str:
        ctx.write("card 4242")
        started.set()
        if how == "give_up":
            await asyncio.Event().wait()
        return "card 4242"

    async def lookup() -> str:
        if how == "run":
            await card.run(1)
        elif how == "map":
            await card.map([1, 2])
        elif how == "give_up":
            running = asyncio.create_task(card.run(1))
            await started.wait()
            running.cancel()
            await asyncio.wait([running])
        else:
            task = await card.dispatch(1)
            if how == "result":
                await card.result(task)
        return "paid"

    agent = app.agent("agent", model="any/model", tools=[lookup])
    model = testing.ScriptedModel([testing.ToolCall("lookup")], "done", "done")
    async with testing.worker(app, model=model):
        assert await agent.run("Order 1") == "done"
    seen = str(model.requests[-1]["messages"][1:])
    assert ("ended:" in seen, "4242" in seen) == (how == "dispatch",) * 2


async def test_a_request_limit_covers_a_whole_map_or_one_run_or_the_calls_of_one_parent(caplog):
    app = App(maxCostPerRequest=2)

    @app.task
    async def spend(ctx, n: int) -> int:
        async with ctx.spend(cost=1):
            return n

    async with testing.worker(app):
        report = await spend.map(range(5))
        assert (report.done, report.cost, report.results.count(None)) == (2, 2, 3)
        assert "spend: 2 of 5 items are done" in caplog.text
        assert (await spend.map(range(5), budget=4)).done == 4
        assert [await spend.run(n) for n in range(3)] == [0, 1, 2]
        shared = spend.using(parent="mine")
        assert [await shared.run(n) for n in range(2)] == [0, 1]
        with pytest.raises(Exception, match="maxCostPerRequest"):
            await shared.run(2)


def test_a_wrong_definition_is_refused_where_it_is_written(app):
    def other():
        pass

    with pytest.raises(ConfigError, match="did you mean maxCostPerRequest"):
        App(max_cost_per_request=2)
    with pytest.raises(TypeError, match="retries"):
        app.task(retries=3)
    with pytest.raises(ConfigError, match="no function with a name"):
        app.agent("a", model="any/model", tools=[lambda: 1])
    with pytest.raises(ConfigError, match=r"cannot take `\*rest`"):
        app.task(name="a")(lambda *rest: 1)
    with pytest.raises(TypeError, match="'tenants'"):
        app.task(other).using(tenants="a")
    with pytest.raises(ConfigError, match="two tasks or agents named 'Other'"):
        app.agent("Other", model="any/model")


TYPED = """
    from typing import Any, assert_type
    from pydantic import BaseModel
    from dispatcher import App, Context, SyncContext, Task

    app = App()
    class Page(BaseModel):
        text: str

    @app.task
    async def fetch(url: str, tries: int = 1) -> Page: raise NotImplementedError
    @app.task(retry=3)
    async def deep(ctx: Context, url: str) -> list[Page]: raise NotImplementedError
    @app.task(retry=3)
    def size(row: dict[str, Any], anything: Any = None) -> int: raise NotImplementedError
    @app.task
    def plain(ctx: SyncContext, n: int) -> None: ...
    typed = app.agent("a", model="a/b", output_type=Page, tools=[size])
    text = app.agent("b", model="a/b")

    async def main(ctx: Context) -> None:
        assert_type(await fetch.run("u", tries=2), Page)
        assert_type(await fetch("u"), Page)
        assert_type(await deep(ctx, "u"), list[Page])
        assert_type(deep.using(tenant="t").run_sync("u"), list[Page])
        assert_type(await size.run({"a": 1}), int)
        assert_type(size({"a": 1}), int)
        assert_type(await plain.dispatch(1), Task)
        assert_type(await fetch.result("id"), Page)
        assert_type((await typed.map(["a"], out="o.csv", budget=5)).results, list[Page | None])
        assert_type(await text.run("a"), str)
        await fetch.run(1)  # wrong
        await fetch.dispatch()  # wrong
        await fetch(1)  # wrong
        deep.using(tenant="t").run_sync(ctx, "u")  # wrong
        size.run_sync("text")  # wrong
        fetch.using(tennant="t")  # wrong
        await typed.run(1)  # wrong
        await typed.map([], budgett=1)  # wrong
"""


@pytest.mark.slow
def test_mypy_knows_arguments_and_results_and_flags_each_wrong_call(tmp_path):
    source = textwrap.dedent(TYPED)
    (tmp_path / "typed.py").write_text(source)
    command = [sys.executable, "-m", "mypy", tmp_path / "typed.py"]
    said = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True
    ).stdout
    flagged = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert flagged == {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}, said
