"""Settings and roles: what role.yaml and the environment say, and what is in force for a fleet."""

import os
from collections.abc import Mapping

from dispatcher.config.fleet import DEFAULT_MODEL, FleetConfig, Pool, Published, PublishedSubagent, as_text
from dispatcher.config.role import McpServer, ModelConfig, Price, Role, Subagent
from dispatcher.config.settings import PRESETS, ModelLimits, PlannerSettings, Settings, metrics_enabled, variable_for
from dispatcher.config.values import EFFORTS, SettingError

__all__ = [
    "DEFAULT_MODEL",
    "EFFORTS",
    "PRESETS",
    "FleetConfig",
    "McpServer",
    "ModelConfig",
    "ModelLimits",
    "PlannerSettings",
    "Pool",
    "Price",
    "Published",
    "PublishedSubagent",
    "Role",
    "SettingError",
    "Settings",
    "Subagent",
    "as_text",
    "load_role",
    "metrics_enabled",
    "variable_for",
]


def load_role(path: str | os.PathLike[str], *, model: str | None = None, env: Mapping[str, str] = os.environ) -> Role:
    """Reads a role from its file, its folder or an App. `model` replaces the model of the role and every agent."""
    from dispatcher.config import loader  # YAML is slow to import, and a producer reads no role

    file = loader.role_file(path)
    return loader.role_from(loader.read_role_file(file), file, model=model, env=env)
