"""The manual's tables and examples agree with the code."""

import re
from pathlib import Path

import pytest

from dispatcher.config import EFFORTS, PRESETS, ModelConfig, Price, Settings, as_text

DOCS = Path(__file__).parents[2] / "docs"
DEFAULTS = Settings().model_dump(mode="json")


def section(heading):
    return (DOCS / "configuration.md").read_text(encoding="utf-8").partition(f"\n{heading}\n")[2].partition("\n## ")[0]


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| `")]


def test_the_manual_names_every_key_of_a_model_and_every_effort():
    named = set(re.findall(r"`(\w+)`", section("## role.yaml")))
    assert {*ModelConfig.keys_in_files(), *Price.keys_in_files(), *EFFORTS} <= named


@pytest.mark.parametrize(("column", "preset"), list(enumerate(PRESETS, 2)))
def test_a_preset_gives_the_values_of_its_column(load, column, preset):
    table = {row[0].strip("`"): row[column] or row[1] for row in rows(section("### Values"))}
    loaded = load(f"dispatch: {{preset: {preset}}}").settings.model_dump(mode="json")
    assert {key: as_text(value) for key, value in loaded.items() if key in table or value != DEFAULTS[key]} == table


@pytest.mark.parametrize("heading", ["## role.yaml", "## Presets"])
def test_the_example_loads_with_nothing_passed_over(load, heading):
    [example] = re.findall(r"```yaml\n(.*?)```", section(heading), re.DOTALL)
    assert load(example, COMPANY="Acme").ignored_keys == ()
