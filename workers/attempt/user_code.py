"""Loads the handlers, hooks and tools that a role names, and works out each subagent's version."""

from __future__ import annotations

import ast
import dis
import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, lru_cache, reduce
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

from dispatcher.app import App, TaskFunction, is_importing, is_main_guard
from dispatcher.config import FleetConfig, Role, Subagent
from dispatcher.config.role import names_app
from dispatcher.errors import ConfigError, InvalidInputError
from dispatcher.names import DELEGATE, PLANNER
from dispatcher.results.output import schema_of

SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts", ".rb")  # these mark a command's argument as a script
_CONSTANTS = (str, bytes, int, float)
_SCRIPT_ADVICE = 'Every worker imports it, so what only the script should do belongs under `if __name__ == "__main__":`'


class UnusableError(ConfigError):
    """The code loaded, but cannot be called as the role says. The worker goes on without that subagent."""


def load_handler(reference: str, folder: Path, kind: str = "handler") -> Callable[..., Any]:
    handler: Callable[..., Any] = load_object(reference, folder, kind)
    if isinstance(handler, TaskFunction):
        return handler.handler if kind == "handler" else handler.function
    if not callable(handler):
        raise ConfigError(f"the {kind} {reference} is not a function")
    return handler


def load_object(reference: str, folder: Path, kind: str) -> Any:
    """Imports FILE.py:name, relative to the role's folder, or package.module:name."""
    where, _, name = reference.rpartition(":")
    token = is_importing.set(True)
    try:
        module = _import_file(folder / where) if where.endswith(".py") else _import_module(where, folder)
        return reduce(getattr, name.split("."), module)
    except SystemExit:
        raise ConfigError(f"cannot load the {kind} {reference}: its file exits as it is imported") from None
    except Exception as error:
        raise ConfigError(f"cannot load the {kind} {reference}: {type(error).__name__}: {error}") from None
    finally:
        is_importing.reset(token)


def load_app(path: Path) -> App:
    """Imports the App that a role's path names."""
    app = load_object(path.name, path.absolute().parent, "App")
    if not isinstance(app, App):
        raise ConfigError(f"{path.name} is a {type(app).__name__}, not an App")
    return app


def print_app(path: str) -> NoReturn:
    """Prints as JSON the document of an App, or why it cannot be loaded. `read_role_file` runs this as a program."""
    with open(os.dup(1), "w", encoding="utf-8") as reply:
        os.dup2(2, 1)  # what the user's code prints goes to stderr
        try:
            json.dump(load_app(Path(path))._document(Path(path).name), reply)
        except ConfigError as error:
            json.dump(str(error), reply)
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that the user's code has started


def source_file(reference: str, folder: Path) -> Path | None:
    """Finds the file that a reference names, without running any of the user's code."""
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        return folder / where
    _add_to_path(folder)
    top, *inner = where.split(".")
    spec = importlib.util.find_spec(top) if top != "__main__" else None
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin else None


def _import_module(name: str, folder: Path) -> ModuleType:
    _add_to_path(folder)
    return importlib.import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    _add_to_path(path.parent)
    # Import the file under its own name if that name is free, so that the user's other files get the same module.
    name = path.stem.replace(".", "_")
    found = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if found and found.origin == str(path):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(f"_handlers_{len(sys.modules)}_{name}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    # Append, so that a user's file cannot shadow a module that the worker imports later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


# These fields of a subagent are not in its version: they change no answer, or come from the fleet's settings.
_LEFT_OUT = ("id", "name", "description", "retry", "gateway", "model")
_REFERENCES = ("handler", "python_tools", "output_type")  # the fields that name code, such as FILE.py:name


class Versions:
    """Works out each subagent's version: a digest of everything in its definition that can change an answer.

    That is its prompt, model, settings and tools, and the files of its functions or command, but not their imports.
    The folder that a worker runs in makes no difference. Python files are read once, at the worker's start, as the
    functions in them are loaded only once.
    """

    def __init__(self, role: Role) -> None:
        built_in = {PLANNER: role.planner, DELEGATE: replace(role.planner, prompt="", reasoning_effort=None)}
        self._definitions = {name: _definition(each, role) for name, each in (role.subagents | built_in).items()}
        self._scripts = {name: _scripts(each, role.folder) for name, each in role.subagents.items() if each.command}
        self._cached: tuple[FleetConfig | None, dict[str, str]] = None, {}

    def of(self, name: str, config: FleetConfig) -> str | None:
        """Returns the subagent's version, or None if the role or the fleet lacks that subagent."""
        version = self._without_scripts(config).get(name)
        if version and name in self._scripts:  # a command's file is read at each run, so an edit counts at once
            return _digest(version, [_file_digest(path) for path in self._scripts[name]])
        return version

    def signature(self, name: str, schemas: object) -> str:
        """Returns what tells a handler apart from its other versions, given the JSON Schemas of its parameters."""
        return f"{name}\t{_digest(self._definitions[name], schemas)}"

    def all(self, config: FleetConfig) -> dict[str, str | None]:
        return {name: self.of(name, config) for name in self._without_scripts(config)}

    def _without_scripts(self, config: FleetConfig) -> dict[str, str]:
        cached_for, versions = self._cached
        if cached_for is not config:
            models: dict[str, object] = {each.id: each.model for each in config.published.subagents}
            models[PLANNER] = config.planner_model, config.planner_effort
            models[DELEGATE] = config.delegate_model, config.settings.worker_reasoning_effort
            versions = {name: _digest(own, models[name]) for name, own in self._definitions.items() if name in models}
            self._cached = config, versions
        return versions


def _definition(subagent: Subagent, role: Role) -> str:
    # A field at its default is left out, so that a release which adds one changes no version.
    values = {each.name: getattr(subagent, each.name) for each in fields(subagent) if each.name not in _LEFT_OUT}
    defaults = Subagent("", "")
    given = {name: value for name, value in values.items() if value != getattr(defaults, name)}
    if names_app(role.path):
        rest = {name: value for name, value in given.items() if name not in _REFERENCES}
        return _digest(rest, _app_code(subagent, role))
    references: list[str] = []
    for value in filter(None, map(given.get, _REFERENCES)):
        references += [value] if isinstance(value, str) else value
    files = [source_file(reference, role.folder) for reference in references]
    servers = sorted(role.mcp) if subagent.kind == "agent" else []
    return _digest(given, [file and _file_digest(file) for file in files], servers)


def _app_code(subagent: Subagent, role: Role) -> list[object]:
    """Describes the code of an App's subagent: the source of its functions, and the schema of its output type."""
    references = [*filter(None, [subagent.handler, subagent.output_type]), *subagent.python_tools]
    if references:
        try:
            load_object(role.path.name, role.folder, "App")
        except ConfigError as error:
            advice = "" if "__main__" in str(error) else f". {_SCRIPT_ADVICE}"
            raise ConfigError(f"{error}{advice}") from None
    parts: list[object] = []
    for reference in references:
        code = load_object(reference, role.folder, "code")
        if reference != subagent.output_type:
            parts += [reference.rpartition(".")[2], _source_of(inspect.unwrap(code))]
        else:
            with suppress(InvalidInputError):  # the agent's runner reports a type that has no schema
                parts.append(schema_of(code))
    return parts


def _source_of(function: Callable[..., Any]) -> object:
    """Returns the digest of the function's file, or for a function that has none, as in a notebook, what it uses."""
    with suppress(TypeError, OSError, SyntaxError):
        file = Path(inspect.getfile(function))
        return _hash_definitions(file, file.stat().st_ctime_ns)
    return describe_cells(function)


def describe_cells(function: Callable[..., Any]) -> list[object]:
    """Describes a function, and the notebook's functions, classes and constants that it uses, even indirectly."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    parts: list[object] = []
    read: set[str] = set()
    assigned: set[str] = set()  # a variable that the code assigns is its state, and no constant
    waiting: list[Any] = [function]
    seen: dict[int, object] = {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, CodeType):
            waiting += [each for each in value.co_consts if isinstance(each, CodeType)]
            for each in dis.get_instructions(value):
                if each.opname == "STORE_GLOBAL":
                    assigned.add(each.argval)
                elif each.opname == "LOAD_GLOBAL":
                    read.add(each.argval)
                    waiting.append(names.get(each.argval))
        elif isinstance(value, type):
            if value.__module__ == names.get("__name__"):
                waiting += [*value.__bases__, *vars(value).values()]
        elif isinstance(value, FunctionType) and value.__globals__ is names:
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            parts += [_source_or_bytecode(value.__code__), [each for each in defaults if isinstance(each, _CONSTANTS)]]
            waiting += [value.__code__, vars(value).get("__wrapped__")]
        elif isinstance(value, property):
            waiting.append(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            waiting.append(value.__func__)
        else:  # a decorated function, or an instance
            waiting += [inspect.getattr_static(value, "__wrapped__", None), type(value)]
    return [*parts, {name: names[name] for name in read - assigned if isinstance(names.get(name), _CONSTANTS)}]


@lru_cache(maxsize=1024)
def _hash_definitions(file: Path, _stamp: int) -> str:
    """Hashes a file without its script and its `App(...)`, so that a raised budget outdates no result."""
    kept = [
        ast.unparse(each)
        for each in ast.parse(file.read_bytes()).body
        if not (is_main_guard(each) or re.match(r"\w+(: [\w.]+)? = (\w+\.)?App\(", ast.unparse(each)))
    ]
    return _digest(kept)


def _source_or_bytecode(code: CodeType) -> object:
    with suppress(OSError):
        return inspect.getsource(code)
    return _bytecode(code)


def _bytecode(code: object) -> object:
    if isinstance(code, frozenset):  # its members may have no order among themselves
        return sorted(map(repr, code))
    return [code.co_code, code.co_names, [*map(_bytecode, code.co_consts)]] if isinstance(code, CodeType) else code


def _scripts(subagent: Subagent, folder: Path) -> list[Path]:
    """Returns a command's own files: scripts among its arguments, and the program if it is in the role's folder."""
    program, *arguments = subagent.command or ("",)
    own = "/" in program and not os.path.isabs(program)
    return [
        folder / each for each in (program, *arguments) if each.endswith(SCRIPT_SUFFIXES) or (own and each is program)
    ]


def _file_digest(path: Path) -> str | None:
    try:
        status = path.stat()
        return _hash_file(path, status.st_ctime_ns, status.st_size) if path.is_file() else None
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _hash_file(path: Path, *_stamp: int) -> str:
    """Hashes the file. `_stamp` is only part of the cache's key, so that an edited file is read again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(*parts: object) -> str:
    text = json.dumps(parts, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset) else repr(value)


def locate_program(command: Sequence[str], role_folder: Path) -> list[str]:
    """Resolves `./agent`, and the script of `python agent.py`, in role.yaml's folder and not in the task's."""
    program, *arguments = command
    if "/" in program:
        program = str(role_folder / program)
    if arguments and arguments[0].endswith(SCRIPT_SUFFIXES) and os.path.isfile(role_folder / arguments[0]):
        arguments[0] = str(role_folder / arguments[0])
    return [program, *arguments]
