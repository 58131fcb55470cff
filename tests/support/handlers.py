"""Handlers that many tests use. A role names them as `tests.support.handlers:echo`."""

from tests.support.gates import gate, tell, wait_at


async def echo(ctx):
    return ctx.prompt


async def hold(ctx):
    """Tells "started" its prompt, and returns it once the gate of that name is open."""
    tell("started", ctx.prompt)
    await gate(ctx.prompt)
    return ctx.prompt


def hold_in_thread(ctx):
    tell("started", ctx.prompt)
    wait_at(ctx.prompt)
    return ctx.prompt


async def fail(ctx):
    raise ValueError(ctx.prompt)
