import json

import pytest

from dispatcher.config import FleetConfig, Pool, Published, SettingError
from dispatcher.names import DELEGATE, PLANNER

ROLE = """
name: Lead
model: openai/gpt-4.1
prompt: private prompt
subagents:
  - {name: a, description: First, handler: "private.py:f", model: pool/a}
  - {name: b, command: [private-program]}
models:
  pool/a: {maxConcurrent: 1, requestsPerMinute: 60, baseUrl: "http://private", apiKeyEnv: PRIVATE}
  openai/gpt-4.1: {price: {input: 1, output: 2}}
mcp:
  docs: {command: [private-server], env: {KEY: private-key}}
dispatch:
  maxQueueDepth: 20
  maxCostPerRequest: 0.15
  deniedTools: [todo_write]
"""


@pytest.fixture
def config(load):
    return FleetConfig(load(ROLE).published)


def test_what_is_published_survives_json_and_holds_no_prompt_code_or_endpoint(config):
    text = config.published.model_dump_json()
    assert Published.model_validate_json(text) == config.published
    assert "private" not in text.lower() + json.dumps(config.stored()).lower()
    assert config.published.priced == ("openai/gpt-4.1",)


def test_differences_name_each_change_that_would_act_differently(load, config):
    changed = ROLE.replace("Depth: 20", "Depth: 21").replace("Minute: 60", "Minute: 30").replace("name: b", "name: c")
    assert config.published.differences(load(changed).published) == [
        "maxQueueDepth: 20 -> 21",
        "models.pool/a.requestsPerMinute: 60 -> 30",
        "subagent b: command on openai/gpt-4.1 -> none",
        "subagent c: none -> command on openai/gpt-4.1",
    ]


def test_a_source_a_description_or_a_prompt_is_no_difference(load, config):
    other = load(ROLE.replace("First", "1st").replace("private", "other"), ROLEBOX_DISPATCH_MAX_QUEUE_DEPTH="20")
    assert other.published != config.published
    assert config.published.differences(other.published) == []


def test_a_live_value_wins_until_it_is_unset(config):
    live = config.with_live({"maxQueueDepth": "0", "maxSteps": 7})
    assert (live.settings.max_queue_depth, live.sources["maxQueueDepth"]) == (0, "live")
    assert live.overrides() == ["maxQueueDepth is 0 (live), overriding 20 from the role file"]
    assert FleetConfig(live.published, json.loads(json.dumps(live.live))).describe() == live.describe()
    assert live.with_live(unset=["maxQueueDepth", "maxSteps", "leaseMs"]).describe() == config.describe()


def test_a_live_value_wins_over_the_environment_and_says_so(load):
    live = FleetConfig(load(ROLE, ROLEBOX_DISPATCH_MAX_QUEUE_DEPTH="30").published).with_live({"maxQueueDepth": 4})
    assert live.pool("other").max_queue_depth == 4
    assert live.overrides() == ["maxQueueDepth is 4 (live), overriding 30 from the environment"]


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("maxCostPerRequest", " 0.5 ", 0.5),
        ("maxCostPerRequest", "None", None),
        ("maxCostPerRequest", None, None),
        ("plannerOnly", "off", False),
        ("deniedTools", "Bash, Write", ["Bash", "Write"]),
        ("deniedTools", '["Bash"]', ["Bash"]),
        ("deniedTools", "[Bash, Write]", ["Bash", "Write"]),
        ("deniedTools", "", []),
        ("workerModel", "4", "4"),
        ("plannerReasoningEffort", "HIGH", "high"),
        ("workerReasoningEffort", "none", "off"),
        ("models.openai/gpt-4.1.tokensPerMinute", "1e6", 1_000_000),
    ],
)
def test_a_live_value_may_be_typed_or_json(config, key, typed, value):
    assert config.with_live({key: typed}).describe()["settings"][key] == {"value": value, "source": "live"}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("maxConcurrent", True, "must be a whole number"),
        ("maxConcurrent", None, "cannot be null"),
        ("maxCostPerRequest", float("nan"), "must be a plain number"),
        ("maxCostPerRequest", "0,5", "such as 0.5"),
        ("maxCostPerRequest", "", "an empty value"),
        ("deniedTools", [1], "printable characters"),
        ("plannerReasoningEffort", "huge", "must be one of"),
        ("syncReservedSlots", 5, "leaves no background slot"),
        ("models.pool/a.maxQueueDepth", -1, "models.pool/a.maxQueueDepth must be"),
        ("maxconcurrent", 1, "did you mean maxConcurrent?"),
        ("models.pool/b.maxConcurrent", 1, "did you mean models.pool/a.maxConcurrent?"),
        ("models.pool/a.baseUrl", "http://x", "unknown setting"),
        ("preset", "throughput", "config apply"),
    ],
)
def test_a_refused_live_value_names_its_key(config, key, value, cause):
    with pytest.raises(SettingError) as caught:
        config.with_live({"maxSteps": 1, key: value})
    assert caught.value.key == key
    assert cause in str(caught.value)


def test_of_two_keys_in_conflict_the_one_just_changed_is_blamed(load):
    with pytest.raises(SettingError) as caught:
        FleetConfig(load("dispatch: {syncReservedSlots: 2}").published).with_live({"maxConcurrent": 2})
    assert caught.value.key == "maxConcurrent"


def test_a_reserve_that_shrank_grows_back_with_the_pool(load):
    config = FleetConfig(load("dispatch: {preset: interactive, maxConcurrent: 1}").published)
    reserves = [config.with_live({"maxConcurrent": size}).pool("x").sync_reserved_slots for size in (1, 3, 9)]
    assert reserves == [0, 2, 3]


def test_a_models_own_limit_wins_over_the_general_one_even_a_live_one(config):
    live = config.with_live({"maxConcurrent": 9, "maxActivePerParent": 4})
    assert live.pool("pool/a") == Pool(1, 0, 20, 4, requests_per_minute=60)
    assert live.pool("other") == Pool(9, 1, 20, 4)
    cleared = live.with_live({"models.pool/a.maxConcurrent": "null", "models.pool/a.requestsPerMinute": "none"})
    assert cleared.pool("pool/a") == live.pool("other")


def test_a_live_limit_outlasts_its_model_and_can_still_be_unset(config):
    live = config.with_live({"models.pool/a.maxConcurrent": 3}).live
    assert FleetConfig(Published(), live).with_live(unset=list(live)).live == {}


def test_the_stored_form_has_pools_only_for_models_with_limits_of_their_own(config):
    stored = config.stored()
    general = {"maxConcurrent": 5, "syncReservedSlots": 1, "maxQueueDepth": 20, "maxActivePerParent": 3}
    assert stored["pools"] == {
        "*": general,
        "pool/a": general | {"maxConcurrent": 1, "syncReservedSlots": 0, "requestsPerMinute": 60},
    }
    assert (stored["maxCostPerRequest"], stored["maxCostPerSession"]) == (0.15, None)
    assert stored["routes"]["lead--a"] == {"id": "a", "model": "pool/a", "kind": "handler"}


def test_the_planners_route_follows_its_live_model_and_subagents_do_not(config):
    live = config.with_live({"maxCostPerRequest": None, "plannerModel": "x/y", "plannerReasoningEffort": "low"})
    assert (live.planner_model, live.planner_effort) == ("x/y", "low")
    assert [live.stored()["routes"][id]["model"] for id in (PLANNER, "b")] == ["x/y", "openai/gpt-4.1"]


@pytest.mark.parametrize(
    ("values", "model"),
    [
        ({}, None),
        ({"workerProvider": "openai"}, None),
        ({"workerModel": "mini"}, None),
        ({"workerModel": "openai/mini"}, "openai/mini"),
        ({"workerProvider": "openrouter", "workerModel": "meta/llama"}, "openrouter/meta/llama"),
    ],
)
def test_delegates_have_a_route_only_once_their_model_is_known(config, values, model):
    live = config.with_live(values | {"maxCostPerRequest": None})
    assert live.delegate_model == live.stored()["routes"].get(DELEGATE, {}).get("model") == model


AGENTS = """
subagents:
  - {name: listed, model: openai/gpt-4o}
  - {name: free, model: local/free}
  - {name: code, model: pool/code, handler: "h.py:f"}
models: {local/free: {price: {input: 0, output: 0}}}
"""


@pytest.mark.parametrize("key", ["workerModel", "plannerModel"])
def test_under_a_cost_limit_a_live_model_needs_a_price(load, key):
    limited = FleetConfig(load(AGENTS).published).with_live({"maxCostPerSession": 1})
    with pytest.raises(SettingError, match=r"maxCostPerSession \(live\) cannot hold, as local/new has no") as caught:
        limited.with_live({key: "local/new"})
    assert caught.value.key == key


def test_a_cost_limit_is_refused_while_an_agent_has_no_price(load):
    config = FleetConfig(load(AGENTS.replace("openai/gpt-4o", "local/dark")).published)
    with pytest.raises(SettingError, match="local/dark has no known price") as caught:
        config.with_live({"maxCostPerRequest": 1})
    assert caught.value.key == "maxCostPerRequest"
