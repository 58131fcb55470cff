"""Checks what a person sends from a page: that its target is still as they saw it, and that its values can work."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from pydantic import Field

from dispatcher.config import EFFORTS, FleetConfig, SettingError
from dispatcher.config.fleet import as_text, listed_model, with_typed_values
from dispatcher.config.role import matching_rule
from dispatcher.config.values import nearest
from dispatcher.tools.listing import planner_tool, with_tool
from dispatcher.types import Status
from dispatcher.web.access import ChangedError
from dispatcher.web.site import Body


class Action(Body):
    """The body of an action that a person may have chosen some time ago, or that a page may send again."""

    seen: dict[str, Any] = Field(default={}, max_length=2000)
    """Fields of the target, as they were shown. If one has changed since, the answer is a 409."""

    def require_unchanged(self, now: Mapping[str, Any], wanted: Mapping[str, Any] = MappingProxyType({})) -> None:
        """Raises ChangedError unless each field is as it was seen, or already as the action wants it.

        So an action whose reply was lost can be sent again, and yet cannot undo what someone else did in between.
        """
        changed = {
            key: now.get(key) for key, was in self.seen.items() if now.get(key) not in (was, wanted.get(key, was))
        }
        if changed:
            news = ", ".join(f"{key} is now {as_text(value):.200}" for key, value in changed.items())
            raise ChangedError(f"it has changed since you saw it: {news}", changed)


class SettingEdits(Action):
    """In `seen`, a setting is under its key, and whether the planner is denied a tool under `tools.NAME`."""

    values: dict[str, Any] = Field(default={})
    """Live values by key. null or "" unsets one."""
    deny_tools: dict[str, bool] = Field(default={}, max_length=1000)
    """Tools to deny the planner (true) or to give it (false). Its other tools stay as they are."""

    def applied_to(self, config: FleetConfig, status: Status) -> FleetConfig:
        """A form is saved whole, so the result must work. Values that are set one by one need not."""
        changed = with_typed_values(config, self.values)
        _check_tool_names(config, changed, status)
        for name, deny in self.deny_tools.items():
            changed = with_tool(changed, status, name, deny=deny)
        self.require_unchanged(self._shown(config, status), self._shown(changed, status))
        _check_models(config, changed)
        _check_efforts(config, changed, status)
        return changed

    def _shown(self, config: FleetConfig, status: Status) -> dict[str, Any]:
        tools = {f"tools.{name}": planner_tool(name, config.settings, status).denied for name in self.deny_tools}
        return {key: each["value"] for key, each in config.describe()["settings"].items()} | tools


def check_cost_limit(config: FleetConfig, key: str) -> None:
    """Refuses a tenant's or a request's cost limit if an agent's model has no price, as the settings do their own."""
    for model in config.agent_models:
        if not config.has_price(model):
            advice = "give it `price: {input: USD, output: USD}` under `models:` (0 if it is free)"
            raise SettingError(f"{model} has no known price, so its tasks would fail under this limit: {advice}", key)


def _check_models(before: FleetConfig, after: FleetConfig) -> None:
    """Refuses a change after which every task of the planner, or every delegated one, would fail."""
    in_file = FleetConfig(after.published)  # going back to the role's own values is always allowed

    def route(config: FleetConfig) -> tuple[str | None, str | None]:
        return config.settings.worker_provider, config.settings.worker_model

    provider, name = route(after)
    if route(after) not in (route(before), route(in_file)):
        if provider and not name:
            raise SettingError(f"the provider {provider} needs a model as well", "workerModel")
        if name and not after.delegate_model:
            raise SettingError(f"{name} needs a provider, or the form provider/model", "workerProvider")
    named = {"workerProvider" if name == route(before)[1] else "workerModel": after.delegate_model}
    known = [*before.models, *in_file.models]
    for key, model in (named | {"plannerModel": after.planner_model}).items():
        if model and model not in known and not listed_model(model):
            match = nearest(model, known, cutoff=0.7)
            advice = f"did you mean {match}?" if match else "check the name, or list it under models: in the role file"
            raise SettingError(f"{model} is neither in the role nor a known model; {advice}", key)


def _check_efforts(before: FleetConfig, after: FleetConfig, status: Status) -> None:
    """Refuses an effort that a worker cannot send to the model. Only workers know the role's temperature."""

    def efforts(config: FleetConfig) -> dict[str, tuple[str | None, str | None]]:
        return {
            "plannerReasoningEffort": (config.planner_model, config.planner_effort),
            "workerReasoningEffort": (config.delegate_model, config.settings.worker_reasoning_effort),
        }

    for key, (model, effort) in efforts(after).items():
        refused = {each for worker in status.workers for each in worker.refused_efforts.get(model or "", ())}
        is_new = (model, effort) not in (efforts(before)[key], efforts(FleetConfig(after.published))[key])
        if is_new and effort in refused:
            others = ", ".join(each for each in EFFORTS if each not in refused) or "none"
            problem = f"{model} cannot take the effort {effort}, with the role's temperature, top_p and output cap"
            raise SettingError(f"{problem}. Efforts that it can take: {others}", key)


def _check_tool_names(before: FleetConfig, after: FleetConfig, status: Status) -> None:
    """Refuses a new rule that matches none of the tools that the workers have published."""
    tools = sorted({name for worker in status.workers for name in worker.tools})
    for key, field in (("deniedTools", "denied_tools"), ("allowedTools", "allowed_tools")):
        earlier = (*getattr(before.settings, field), *getattr(after.published.settings, field))
        for rule in getattr(after.settings, field):
            if tools and rule not in earlier and not any(matching_rule(name, [rule]) for name in tools):
                match = nearest(rule, tools)
                raise SettingError(f"no tool is named {rule}" + (f"; did you mean {match}?" if match else ""), key)
