"""The reference pages name what the code has, and nothing else."""

import pkgutil
import re
from itertools import takewhile
from types import CodeType
from typing import get_args

import pytest

import dispatcher
import workers
from dispatcher import Dispatcher, errors
from dispatcher.client.specs import TaskOptions
from dispatcher.store import library
from dispatcher.types import WaitingOn
from ops import reference
from tests.deploy import dumps
from tests.support.fleet import ROOT, Fleet
from tests.support.manual import text_of

LUA = ROOT / "dispatcher/store/lua"
ASKS = "async def asks(ctx): return await ctx.ask('Which?')"


def column(text, number=0):
    """What is quoted in one column of the text's tables."""
    cells = [line.split("|")[number + 1] for line in text.splitlines() if line.startswith("| `")]
    return set(re.findall("`(.*?)`", "".join(cells)))


def strings(constant):
    """Yields the strings in compiled code, which has no comments and has joined the strings that span lines."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in getattr(constant, "co_consts", constant):
            yield from strings(each)


@pytest.fixture(scope="module")
def python_strings():
    """Maps each module to its strings, for what no type can tell: the words of a message, or that a code is in use."""
    return {
        name: set(strings(finder.find_spec(name).loader.get_code(name)))
        for package in (dispatcher, workers)
        for finder, name, _ in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    }


@pytest.fixture(scope="module")
def lua():
    return re.sub(r"(?m)^ *--.*", "", library.source())


def test_every_option_of_a_task_is_listed():
    assert column(text_of("docs/tasks.md#options")) == {"subagent", "prompt", "parent", *TaskOptions.__optional_keys__}


def test_every_reason_to_wait_is_listed():
    assert column(text_of("docs/tasks.md#why-a-task-waits")) - {"waiting_on"} == set(get_args(WaitingOn))


def test_every_error_code_is_listed():
    assert column(text_of("docs/tasks.md#error-codes"), 1) == set(get_args(errors.ErrorCode))


def test_the_lua_ends_tasks_only_with_listed_codes(lua):
    """Reads the Lua's text, since Lua has no types. mypy checks the Python."""
    found = set(re.findall(r"exits\.finish\(\{ \w+ \}, '\w+', '(\w+)'", lua))
    assert len(found) > 5
    assert found <= set(get_args(errors.ErrorCode))


def test_every_error_code_is_in_use(python_strings, lua):
    used = {kind.code for kind in vars(errors).values() if hasattr(kind, "code")}
    used = used.union(*(found for module, found in python_strings.items() if module != errors.__name__))
    assert [code for code in get_args(errors.ErrorCode) if code not in used and f"'{code}'" not in lua] == []


def test_each_message_that_the_manual_quotes_is_a_string_of_the_code(python_strings, lua):
    texts = {lua}.union(*python_strings.values())
    first_cells = re.findall(r"^\| (`.*?) \|", text_of("docs/incidents.md#troubleshooting"), re.MULTILINE)
    parts = [part for quote in re.findall("`(.*?)`", "".join(first_cells)) for part in quote.split("…")]
    assert parts
    assert [part for part in parts if not any(part in text for text in texts)] == []


def test_every_method_of_the_client_is_named():
    page = text_of("docs/python.md")
    methods = [name for name in dir(Dispatcher) if not name.startswith("_") and name != "close"]
    assert [name for name in methods if not re.search(rf"[`.]{name}[`(]", page)] == []


def test_the_tables_of_commands_routes_and_settings_are_up_to_date():
    stale = [page.name for page, text in reference.pages().items() if page.read_text("utf-8") != text]
    assert stale == [], "run `python -m ops.reference`"


async def test_each_key_of_the_cookbook_is_one_that_the_functions_use(server, tmp_path):
    """Watches the functions while a task asks a question, and while it and a recorded fleet's work are deleted."""
    dumps.load(server.redis, dumps.dump_path(library.FORMAT).read_text("utf-8"))
    with server.redis.monitor() as monitor:
        async with Fleet(server, tmp_path) as fleet:
            fleet.role([{"name": "asks", "handler": "handlers.py:asks"}], handlers=ASKS)
            await fleet.publish()
            await fleet.worker()
            task = await fleet.client.dispatch("asks", "", parent="p", waiter_ttl_ms=60_000)
            await fleet.until(task, state="parked")
            await fleet.client.status()
            await fleet.client.answer(task, "yes")
            await fleet.client.erase(task)
        server.redis.echo("done")
        commands = takewhile(lambda each: each["command"] != "ECHO done", monitor.listen())
        used = {word for each in commands if each["client_type"] == "lua" for word in each["command"].split()}
    patterns = {key: re.sub(":[A-Z0-9]+", ":.+", key) for key in column(text_of("docs/http.md#keys"))}
    assert patterns
    assert [key for key in patterns if not any(re.fullmatch(f"dispatch:{patterns[key]}", name) for name in used)] == []


def test_each_file_and_folder_that_the_map_of_the_source_names_exists():
    page = text_of("CONTRIBUTING.md")
    paths = re.findall(r"`([\w.]+/[\w./-]*)`", page)
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path).exists() and not (LUA / path).exists()] == []
