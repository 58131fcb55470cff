"""Chooses the quick tier, and defines the fixtures that several features share. A folder or file may replace one."""

import asyncio
import gc
import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from dispatcher.config import load_role  # noqa: E402
from tests.support.agents import PROTOCOLS, agent_role  # noqa: E402
from tests.support.fleet import Fleet, eventually  # noqa: E402
from tests.support.provider import Provider  # noqa: E402
from tests.support.servers import RedisServer  # noqa: E402
from tests.support.stage import Stage  # noqa: E402

Fleet.forks = True

# A shell ignores these for a job in the background, and the processes that tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a sample of every feature's tests")


def pytest_xdist_auto_num_workers():
    """Runs more tests at once than there are cores, since many of them wait for a lease, a timer or a process."""
    return os.cpu_count() + 2


def pytest_collection_modifyitems(config, items):
    """With --quick, keeps the tests that need no `fleet`, and in each file the first test that does.

    Of those, it drops any that is marked `slow`, needs a browser or a cluster, or repeats a test on fakeredis.
    """
    if not config.getoption("quick"):
        return
    os.environ.setdefault("HISTORIES", "8")  # for each state machine in model/
    first_with_a_fleet, kept, dropped = {}, [], []
    for item in items:
        sampled = "fleet" not in item.fixturenames or first_with_a_fleet.setdefault(item.path, item) is item
        slow = item.get_closest_marker("slow") or {"browser", "shared_cluster"} & set(item.fixturenames)
        on_fakeredis = hasattr(item, "callspec") and item.callspec.params.get("shared_server") == "fake"
        (kept if sampled and not slow and not on_fakeredis else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from what the test files import, which lives until the run ends."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session", params=["real", "fake"])
def shared_server(request):
    """Runs a test twice: on a real server, and on fakeredis, which local mode falls back to."""
    with RedisServer(fake=request.param == "fake") as server:
        yield server


@pytest.fixture
async def fleet(server, tmp_path):
    async with Fleet(server, tmp_path) as fleet:
        yield fleet


@pytest.fixture
async def stage(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        await stage.set()
        yield stage


@pytest.fixture
async def http(fleet):
    """Serves the web API on the fleet's Redis, and gives a client of it."""
    from tests.support.web import serving

    async with serving(fleet) as http:
        yield http


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(params=PROTOCOLS)
def key(request):
    """Runs a test once for each protocol, and gives the key of a model that speaks it."""
    return request.param


@pytest.fixture
async def serve(fleet, provider, monkeypatch):
    """Writes the role and starts a worker in this process, which has loaded the SDKs already."""
    from workers.process.worker import run_worker

    monkeypatch.setenv("TEST_GATES_URL", fleet.env["TEST_GATES_URL"])
    stop, workers = asyncio.Event(), []

    async def serve(*key, **role):
        agent_role(fleet, provider, *key, **role)
        loaded = load_role(fleet.folder, env=fleet.env)
        workers.append(asyncio.create_task(run_worker(loaded, fleet.url, fleet.namespace, stop=stop, grace=0)))
        await eventually(lambda: workers[-1].done() or fleet.redis.zcard("dispatch:workers"))
        if workers[-1].done():
            await workers.pop()

    yield serve
    stop.set()
    await asyncio.gather(*workers)
