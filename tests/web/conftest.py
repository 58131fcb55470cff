import pytest

from tests.support.web import serving


@pytest.fixture
async def http(fleet):
    """A client of a server on the fleet's Redis."""
    async with serving(fleet) as http:
        yield http
