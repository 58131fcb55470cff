"""The handlers of the work that a dump holds. The gate "go" is shut when it is recorded, and open when it is loaded."""

from tests.support.gates import gate, tell


async def work(ctx):
    tell("ran", ctx.prompt)
    if ctx.prompt.startswith("hold"):
        await gate("go")
    return " ".join([ctx.prompt, *(f"{path.name}={path.read_text('utf-8')}" for path in ctx.inputs)])


async def resume(ctx):
    saved = await ctx.checkpoint()
    await ctx.checkpoint({"saved by attempt": ctx.attempt})
    async with ctx.spend(cost=0.25):
        tell("spending")
        await gate("go")
    return {"checkpoint": saved, "messages": await ctx.messages()}


async def lead(ctx):
    return f"{await ctx.run('work', 'first child')}, {await ctx.run('work', 'hold the second child')}"


async def long(ctx):
    return ctx.prompt * 4001
