import asyncio
import json
import os
import sys
from pathlib import Path

import pytest

from dispatcher.config import load_role
from dispatcher.errors import TaskFailedError
from workers.toolbox.servers import Servers

DOCS = [sys.executable, str(Path(__file__).parents[2] / "support/docs_server.py")]


def servers_of(folder, **mcp):
    (folder / "role.yaml").write_text(json.dumps({"name": "r", "mcp": mcp}))
    return Servers(load_role(folder / "role.yaml"))


async def test_a_server_is_shared_started_again_after_a_crash_and_stopped_with_the_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    async with servers_of(tmp_path, docs={"command": DOCS, "env": {"GIVEN": "yes"}}) as servers:
        (lookup, who, crash), (_, who_again, _) = await asyncio.gather(servers.tools("docs"), servers.tools("docs"))
        assert (lookup.name, lookup.description) == ("docs_lookup", "Look a word up.")
        assert who.name.startswith("docs_who_am_i_")
        assert (await lookup.call(None, {"word": "slot"})).text == "slot is defined. "
        assert (await lookup.call(None, {})).is_error

        first = (await who.call(None, {})).text
        assert first.endswith(" yes None")
        assert (await who_again.call(None, {})).text == first

        assert "'docs' failed" in (await crash.call(None, {})).text
        second = (await who.call(None, {})).text
        assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(int(second.split()[0]), 0)


@pytest.mark.parametrize("command", [["no-such-program"], ["true"]])
async def test_a_server_that_does_not_start_is_named(tmp_path, command):
    async with servers_of(tmp_path, docs={"command": command}) as servers:
        with pytest.raises(TaskFailedError, match="The MCP server 'docs' did not start"):
            await servers.tools("docs")
