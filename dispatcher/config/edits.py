"""How one person's edits of a form merge with everyone else's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dispatcher.config.fleet import FleetConfig
from dispatcher.config.prices import listed_model
from dispatcher.config.problems import SettingError, nearest
from dispatcher.config.published import as_text


class SettingConflictError(SettingError):
    """Someone else changed the setting after this user began to edit it."""

    code = "conflict"


def with_edits(config: FleetConfig, typed: Mapping[str, Any], seen: Mapping[str, Any]) -> FleetConfig:
    """`seen` has the values that were in force when the editing began.

    A form is saved whole, so its models must be complete and known. Values that are set one by one need not be.
    """
    changed = with_typed_values(config, typed)
    for key, value in seen.items():
        # A value that is already the wanted one is no conflict, so a save whose reply was lost can be sent again.
        if (current := _value(config, key)) not in (value, _value(changed, key)):
            raise SettingConflictError(f"someone else has changed {key} to {as_text(current)}", key)
    _check_models(config, changed)
    return changed


def with_typed_values(config: FleetConfig, typed: Mapping[str, Any]) -> FleetConfig:
    """A value that is null or blank is unset."""
    values = {key: value for key, value in typed.items() if value is not None and str(value).strip()}
    return config.with_live(values, typed.keys() - values.keys())


def _value(config: FleetConfig, key: str) -> Any:
    return config.describe()["settings"].get(key, {}).get("value")


def _check_models(before: FleetConfig, after: FleetConfig) -> None:
    """Refuses a change after which every task of the planner, or every delegated one, would fail."""
    old, new = before.settings, after.settings
    if (new.worker_provider, new.worker_model) != (old.worker_provider, old.worker_model):
        if new.worker_provider and not new.worker_model:
            raise SettingError(f"the provider {new.worker_provider} needs a model as well", "workerModel")
        if new.worker_model and not after.delegate_model:
            raise SettingError(f"{new.worker_model} needs a provider, or the form provider/model", "workerProvider")
    only_provider = new.worker_model == old.worker_model
    named = {"workerProvider" if only_provider else "workerModel": after.delegate_model}
    for key, model in (named | {"plannerModel": after.planner_model}).items():
        if model and model not in before.models and not listed_model(model):
            match = nearest(model, before.models, cutoff=0.7)
            advice = f"did you mean {match}?" if match else "check the name, or list it under models: in the role file"
            raise SettingError(f"{model} is neither in the role nor a known model; {advice}", key)
