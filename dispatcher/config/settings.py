"""Declares every setting with its default and bounds, the presets, and the ROLEBOX_* variables.

The page shows each description, and `python -m ops.reference` writes them into docs/configuration.md.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic.alias_generators import to_snake

from dispatcher.config.values import (
    ConfigBlock,
    CostLimit,
    Count,
    Effort,
    Flag,
    Limit,
    OptionalCount,
    OptionalKey,
    OptionalSlots,
    Positive,
    Slots,
    ToolNames,
    flag,
    or_no_limit,
    unknown_name,
    validated,
    whole_number,
)
from dispatcher.errors import ConfigError
from dispatcher.names import NAMESPACE_VARIABLE, REDIS_URL_VARIABLE, VARIABLE_PREFIX


class Settings(ConfigBlock):
    """The `dispatch:` block. A limit of None is no limit."""

    # Slots and the queue
    max_concurrent: Slots = Field(default=5, description="Tasks that may run on one model at once, or auto.")
    sync_reserved_slots: Count = Field(default=1, description="Slots of each model that are kept free for `run`.")
    max_queue_depth: Count = Field(
        default=10, description="Tasks of one tenant, or children of one task, that may wait for one model."
    )
    max_active_per_parent: Positive = Field(
        default=3, description="Background tasks that one parent may run on one model at once."
    )
    waiter_ttl_ms: Positive = Field(
        default=300_000, description="How long a task may wait in a queue that does not move."
    )
    waiter_sweep_interval_ms: Positive = Field(
        default=60_000, description="How often tasks that have waited too long are timed out."
    )
    retry_after_ms: Positive = Field(
        default=30_000, description="First wait at a full queue; also the longest wait before a model call's retry."
    )
    backpressure_max_retries: Count = Field(
        default=5, description="How many times a producer tries again at a full queue that does not move."
    )
    backpressure_max_delay_ms: Positive = Field(
        default=60_000, description="Longest wait between tries at a full queue."
    )

    # Budgets
    max_total_sessions_per_request: Limit = Field(default=None, description="Sessions that one request may start.")
    max_input_tokens_per_request: Limit = Field(default=None, description="Input tokens of a request's whole tree.")
    max_output_tokens_per_request: Limit = Field(default=None, description="Output tokens of a request's whole tree.")
    max_cost_per_request: CostLimit = Field(default=None, description="USD that a request's whole tree may spend.")
    max_input_tokens_per_session: Limit = Field(default=None, description="Input tokens of one conversation.")
    max_cost_per_session: CostLimit = Field(default=None, description="USD that one conversation may spend.")
    max_cost_per_day: CostLimit = Field(default=None, description="USD that the namespace may spend in a UTC day.")
    max_cost_per_month: CostLimit = Field(default=None, description="USD that the namespace may spend in a month.")
    max_cost_per_tenant_per_day: CostLimit = Field(
        default=None, description="USD that each tenant may spend in a UTC day."
    )
    max_cost_per_tenant_per_month: CostLimit = Field(
        default=None, description="USD that each tenant may spend in a month."
    )
    budget_retention_ms: Positive = Field(
        default=34_560_000_000, description="How long an idle request's own limits and spend are kept (400 days)."
    )
    budget_sample_interval_ms: Positive = Field(
        default=30_000, description="How often usage that is reported after the fact is checked against budgets."
    )

    # Time-outs and recovery
    background_stale_timeout_ms: Positive = Field(
        default=900_000, description="How long a background task may go without progress."
    )
    sync_acquire_timeout_ms: Positive = Field(default=120_000, description="How long a sync task may wait to start.")
    sync_prompt_timeout_ms: Positive = Field(default=600_000, description="How long a sync task may run.")
    watchdog_interval_ms: Positive = Field(
        default=15_000, description="How often a worker checks Redis for a signal that it missed, such as a cancel."
    )
    global_sweep_interval_ms: Positive = Field(
        default=30_000, description="How often slots are audited, and old results deleted."
    )
    idle_debounce_ms: Count = Field(
        default=1500,
        description="How long a team must be idle, or an exited command's output silent, to count as finished.",
    )
    lease_ms: Annotated[int, BeforeValidator(whole_number(200))] = Field(
        default=10_000,
        description="How long a worker may go without a heartbeat before it loses its tasks (200 or more).",
    )
    max_attempts: Positive = Field(
        default=3, description="A task fails once it has crashed or lost its worker this many times."
    )
    approval_timeout_ms: Positive = Field(
        default=86_400_000, description="How long an approval or a question waits for a person."
    )
    max_depth: Positive = Field(default=3, description="How deep tasks may nest.")
    max_steps: Positive = Field(default=200, description="Model calls that one task may make.")

    # Results
    materialize_timeout_ms: Positive = Field(
        default=10_000, description="Time allowed to copy a long result to its file."
    )
    result_retention_ms: Positive = Field(default=3_600_000, description="How long a result is kept once read.")
    unread_retention_ms: Positive = Field(
        default=604_800_000, description="How long an unread result, or an idle request, is kept."
    )
    session_retention_ms: Positive = Field(
        default=604_800_000,
        description="How long a task that called a model is kept after its session's last turn.",
    )
    orphan_retention_ms: Positive = Field(
        default=86_400_000, description="How long a result file or a staged input that has no task is kept."
    )

    # The planner and supervision
    planner_only: Flag = Field(
        default=True, description="Deny the planner every working tool, so that it must delegate."
    )
    denied_tools: ToolNames = Field(default=(), description="Further tools that `plannerOnly` denies.")
    allowed_tools: ToolNames = Field(default=(), description="Tools that the planner keeps despite `plannerOnly`.")
    worker_provider: OptionalKey = Field(default=None, description="Provider of delegated, unnamed subagents.")
    worker_model: OptionalKey = Field(default=None, description="Model of delegated, unnamed subagents.")
    worker_reasoning_effort: Effort = Field(default=None, description="Reasoning effort of delegated subagents.")
    supervise_enabled: Flag = Field(default=True, description="Tell a parent about its long-running children.")
    supervise_interval_seconds: Annotated[int, BeforeValidator(whole_number(10, 86_400))] = Field(
        default=600, description="Time between supervision notices (10 to 86400)."
    )
    supervise_max_notices_per_child: Annotated[int, BeforeValidator(or_no_limit(whole_number(0, 20), 0))] = Field(
        default=3, description="Supervision notices about one child (up to 20; 0 for no limit)."
    )
    supervise_notify_on_no_progress: Flag = Field(
        default=False, description="Also report a child that has made no progress since the last notice."
    )

    # Teams
    max_members: Positive = Field(default=8, description="Members that one team may have.")
    max_concurrent_members: Count = Field(
        default=0, description="Members of one team that work at once (0 for no limit)."
    )


class ModelLimits(ConfigBlock):
    """One model's own limits. None leaves a pool limit to the general setting, and a rate unlimited."""

    max_concurrent: OptionalSlots = Field(
        default=None, description="Tasks that may run on this model at once, or auto."
    )
    sync_reserved_slots: OptionalCount = Field(default=None, description="Slots that are kept free for `run`.")
    max_queue_depth: OptionalCount = Field(default=None, description="Background tasks that may wait for this model.")
    max_active_per_parent: Limit = Field(
        default=None, description="Background tasks that one parent may run on this model at once."
    )
    requests_per_minute: Limit = Field(default=None, description="Calls a minute, for the whole fleet.")
    tokens_per_minute: Limit = Field(default=None, description="Tokens a minute, for the whole fleet.")


class PlannerSettings(ConfigBlock):
    """The role's own `model` and `reasoningEffort`, under the names that live values give them."""

    planner_model: OptionalKey = Field(default=None, description="Model of the planner.")
    planner_reasoning_effort: Effort = Field(default=None, description="Reasoning effort of the planner.")


# Named starting points for the `dispatch:` block.
PRESETS: dict[str, dict[str, int | float]] = {
    "conservative": {
        "maxConcurrent": 3,
        "syncReservedSlots": 0,
        "maxQueueDepth": 5,
        "maxActivePerParent": 2,
        "maxInputTokensPerRequest": 50_000,
        "maxOutputTokensPerRequest": 25_000,
        "maxCostPerRequest": 0.15,
        "budgetSampleIntervalMs": 10_000,
        "backgroundStaleTimeoutMs": 300_000,
    },
    "throughput": {
        "maxConcurrent": 16,
        "syncReservedSlots": 2,
        "maxQueueDepth": 30,
        "maxActivePerParent": 6,
        "maxInputTokensPerRequest": 500_000,
        "maxOutputTokensPerRequest": 200_000,
        "maxCostPerRequest": 2.0,
        "budgetSampleIntervalMs": 60_000,
        "backpressureMaxRetries": 10,
        "backpressureMaxDelayMs": 120_000,
    },
    "interactive": {
        "maxConcurrent": 8,
        "syncReservedSlots": 3,
        "maxQueueDepth": 10,
        "maxActivePerParent": 4,
        "syncAcquireTimeoutMs": 30_000,
        "syncPromptTimeoutMs": 300_000,
    },
    "safety-first": {
        "maxConcurrent": 6,
        "syncReservedSlots": 1,
        "maxQueueDepth": 8,
        "maxActivePerParent": 2,
        "maxInputTokensPerRequest": 100_000,
        "maxCostPerRequest": 0.3,
        "maxCostPerSession": 0.1,
        "budgetSampleIntervalMs": 15_000,
        "backpressureMaxRetries": 3,
        "backpressureMaxDelayMs": 30_000,
        "retryAfterMs": 60_000,
    },
}


# The ROLEBOX_* variables. An empty variable counts as unset.

METRICS_VARIABLE = "ROLEBOX_METRICS"

_SHORTENED = {"syncReservedSlots": "SYNC_RESERVED", "backgroundStaleTimeoutMs": "BG_STALE_MS"}


def variable_for(key: str) -> str:
    """Names the environment variable that sets the setting `key`."""
    return VARIABLE_PREFIX + _SHORTENED.get(key, to_snake(key).upper())


def metrics_enabled(env: Mapping[str, str] = os.environ) -> bool:
    try:
        return flag(env.get(METRICS_VARIABLE, "").strip() or False)
    except ValueError as error:
        raise ConfigError(f"{METRICS_VARIABLE} {error}") from None


def settings_from_env(env: Mapping[str, str]) -> dict[str, Any]:
    """Reads the settings that `env` gives, as JSON values by key. An unknown ROLEBOX_DISPATCH_ variable is an error."""
    keys = {variable_for(key): key for key in Settings.keys_in_files()}
    others = (REDIS_URL_VARIABLE, NAMESPACE_VARIABLE)
    values = {}
    for name, text in sorted(env.items()):
        if not name.startswith(VARIABLE_PREFIX) or name in others or not text.strip():
            continue
        if name not in keys:
            # People write a shortened name out in full, and that is too unlike the right name for `nearest` to find it.
            meant = [variable_for(key) for key in _SHORTENED if name == VARIABLE_PREFIX + to_snake(key).upper()]
            raise unknown_name("", name, meant or [*keys, *others], "variable")
        key = keys[name]
        values[key] = validated(Settings, {key: text}, f"{name}: ").model_dump(mode="json")[key]
    return values
