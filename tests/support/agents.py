"""A fleet whose role has one agent on a scripted provider."""

import asyncio

# One key for each protocol.
OPENAI, ANTHROPIC = PROTOCOLS = ("local/m", "anthropic/m")
NO_TOOLS = {"permission": {"deny": ["*"]}}
ROOMY = {"maxConcurrent": 200, "syncReservedSlots": 0, "maxActivePerParent": 200, "maxQueueDepth": 1000}


def agent_role(fleet, provider, key=OPENAI, *, agent=None, model=None, others=(), handlers=None, **settings):
    """Writes a role with the subagent "agent". `agent` and `model` add to its entry and to that of its model."""
    subagents = [{"name": "agent", "prompt": "Be brief.", **(agent or {})}, *others]
    top = {"model": key, "models": {key: {"baseUrl": provider.url, **(model or {})}}}
    fleet.role(subagents, handlers=handlers, top=top, **settings)


async def start(fleet, count, subagent="agent", parent="req", **options):
    """Dispatches tasks in order, with the prompts "0", "1" and so on."""
    return [await fleet.client.dispatch(subagent, str(n), parent=parent, **options) for n in range(count)]


async def ended(fleet, tasks):
    """The tasks once they have ended and their workers have let go of them."""
    await asyncio.gather(*(fleet.client.wait(task.id, 120) for task in tasks))
    return [await fleet.until(task, worker=None) for task in tasks]


async def outcome(fleet, prompt="go", subagent="agent", parent="req", **options):
    """Runs one task, and gives it with its output."""
    (task,) = await ended(fleet, [await fleet.client.dispatch(subagent, prompt, parent=parent, **options)])
    return task, await text_of(fleet, task)


async def text_of(fleet, task):
    await ended(fleet, [task])
    return (await fleet.client.output(task.id)).text


def in_turn(*replies):
    """A provider's script that gives these replies, one a call."""
    return lambda call: replies[call.number]
