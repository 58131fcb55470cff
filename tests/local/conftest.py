import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def solo(fleet):
    """The fleet's folder and gates, for commands that are given no Redis. They must leave no temporary file.

    Every process of a stack inherits the command's stderr, so `cli()` and `exited()`, which read it to its end, return
    only once all of them are gone.
    """
    del fleet.env["ROLEBOX_DISPATCH_REDIS_URL"]
    fleet.forks = False  # how a stack starts and stops is what these tests are about
    with tempfile.TemporaryDirectory() as temporary:
        fleet.env["TMPDIR"] = temporary
        fleet.temporary = Path(temporary)
        yield fleet
        for process in fleet.processes:
            assert process.process.returncode is not None, "the test left its own command running"
        assert list(fleet.temporary.iterdir()) == []


@pytest.fixture
def no_server(tmp_path):
    """An environment with no Redis on PATH."""
    return {"PATH": str(tmp_path / "nothing")}
