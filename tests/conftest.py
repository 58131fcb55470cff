import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.fleet import Fleet  # noqa: E402
from tests.support.servers import RedisServer  # noqa: E402

Fleet.forks = True

# A shell ignores these for a job in the background, and the processes that tests signal would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def fleet(server, tmp_path):
    async with Fleet(server, tmp_path) as fleet:
        yield fleet
