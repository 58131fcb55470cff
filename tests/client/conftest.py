import pytest

from tests.support.stage import Stage


@pytest.fixture
async def stage(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        await stage.set()
        yield stage
