"""Writes the manual's tables of commands, HTTP routes and settings from the code: `python -m ops.reference`.

To change a row, change the docstring, help or description that it comes from. A test fails while a page is out of date.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main
from fastapi.openapi.utils import get_openapi

from dispatcher.cli import COMMANDS, build_app
from dispatcher.client.specs import TaskOptions
from dispatcher.config import Settings, as_text
from dispatcher.types import TaskFilter
from dispatcher.web import fleet_routes, task_routes
from dispatcher.web.access import ADMIN_ONLY

DOCS = Path(__file__).parents[1] / "docs"
_GENERATED = re.compile(r"(<!-- Written by `python -m ops.reference`. -->\n).*?(<!-- End -->\n)", re.DOTALL)
_SHARED = "Shared options"

# Fields that many routes take together, and what stands for them in a row.
_FIELD_GROUPS = {
    "[a task's options](tasks.md#options)": {"subagent", "parent", *TaskOptions.__optional_keys__},
    "[filters](incidents.md#lists)": set(TaskFilter.__annotations__),
}
_EXPLAINED_IN_PROSE = {"exact", "seen"}
# The heading of each table of settings, by its first key.
_SETTING_GROUPS = {
    "maxConcurrent": "Slots and the queue",
    "maxTotalSessionsPerRequest": "Budgets",
    "backgroundStaleTimeoutMs": "Time-outs and recovery",
    "materializeTimeoutMs": "Results",
    "plannerOnly": "The planner and supervision",
    "maxMembers": "Teams",
}


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _summary(text: str) -> str:
    return " ".join(text.partition("\n\n")[0].split())


def _option(option: Any) -> str:
    names = "/".join([*option.opts, *option.secondary_opts])
    value = "" if option.is_flag else option.metavar or option.opts[0].lstrip("-").upper()
    return f"`{names} {value}`" if value else f"`{names}`"


def _argument(argument: Any) -> str:
    name = argument.metavar or argument.name.upper()
    return name if argument.required or name.startswith("[") else f"[{name}]"


def _command_rows(name: str, command: Any) -> Iterator[list[str]]:
    if subcommands := getattr(command, "commands", None):
        for each, subcommand in subcommands.items():
            yield from _command_rows(f"{name} {each}", subcommand)
        return
    own = [each for each in command.params if not each.hidden and each.rich_help_panel != _SHARED]
    usage = " ".join([name, *(_argument(each) for each in own if each.param_type_name == "argument")])
    options = " ".join(_option(each) for each in own if each.param_type_name == "option")
    yield [f"`{usage}`", _summary(command.help), options]


def commands() -> str:
    by_name = typer.main.get_command(build_app()).commands
    shared = [[_option(each), each.help] for each in by_name["run"].params if each.rich_help_panel == _SHARED]
    tables = {_SHARED: _table(["Option", "Meaning"], shared)}
    for heading, names in COMMANDS.items():
        rows = [row for name in names for row in _command_rows(name, by_name[name])]
        tables[heading] = _table(["Command", "Does", "Options"], rows)
    return "".join(f"\n## {heading}\n\n{table}" for heading, table in tables.items())


def _fields(names: list[str], mark: str = "") -> str:
    groups = []
    for label, group in _FIELD_GROUPS.items():
        if group <= set(names):
            groups.append(label)
            names = [name for name in names if name not in group]
    return " ".join([*groups, *(f"`{mark}{name}`" for name in names if name not in _EXPLAINED_IN_PROSE)])


def routes() -> str:
    served = [*task_routes.router.routes, *fleet_routes.router.routes]
    api = get_openapi(title="dispatcher", version="0", routes=served)
    rows = []
    for route in served:
        (method,) = route.methods
        operation = api["paths"][route.path_format][method.lower()]
        mark = "" if method == "GET" else "?"
        query = [each["name"] for each in operation.get("parameters", []) if each["in"] == "query"]
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
        model = api["components"]["schemas"].get(body.get("$ref", "").rpartition("/")[2], {})
        takes = f"{_fields(query, mark)} {_fields(list(model.get('properties', {})))}"
        admin = " **Admin.**" if ADMIN_ONLY[0] in route.dependencies else ""
        path = route.path_format.replace("{id}", "ID")
        rows.append([f"`{method} {path}`", _summary(operation["description"]) + admin, takes.strip()])
    return "\n" + _table(["Route", "Does", "Takes"], rows)


def settings() -> str:
    defaults, groups = Settings().model_dump(mode="json"), {}
    for field in Settings.model_fields.values():
        if field.alias in _SETTING_GROUPS:
            rows = groups[_SETTING_GROUPS[field.alias]] = []
        rows.append([f"`{field.alias}`", as_text(defaults[field.alias]), field.description])
    return "".join(f"\n### {name}\n\n{_table(['Key', 'Default', 'Meaning'], rows)}" for name, rows in groups.items())


def pages() -> dict[Path, str]:
    """Returns each page as it should be."""
    tables = {"cli.md": commands(), "http.md": routes(), "configuration.md": settings()}
    return {DOCS / name: _filled(DOCS / name, text) for name, text in tables.items()}


def _filled(path: Path, text: str) -> str:
    before, start, end, after = _GENERATED.split(path.read_text("utf-8"))
    return f"{before}{start}{text}\n{end}{after}"


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, "utf-8")
