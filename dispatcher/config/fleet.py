"""Works out the settings in force for a fleet: what a role publishes to Redis, with the live values on top."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field
from pydantic.alias_generators import to_snake

from dispatcher.config.schedules import Schedule
from dispatcher.config.settings import ModelLimits, PlannerSettings, Settings
from dispatcher.config.values import (
    ConfigBlock,
    Effort,
    EffortName,
    SettingError,
    plain,
    unknown_name,
    validated,
)
from dispatcher.limits import FIRST_AUTO_SLOTS
from dispatcher.names import DELEGATE, PLANNER, Kind
from dispatcher.support.text import text_or_json

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


DEFAULT_MODEL = "default"

SettingSource = Literal["live", "environment", "file", "preset", "default"]

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_SET_BY_USER = ("live", "environment", "file")
_COST_KEYS = tuple(key for key in Settings.keys_in_files() if key.startswith("maxCostPer"))
_POOL_KEYS = ("maxConcurrent", "syncReservedSlots", "maxQueueDepth", "maxActivePerParent")


class PublishedSubagent(ConfigBlock):
    id: str
    aliases: tuple[str, ...] = ()  # its other spellings; one that several subagents share is ambiguous
    description: str = ""
    model: str = DEFAULT_MODEL
    kind: Kind = "agent"


class Published(ConfigBlock):
    """The part of a role that goes to Redis: limits, routes and schedules. No system prompt, code or secret does."""

    name: str = "role"
    settings: Settings = Field(default_factory=Settings)  # syncReservedSlots is not yet lowered to fit maxConcurrent
    sources: dict[str, SettingSource] = Field(default_factory=dict)  # of each setting that is not a default
    models: dict[str, ModelLimits] = Field(default_factory=dict)
    subagents: tuple[PublishedSubagent, ...] = ()
    planner_model: str | None = None
    planner_effort: Effort = None
    priced: tuple[str, ...] = ()  # the model keys that have a price under `models:`
    fallbacks: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    on_end: str | None = None  # a subagent's id
    schedules: dict[str, Schedule] = Field(default_factory=dict)
    applied: bool = False  # published on purpose, as by `config apply`, so no starting worker replaces it
    # A local stack's default for limits that nobody has set: this many slots on every model, or "auto" on agents'.
    own_slots: int | Literal["auto"] | None = None

    def values(self) -> dict[str, Any]:
        """Returns every value that a live value can override, as JSON under the live value's key."""
        values = self.settings.model_dump(mode="json")
        values |= {"plannerModel": self.planner_model, "plannerReasoningEffort": self.planner_effort}
        for model, limits in self.models.items():
            values |= {f"models.{model}.{key}": value for key, value in limits.model_dump(exclude_none=True).items()}
        return values

    def differences(self, other: Published) -> list[str]:
        """Lists what would act differently under `other`, one line each, as "KEY: this value -> the other's"."""
        ours, theirs = self._comparable(), other._comparable()
        return [
            f"{plain(key)}: {ours.get(key, 'none')} -> {theirs.get(key, 'none')}"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]

    def _comparable(self) -> dict[str, str]:
        values = {key: as_text(value) for key, value in self.values().items()}
        values["role name"] = self.name
        values |= {"onEnd": self.on_end} if self.on_end else {}
        values |= {f"schedule {name}": each.model_dump_json(exclude_none=True) for name, each in self.schedules.items()}
        values |= {f"subagent {each.id}": f"{each.kind} on {each.model}" for each in self.subagents}
        values |= {f"models.{model}.price": "set" for model in self.priced}
        values |= {f"models.{model}.fallback": ", ".join(others) for model, others in self.fallbacks.items()}
        return values


@dataclass(frozen=True)
class Pool:
    """The limits of one model key."""

    max_concurrent: int
    sync_reserved_slots: int
    max_queue_depth: int
    max_active_per_parent: int
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    auto: bool = False  # the numbers above are where the pool starts, and `status` has the present ones
    soft_cap: bool = False  # maxActivePerParent holds a parent back only while another waits
    depth_follows: bool = False  # maxQueueDepth grows with the slots


class FleetConfig:
    """The settings in force. Making one raises SettingError if a live value is bad, or does not fit the others."""

    def __init__(self, published: Published, live: Mapping[str, object] = _NOTHING) -> None:
        self.published = published
        self.live: dict[str, Any] = {key: _read_live(key, value) for key, value in live.items()}

        self._values = published.values()
        self.sources: dict[str, SettingSource] = {key: self._published_source(key) for key in self._values}
        self._values |= self.live
        self.sources |= dict.fromkeys(self.live, "live")

        self.planner_model: str | None = self._values["plannerModel"]
        self.planner_effort: EffortName | None = self._values["plannerReasoningEffort"]
        of_agents = filter(None, (*self.agent_models, self.planner_model)) if published.own_slots == "auto" else ()
        self._auto_by_default = set(of_agents) - self.program_models
        limited = {model for key in self._values if (model := _split_key(key)[0])} | self._auto_by_default
        self._pools = {model: self._pool_limits(model) for model in ["*", *sorted(limited)]}
        self._values["syncReservedSlots"] = self._pools["*"]["syncReservedSlots"]
        self.settings = Settings.model_validate({key: self._values[key] for key in Settings.keys_in_files()})

    @property
    def delegate_model(self) -> str | None:
        """The model key of unnamed subagents. `workerModel` alone will do when it is written provider/model."""
        provider, model = self._values["workerProvider"], self._values["workerModel"]
        if provider and model:
            return f"{provider}/{model}"
        return model if model and "/" in model else None

    @property
    def models(self) -> list[str]:
        """Every model key that the role or a live value names."""
        named = {each.model for each in self.published.subagents} | {self.planner_model, self.delegate_model}
        named.update(*self.published.fallbacks.values())
        return sorted(key for key in {*named, *self.published.models, *self._pools} if key and key != "*")

    @property
    def agent_models(self) -> list[str]:
        """The models of the agents, named or delegated, and their fallbacks. The optional planner's is left out."""
        named = [each.model for each in self.published.subagents if each.kind == "agent"]
        own = {key for key in (*named, self.delegate_model) if key}
        return sorted(own.union(*(self.published.fallbacks.get(key, ()) for key in own)))

    @property
    def program_models(self) -> set[str]:
        """The models whose slots also limit how many programs run at once."""
        return {each.model for each in self.published.subagents if each.kind not in ("agent", "handler")}

    @property
    def cost_limit(self) -> str | None:
        """The name of a cost limit that is set, if any is."""
        return next((name for name in _COST_KEYS if self._values[name] is not None), None)

    def pool(self, model: str) -> Pool:
        limits = self._pools.get(model, self._pools["*"])
        return Pool(**{to_snake(key): value for key, value in limits.items()})

    def is_auto(self, model: str) -> bool:
        return "auto" in self._pools.get(model, self._pools["*"])

    def has_price(self, model: str) -> bool:
        return model in self.published.priced or listed_model(model) is not None

    def check_prices(self, models: Iterable[str] | None = None, *, key: str = "") -> None:
        """Refuses a cost limit if an agent's model has no price. Loading prices is slow, so `__init__` skips this."""
        limit = self.cost_limit
        for model in self.agent_models if models is None else models:
            if limit and not self.has_price(model):
                raise SettingError(
                    f"{limit} ({self.sources[limit]}) cannot hold, as {model} has no known price: check its name, or "
                    "give it `price: {input: USD, output: USD}` under `models:` (0 if it is free)",
                    key or limit,
                )

    def overrides(self) -> list[str]:
        """Returns a line for each live value that overrides a different one in the file or the environment."""
        below = self.published.values()
        origins = {"environment": "the environment", "file": "the role file", "preset": "the role file's preset"}
        return [
            f"{key} is {as_text(value)} (live), overriding {as_text(below[key])} from {origins[source]}"
            for key, value in sorted(self.live.items())
            if key in below and value != below[key] and (source := self._published_source(key)) in origins
        ]

    def with_live(self, set: Mapping[str, object] = _NOTHING, unset: Iterable[str] = ()) -> FleetConfig:
        """Returns a copy with live values changed, or raises a SettingError whose `key` names the bad one."""
        live = dict(self.live)
        for key in unset:
            if key not in live:
                self._check_key(key)
            live.pop(key, None)
        for key in set:
            self._check_key(key)
        try:
            changed = FleetConfig(self.published, live | dict(set))
        except _NoBackgroundSlotError as error:
            # Two keys conflict: blame the one that was just changed.
            raise SettingError(str(error), error.other if error.other in set else error.key) from None

        # Check only the prices that this change touches, so that a model that already lacks one blocks no other change.
        for key in (*_COST_KEYS, "workerModel", "workerProvider", "plannerModel"):
            if changed._values[key] not in (None, self._values[key]):
                own = changed.planner_model if key == "plannerModel" else changed.delegate_model
                changed.check_prices(changed.agent_models if key in _COST_KEYS else filter(None, [own]), key=key)
        return changed

    def describe(self) -> dict[str, Any]:
        """Returns the JSON of `config show --json`."""
        return {
            "role": self.published.name,
            "settings": {key: {"value": value, "source": self.sources[key]} for key, value in self._values.items()},
            "subagents": [each.model_dump(mode="json") for each in self.published.subagents],
        }

    def stored(self) -> dict[str, Any]:
        """Returns the settings in the form that the Redis functions read."""
        derived = {"pools": self._pools, "routes": self._routes(), "priced": dict.fromkeys(self.published.priced, True)}
        schedules = {name: each.stored() for name, each in self.published.schedules.items()}
        own_tasks = {"onEnd": self.published.on_end, "schedules": schedules or None}
        return self.settings.model_dump(mode="json") | derived | own_tasks

    def _routes(self) -> dict[str, dict[str, Any]]:
        routes: dict[str, dict[str, Any]] = {}
        sharing: dict[str, list[str]] = {}
        for each in self.published.subagents:
            routes[each.id] = {"id": each.id, "model": each.model, "kind": each.kind}
            for alias in each.aliases:
                sharing.setdefault(alias, []).append(each.id)
        for alias, ids in sharing.items():
            routes.setdefault(alias, routes[ids[0]] if len(ids) == 1 else {"ambiguous": ids})
        for name, model in ((PLANNER, self.planner_model), (DELEGATE, self.delegate_model)):
            if model:
                routes[name] = {"id": name, "model": model, "kind": "agent"}
        return routes

    def _published_source(self, key: str) -> SettingSource:
        return self.published.sources.get(key, "file" if key.startswith("models.") else "default")

    def _pool_limits(self, model: str) -> dict[str, Any]:
        """Works out a model's limits: its own where it has them, else the general ones. "*" is any other model.

        A sync reserve that leaves no background slot is lowered, unless the user set it, which is an error.
        """
        key_of = {key: key for key in _POOL_KEYS}
        for key in ModelLimits.keys_in_files():
            if self._values.get(own := f"models.{model}.{key}") is not None:
                key_of[key] = own
        limits = {key: self._values[name] for key, name in key_of.items()}
        unset = {key for key in _POOL_KEYS if self.sources[key_of[key]] == "default"}
        if isinstance(slots := self.published.own_slots, int):
            needed = {"maxConcurrent": slots + limits["syncReservedSlots"], "maxActivePerParent": slots}
            needed["maxQueueDepth"] = 2 * slots
            limits |= {key: max(limits[key], needed[key]) for key in unset & needed.keys()}
        if limits["maxConcurrent"] == "auto" or ("maxConcurrent" in unset and model in self._auto_by_default):
            limits |= {"auto": True, "maxConcurrent": FIRST_AUTO_SLOTS + limits["syncReservedSlots"]}
            limits |= {"softCap": "maxActivePerParent" in unset, "depthFollows": "maxQueueDepth" in unset}
        if limits["syncReservedSlots"] >= limits["maxConcurrent"]:
            reserve, size = key_of["syncReservedSlots"], key_of["maxConcurrent"]
            if self.sources[reserve] in _SET_BY_USER:
                first, second = (f"{key} ({self._values[key]}, {self.sources[key]})" for key in (reserve, size))
                smaller = "syncReservedSlots" if model == "*" else f"models.{model}.syncReservedSlots"
                problem = f"{first} leaves no background slot of {second}: set a smaller {smaller}, or raise {size}"
                raise _NoBackgroundSlotError(problem, reserve, size)
            limits["syncReservedSlots"] = limits["maxConcurrent"] - 1
        return limits

    def _check_key(self, key: str) -> None:
        valid = [*Settings.keys_in_files(), *PlannerSettings.keys_in_files()]
        valid += [f"models.{model}.{name}" for model in self.models for name in ModelLimits.keys_in_files()]
        if key == "preset":
            raise SettingError("a preset cannot be a live value: name it in role.yaml and run `config apply`", key)
        if key not in valid:
            raise unknown_name("", key, valid, "setting")


def as_text(value: object) -> str:
    """Writes a setting's value for people, in a form that `config set` reads back."""
    return "none" if value is None else text_or_json(value)


@cache
def listed_model(key: str) -> ModelInfo | None:
    """Looks `provider/model` up in genai-prices. Returns None if it is unknown, or has no price for tokens."""
    from genai_prices.data_snapshot import get_snapshot  # its table takes a while to load, and most roles need none

    provider, _, name = key.partition("/")
    try:
        model = get_snapshot().find_provider_model(name, None, provider, None)[1]
    except LookupError:
        return None
    return None if model.get_prices(datetime.now(UTC)).input_mtok is None else model


class _NoBackgroundSlotError(SettingError):
    """The sync reserve (`key`) takes every slot of a pool's size (`other`)."""

    def __init__(self, message: str, key: str = "", other: str = "") -> None:
        super().__init__(message, key)
        self.other = other


def _split_key(key: str) -> tuple[str, str]:
    """Splits `models.MODEL.LIMIT` at its last dot, since MODEL may hold dots. Any other key has the model ""."""
    if not key.startswith("models."):
        return "", key
    model, _, name = key.removeprefix("models.").rpartition(".")
    return model, name


def _read_live(key: str, value: object) -> Any:
    model, name = _split_key(key)
    block: type[ConfigBlock] = Settings
    if model:
        block = ModelLimits
    elif name in PlannerSettings.keys_in_files():
        block = PlannerSettings
    try:
        return validated(block, {name: value}, key.removesuffix(name)).model_dump(mode="json")[name]
    except SettingError as error:
        raise SettingError(str(error), key) from None


def with_typed_values(config: FleetConfig, typed: Mapping[str, Any]) -> FleetConfig:
    """Sets each typed value as a live value, and unsets those that are null or blank."""
    values = {key: value for key, value in typed.items() if value is not None and str(value).strip()}
    return config.with_live(values, typed.keys() - values.keys())
