"""Every test here runs on a real server and on fakeredis, which local mode falls back to."""

import pytest

from tests.support.servers import RedisServer
from tests.support.stage import Stage


@pytest.fixture(scope="session", params=["real", "fake"])
def shared_server(request):
    with RedisServer(fake=request.param == "fake") as server:
        yield server


@pytest.fixture
async def stage(shared_server, tmp_path):
    shared_server.redis.flushall()
    async with Stage(shared_server, tmp_path) as stage:
        await stage.set()
        yield stage
