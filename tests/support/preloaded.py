"""What the fork server loads once, so that no process that it forks has to. See forkserver.py."""

from importlib import import_module

from dispatcher.support.startup import collector_paused

MODULES = [
    "dispatcher.web.app",  # first, as pydantic searches every loaded module for the source of each of its models
    "pytest",
    "rich.live",
    "dispatcher.local.stack",
    "tests.support.forkserver",
    "tests.support.handlers",
    "workers.gateway.server",
    "workers.process.pool",
    "workers.process.sweeper",
    "workers.runners.agent",
    "workers.runners.handler",
    "pydantic_ai.models.openai",
    "pydantic_ai.models.anthropic",
]

with collector_paused():
    for name in MODULES:
        import_module(name)
    import_module("dispatcher.cli").build_app()
