"""A budget against a real model, by its server's own count. It downloads 260 MB once: TEST_REAL_MODEL=1 opts in."""

import os
import re
import subprocess
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

from tests.support.agents import NO_TOOLS, ROOMY, agent_role, ended
from tests.support.fleet import ROOT

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TEST_REAL_MODEL"), reason="set TEST_REAL_MODEL=1"),
    pytest.mark.timeout(900),
]
LIMIT = 400


@pytest.fixture
def model():
    with subprocess.Popen([ROOT / "ops/dev", "model"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = server.stdout.readline().decode().strip()
        assert url, "the model could not be downloaded"
        yield SimpleNamespace(url=url)
        server.stdin.close()


def tokens_predicted(model):
    with urlopen(model.url.removesuffix("/v1") + "/metrics") as reply:
        return int(re.search(r"^llamacpp:tokens_predicted_total (\d+)", reply.read().decode(), re.MULTILINE)[1])


async def test_an_output_budget_is_not_passed(fleet, model):
    limits = ROOMY | {"maxConcurrent": 4, "maxOutputTokensPerRequest": LIMIT}
    agent_role(fleet, model, "local/smol", agent=NO_TOOLS, model={"maxOutputTokens": 64}, **limits)
    before = tokens_predicted(model)
    await fleet.publish()
    tasks = [await fleet.client.dispatch("agent", f"Tell a story about {n} cats.", parent="req") for n in range(2, 42)]
    await fleet.workers(3)

    tasks = await ended(fleet, tasks)
    predicted, usage = tokens_predicted(model) - before, await fleet.client.usage("req")
    print(f"the server predicted {predicted} tokens, and {usage.output_tokens} of {LIMIT} were charged")
    assert 0.9 * LIMIT <= predicted <= LIMIT
    assert usage.output_tokens == predicted
    assert any(task.error and task.error.code == "budget_exceeded" for task in tasks)
