"""Builds a Role from a role file's data and the environment: its settings, its models and its tree of subagents."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.alias_generators import to_camel

from dispatcher.config.document import read_bounded, read_document, with_variables
from dispatcher.config.fleet import DEFAULT_MODEL, FleetConfig, Published, PublishedSubagent, SettingSource
from dispatcher.config.role import (
    CALLED_ON_IMPORT,
    REFERENCE,
    Check,
    Command,
    McpServer,
    ModelConfig,
    Price,
    Program,
    RetryPolicy,
    Role,
    SandboxConfig,
    Subagent,
    names_app,
)
from dispatcher.config.schedules import MAX_NAME_CHARS, MAX_SCHEDULES, Schedule
from dispatcher.config.settings import PRESETS, ModelLimits, Settings, settings_from_env
from dispatcher.config.values import (
    ConfigBlock,
    Effort,
    Flag,
    Name,
    OptionalKey,
    SettingError,
    ToolNames,
    decimal_number,
    model_key,
    nearest,
    plain,
    tool_name,
    unknown_name,
    validated,
)
from dispatcher.errors import ConfigError
from dispatcher.limits import MAX_ID_CHARS
from dispatcher.names import PLANNER, SCRIPTED_MODEL, Kind, subagent_id

_READING_VARIABLE = "ROLEBOX_READING_APP"
_PRINT_APP = (
    "import sys, dispatcher.local; dispatcher.local.import_own_workers(); sys.path[:] = sys.argv[2:]; "
    "from workers.attempt.user_code import print_app; print_app(sys.argv[1])"
)


def role_from(document: dict[str, Any], file: Path, *, model: str | None, env: Mapping[str, str]) -> Role:
    """Builds the role that `document` describes, as if it had been read from `file`."""
    where = f"{plain(file)}: "
    tree = _AgentTree(document, file, _model_key(model, "--model") if model else None, env)
    blocks = {
        name: _read_mapping(with_variables(document.get(name), env, where + name), where + name)
        for name in _ROLE_BLOCKS
    }

    settings, sources = _read_settings(blocks["dispatch"], env, f"{where}dispatch: ")
    if tree.planner_model:
        sources["plannerModel"] = "file"
    if tree.planner.reasoning_effort:
        sources["plannerReasoningEffort"] = "file"
    models = {
        _model_key(key, f"{where}a key of models"): _read_model(entry, f"{where}models.{plain(key)}")
        for key, entry in blocks["models"].items()
    }
    published = Published(
        name=tree.planner.name,
        settings=settings,
        sources=sources,
        models={
            key: ModelLimits(**each.model_dump(include=set(ModelLimits.model_fields))) for key, each in models.items()
        },
        subagents=tuple(
            PublishedSubagent(
                id=id, aliases=tree.aliases[id], description=each.description, model=each.model, kind=each.kind
            )
            for id, each in tree.subagents.items()
        ),
        planner_model=tree.planner_model,
        planner_effort=tree.planner.reasoning_effort,
        priced=tuple(sorted(key for key, each in models.items() if each.price)),
        fallbacks={key: each.fallback for key, each in models.items() if each.fallback},
        on_end=tree.on_end and tree.find(tree.on_end, f"{where}onEnd: "),
        schedules=_read_schedules(blocks["schedules"], tree, f"{where}schedules"),
    )
    try:
        in_force = FleetConfig(published)
    except SettingError as error:
        raise SettingError(f"{where}{error}", error.key) from None
    return Role(
        name=tree.planner.name,
        description=tree.planner.description,
        path=Path(os.path.abspath(file)),
        planner=tree.planner,
        subagents=tree.subagents,
        models=models,
        mcp={name: validated(McpServer, entry, f"{where}mcp.{plain(name)}: ") for name, entry in blocks["mcp"].items()},
        settings=in_force.settings,
        ignored_keys=tuple(tree.ignored_keys),
        published=published,
        **tree.hooks,
        startable=tree.startable(),
    )


def role_file(path: str | os.PathLike[str]) -> Path:
    """Returns the role file that `path` names: the file itself, or role.yaml in that folder. An App's path stays."""
    file = Path(path) / "role.yaml" if os.path.isdir(path) else Path(path)
    if file.suffix == ".py":
        raise ConfigError(f"{plain(file)} is Python: name the App in it too, as in {plain(file)}:app")
    if not (os.path.exists(file) or names_app(file)):
        raise ConfigError(f"there is no role file at {plain(file)}: name one with --role, or run `dispatcher init`")
    return file


def read_role_file(file: Path) -> dict[str, Any]:
    """Returns the data of a role file, or of an App.

    A child process imports the App. The caller may be a supervisor, which forks, and so must run no user's code.
    """
    if not names_app(file):
        return read_document(file)
    if _READING_VARIABLE in os.environ:  # else each child process would start another, without end
        raise ConfigError(CALLED_ON_IMPORT)
    command = [sys.executable, "-P", "-c", _PRINT_APP, os.path.abspath(file), *sys.path]
    env = os.environ | {_READING_VARIABLE: "1"}
    child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env)
    found = json.loads(child.stdout or "null")
    if not isinstance(found, dict):
        raise ConfigError(found or f"importing {plain(file)} ended its process, with status {child.returncode}")
    return found


def _read_mapping(value: Any, where: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ConfigError(f"{where} must be a mapping, with a space after the colon in each `key: value`")
    return dict(value or {})


def _model_key(key: str, where: str) -> str:
    try:
        return model_key(key)
    except ValueError as error:
        raise ConfigError(f"{where} {error}") from None


def _read_model(entry: Any, where: str) -> ModelConfig:
    fields = _read_mapping(entry, where)
    if fields.get("price") is not None:
        fields["price"] = validated(Price, fields["price"], f"{where}.price: ")
    return validated(ModelConfig, _with_lists(fields, "fallback", "allow"), f"{where}: ")


def _with_lists(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Lets each of these keys, which take a list, be given a single text."""
    return fields | {key: [fields[key]] for key in keys if isinstance(fields.get(key), str)}


def _read_schedules(block: dict[str, Any], tree: _AgentTree, where: str) -> dict[str, Schedule]:
    if len(block) > MAX_SCHEDULES:
        raise ConfigError(f"{where}: a role may have at most {MAX_SCHEDULES} schedules")
    schedules = {}
    for name, entry in block.items():
        within = f"{where}.{plain(name)}: "
        if not re.fullmatch(r"[\w.-]+", name) or len(name) > MAX_NAME_CHARS:
            raise ConfigError(
                f"{within}a name has up to {MAX_NAME_CHARS} letters, digits, dots, dashes and underscores"
            )
        schedule = validated(Schedule, entry, within)
        schedules[name] = schedule.model_copy(update={"subagent": tree.find(schedule.subagent, within)})
    return schedules


def _read_settings(
    block: dict[str, Any], env: Mapping[str, str], where: str
) -> tuple[Settings, dict[str, SettingSource]]:
    """Lays the `dispatch:` block over its preset, and the environment over both. Also returns each value's source."""
    valid = ["preset", *Settings.keys_in_files()]
    if unknown_keys := [key for key in block if key not in valid]:
        raise unknown_name(where, unknown_keys[0], valid)
    preset = str(block.pop("preset", None) or "").strip().lower()
    if preset and preset not in PRESETS:
        raise unknown_name(where, preset, PRESETS, "preset")
    validated(Settings, block, where)  # a bad value is an error even if a variable overrides it

    layers: dict[SettingSource, Mapping[str, Any]] = {
        "preset": PRESETS.get(preset, {}),
        "file": block,
        "environment": settings_from_env(env),
    }
    values = {key: value for layer in layers.values() for key, value in layer.items()}
    return Settings.model_validate(values), {key: source for source, layer in layers.items() for key in layer}


# The tree of subagents: what each says about itself, what it inherits, and its id.

MAX_SUBAGENTS = 1000
MAX_LEVELS = 8
MAX_UNKNOWN_KEYS = 200

_ROLE_BLOCKS = ("dispatch", "models", "mcp", "schedules")
_VERDICTS = ("allow", "ask", "deny")
_INHERITED = ("model", "temperature", "top_p", "permission", "tools")
_HOOKS = ("on_startup", "on_shutdown", "on_job_start", "on_job_end")
_ONLY_AT_THE_TOP = (*_HOOKS, "on_end")
_ONLY_IN_A_SUBAGENT = (
    "handler", "command", "program", "repo", "check", "sandbox", "python_tools", "output_type", "can_start"
)  # fmt: skip
# Keys that may be written in either style, each with the spelling that `_Entry` reads.
_RESPELLED = {name: to_camel(name) for name in ("reasoning_effort", *_ONLY_AT_THE_TOP, *_ONLY_IN_A_SUBAGENT)}
_RESPELLED |= {"promptFile": "prompt_file", "topP": "top_p"}


def _check_reference(text: str) -> str:
    if not re.fullmatch(REFERENCE, text):
        raise ValueError("must be written handlers.py:function or package.module:function")
    return text


_Reference = Annotated[str, AfterValidator(_check_reference)]  # names a function or a type in the user's code


class _Permission(ConfigBlock):
    allow: ToolNames = ()
    ask: ToolNames = ()
    deny: ToolNames = ()


class _Entry(ConfigBlock):
    """The keys that describe one agent in a file: the role itself, or one subagent."""

    name: Name
    description: str = ""
    prompt: str = ""
    prompt_file: str | None = Field(default=None, alias="prompt_file")
    model: OptionalKey = None
    temperature: Annotated[float, BeforeValidator(decimal_number("0", 2))] | None = None
    top_p: Annotated[float, BeforeValidator(decimal_number("0", 1))] | None = Field(default=None, alias="top_p")
    reasoning_effort: Effort = None
    permission: _Permission | None = None
    tools: dict[Annotated[str, AfterValidator(tool_name)], Flag] | None = None
    handler: _Reference | None = None
    command: Command | None = None
    program: Program | None = None
    args: tuple[str, ...] = ()
    repo: str | None = None
    setup: Command | None = None
    check: Check | None = None
    sandbox: SandboxConfig | Literal[False] | None = None
    python_tools: tuple[_Reference, ...] = ()
    output_type: _Reference | None = None
    can_start: tuple[str, ...] = ()
    gateway: Flag = True
    retry: RetryPolicy | None = None
    on_startup: _Reference | None = None
    on_shutdown: _Reference | None = None
    on_job_start: _Reference | None = None
    on_job_end: _Reference | None = None
    on_end: str | None = None

    @model_validator(mode="after")
    def _check_runner(self) -> Self:
        if len(runners := [key for key in ("handler", "command", "program") if getattr(self, key)]) > 1:
            raise ValueError(f"has both a {runners[0]} and a {runners[1]}; keep one")
        if self.args and not self.program:
            raise ValueError("args goes with a program")
        if self.setup and not self.repo:
            raise ValueError("setup goes with a repo")
        if self.handler and (self.repo or self.check or self.sandbox):
            raise ValueError("repo, check and sandbox are for a program, a command or an agent, and not for a handler")
        if not self.gateway and not self.command:
            raise ValueError("`gateway: false` goes with a command")
        if (self.python_tools or self.output_type) and self.kind != "agent":
            raise ValueError(f"pythonTools and outputType are for an agent, and this one has a {self.kind}")
        if self.can_start and self.kind != "agent":
            raise ValueError(f"canStart is for an agent, and this one has a {self.kind}")
        if self.retry and self.kind == "agent":
            raise ValueError("retry is for a handler or a command; an agent's model calls are retried already")
        return self

    @property
    def kind(self) -> Kind:
        return "handler" if self.handler else "command" if self.command else "program" if self.program else "agent"


@dataclass(frozen=True)
class _Agent:
    chain: tuple[str, ...]  # the short ids from the role down
    entry: _Entry

    @property
    def spellings(self) -> list[str]:
        """Lists the ids that could name this agent, from its short id to the whole chain joined by `--`."""
        return ["--".join(self.chain[-length:]) for length in range(1, len(self.chain) + 1)]


class _AgentTree:
    """Reads the role's own entry and every subagent, inline or in `subagents/*/role.yaml`."""

    def __init__(self, document: dict[str, Any], path: Path, model: str | None, env: Mapping[str, str]) -> None:
        self.ignored_keys: list[str] = []
        self.subagents: dict[str, Subagent] = {}
        self.aliases: dict[str, tuple[str, ...]] = {}
        self._path, self._model, self._env = path, model, env
        self._agents: dict[str, _Agent] = {}
        self._ignorable = {"mode"}  # rolebox has this key, so it is not a misspelt `model`

        own = {key: value for key, value in document.items() if key not in _ROLE_BLOCKS}
        root = self._read(own | {"name": own.get("name") or "role"}, path, f"{plain(path)}: ", None)
        self.planner = _subagent(PLANNER, root.entry)
        self.planner_model = root.entry.model
        self.on_end = root.entry.on_end
        self.hooks = {hook: getattr(root.entry, hook) for hook in _HOOKS}
        self._read_children(own, path, root, folders=not names_app(path))
        self._assign_ids()

    def _read_children(self, data: dict[str, Any], path: Path, parent: _Agent, *, folders: bool) -> None:
        within = "".join(f"subagent {name}: " for name in parent.chain[-1:] if not folders)
        inline = data.get("subagents") or []
        if not isinstance(inline, list):
            raise ConfigError(f"{plain(path)}: {within}subagents must be a list, each item starting with `- name:`")
        for number, child in enumerate(inline, 1):
            name = child.get("name") if isinstance(child, dict) else None
            self._add(child, path, f"{plain(path)}: {within}subagent {plain(name or number)}: ", parent, folders=False)
        if folders:
            inline_ids = {agent.chain[-1] for agent in self._agents.values() if agent.chain[:-1] == parent.chain}
            for file in sorted(path.parent.glob("subagents/*/role.yaml")):
                child = read_document(file)
                if subagent_id(str(child.get("name"))) in inline_ids:  # as in rolebox, the inline one wins
                    self.ignored_keys.append(plain(os.path.relpath(file, self._path.parent)))
                else:
                    self._add(child, file, f"{plain(file)}: ", parent, folders=True)

    def _add(self, data: Any, path: Path, where: str, parent: _Agent, *, folders: bool) -> None:
        if not isinstance(data, dict):
            raise ConfigError(f"{where}must be a mapping with a name")
        if len(self._agents) >= MAX_SUBAGENTS or len(parent.chain) > MAX_LEVELS:
            raise ConfigError(f"{where}a role may have at most {MAX_SUBAGENTS} subagents, nested {MAX_LEVELS} deep")
        agent = self._read(data, path, where, parent)
        if agent.spellings[-1] in self._agents:
            raise ConfigError(f"{where}another subagent beside it has the id {agent.chain[-1]}; rename one")
        self._agents[agent.spellings[-1]] = agent
        self._read_children(data, path, agent, folders=folders)

    def _read(self, data: dict[str, Any], path: Path, where: str, parent: _Agent | None) -> _Agent:
        """Validates one entry, and fills in what it inherits from `parent`. The role itself has no parent."""
        fields, ignored = self._fields(data, where)
        if fields.get("permission") == "allow":  # rolebox ignores it too; Bash must be allowed by name
            ignored.append("permission")
            del fields["permission"]
        if "permission" in fields:
            fields["permission"] = read_permission(fields["permission"], f"{where}permission: ")
        fields = _with_lists(fields, "pythonTools", "canStart")
        if "retry" in fields:
            retry = fields["retry"] if isinstance(fields["retry"], dict) else {"attempts": fields["retry"]}
            fields["retry"] = validated(RetryPolicy, retry, f"{where}retry: ")
        if "check" in fields:
            check = fields["check"] if isinstance(fields["check"], dict) else {"run": fields["check"]}
            fields["check"] = validated(Check, check, f"{where}check: ")
        if "sandbox" in fields:
            fields["sandbox"] = _read_sandbox(fields["sandbox"], f"{where}sandbox: ")
        entry = validated(_Entry, fields, where)
        for name in _ONLY_AT_THE_TOP if parent else _ONLY_IN_A_SUBAGENT:
            if getattr(entry, name):
                place = "at the top of the main role.yaml" if parent else "to a subagent, under `subagents:`"
                raise ConfigError(f"{where}{to_camel(name)} belongs {place}")
        short = subagent_id(entry.name)
        if short.startswith("@"):
            raise ConfigError(f"{where}a name cannot start with @")

        changes = {key: getattr(parent.entry, key) for key in _INHERITED if parent and getattr(entry, key) is None}
        if self._model and (entry.kind == "agent" or (entry.program and self._model != SCRIPTED_MODEL)):
            changes["model"] = self._model
        if entry.prompt_file:
            prompt = _read_prompt(path.parent / entry.prompt_file, where)
            changes["prompt"] = with_variables(prompt, self._env, f"{where}prompt_file")
        changes["handler"] = entry.handler and self._from_role_folder(entry.handler, path)
        changes["output_type"] = entry.output_type and self._from_role_folder(entry.output_type, path)
        changes["python_tools"] = tuple(self._from_role_folder(each, path) for each in entry.python_tools)

        chain = (*parent.chain, short) if parent else (short,)
        self.ignored_keys += [f"{'--'.join(chain[1:])}.{key}" if parent else key for key in ignored]
        entry = entry.model_copy(update=changes)
        if entry.program and (problem := _program_problem(_subagent(short, entry))):
            raise ConfigError(f"{where}{problem}")
        return _Agent(chain, entry)

    def _from_role_folder(self, reference: str, path: Path) -> str:
        """Rewrites a Python file's path, which a subagent's own file gives from its folder, from the role's folder."""
        if path == self._path or not re.match(r"[^/].*\.py:", reference):
            return reference
        return f"{os.path.relpath(path.parent, self._path.parent)}/{reference}"

    def _fields(self, data: dict[str, Any], where: str) -> tuple[dict[str, Any], list[str]]:
        """Splits an entry into the fields that are read and the names of the keys that are ignored."""
        known = _Entry.keys_in_files()
        fields, ignored = {}, []
        for written, value in data.items():
            key = _RESPELLED.get(written, written)
            if key in fields:
                raise ConfigError(f"{where}the key {key} is repeated")
            if key in known:
                if value not in (None, ""):
                    fields[key] = with_variables(value, self._env, f"{where}{key}")
            elif key == "dispatch":  # rolebox reads only the role's own block, and its files rely on that
                ignored.append(key)
            elif key in _ROLE_BLOCKS:
                raise ConfigError(f"{where}{key} belongs at the top of the main role.yaml")
            elif key != "subagents":
                self._check_ignorable(key, where)
                ignored.append(plain(key))
        return fields, ignored

    def _check_ignorable(self, key: str, where: str) -> None:
        """Refuses an unknown key that looks like a misspelt one. Any other may be meant for rolebox, and is ignored."""
        if key in self._ignorable:
            return
        if not key.isprintable():
            raise ConfigError(f"{where}the key {plain(key)} holds an invisible character; retype it")
        if meant := nearest(key, [*_Entry.keys_in_files(), *_ROLE_BLOCKS, "subagents"], 0.8):
            raise unknown_name(where, key, [meant])
        if meant := nearest(key, ["preset", *Settings.keys_in_files()], 0.9):
            raise ConfigError(f"{where}{meant} is a setting: put it under `dispatch:`, indented")
        if len(self._ignorable) >= MAX_UNKNOWN_KEYS:
            raise ConfigError(f"{where}more than {MAX_UNKNOWN_KEYS} different keys are unknown; is this a role file?")
        self._ignorable.add(key)

    def _assign_ids(self) -> None:
        """Gives each subagent its shortest unique spelling as its id, and the other spellings as aliases."""
        uses = Counter(spelling for agent in self._agents.values() for spelling in agent.spellings)
        for whole, agent in self._agents.items():
            id = next((spelling for spelling in agent.spellings if uses[spelling] == 1), whole)
            if len(id) > MAX_ID_CHARS:
                raise ConfigError(f"{plain(self._path)}: the id {plain(id)} is longer than {MAX_ID_CHARS} characters")
            self.subagents[id] = _subagent(id, agent.entry)
            self.aliases[id] = tuple(spelling for spelling in agent.spellings if spelling != id)

    def find(self, name: str, where: str) -> str:
        """Returns the id of the subagent that `name` is a spelling of."""
        name = subagent_id(name)
        ids = [name] if name in self.subagents else [id for id, aliases in self.aliases.items() if name in aliases]
        if not ids:
            raise unknown_name(where, name, list(self.subagents), "subagent")
        if len(ids) > 1:
            raise ConfigError(f"{where}{name} could be any of {', '.join(ids)}: write one of those")
        return ids[0]

    def startable(self) -> dict[str, frozenset[str]]:
        """Returns, for each subagent's id, the ids of those nested under it and of those that its `canStart` names."""
        agents = dict(zip(self.subagents, self._agents.values(), strict=True))
        startable: dict[tuple[str, ...], set[str]] = {agent.chain: set() for agent in agents.values()}
        for id, agent in agents.items():
            for length in range(2, len(agent.chain)):
                startable[agent.chain[:length]].add(id)
            where = f"{plain(self._path)}: subagent {id}: canStart: "
            for name in agent.entry.can_start:
                startable[agent.chain].update(agents if name.strip() == "*" else [self.find(name, where)])
        return {id: frozenset(startable[agent.chain]) for id, agent in agents.items()}


def read_permission(value: Any, where: str) -> _Permission:
    """Reads `allow`, `ask` and `deny` lists, or one verdict for each tool, as in `bash: deny`."""
    if value in ("ask", "deny"):
        value = {value: ["*"]}
    if not isinstance(value, dict) or not value or value.keys() & set(_VERDICTS):
        return validated(_Permission, value, where)
    lists: dict[str, list[str]] = {verdict: [] for verdict in _VERDICTS}
    for tool, verdict in value.items():
        if verdict not in _VERDICTS and not isinstance(verdict, dict):
            raise ConfigError(f"{where}{plain(tool)} must be `allow`, `ask` or `deny`, or a tool that is set to one")
        # A rule about a tool's arguments cannot be enforced, so it denies the whole tool.
        lists["deny" if isinstance(verdict, dict) else verdict].append(tool)
    return validated(_Permission, lists, where)


class _Switch(ConfigBlock):
    sandbox: Flag


def _read_sandbox(value: Any, where: str) -> SandboxConfig | Literal[False]:
    """Reads `true`, `false`, or a sandbox's own keys."""
    if isinstance(value, dict):
        return validated(SandboxConfig, _with_lists(value, "read", "env"), where)
    return validated(_Switch, {"sandbox": value}, where.removesuffix("sandbox: ")).sandbox and SandboxConfig()


def _program_problem(subagent: Subagent) -> str | None:
    """Returns why the subagent's program could not do any work, or could not keep to the role's permissions."""
    is_claude = subagent.model.startswith("anthropic/")
    if subagent.model == DEFAULT_MODEL:
        return "a program needs a model, such as anthropic/claude-sonnet-4-6"
    if subagent.program == ("codex" if is_claude else "claude-code"):
        return f"{subagent.program} does not speak the protocol of {subagent.model}; opencode does"
    if any(map(subagent.asks, subagent.program_tools)):
        return "a program cannot wait for a person's approval; remove `ask` from its permission"
    if subagent.program == "codex" and "Bash" not in subagent.program_tools:
        return "codex reads and edits files by running commands, so it needs `permission: {allow: [Bash]}`"
    return None


def _read_prompt(path: Path, where: str) -> str:
    try:
        return read_bounded(path).decode("utf-8-sig").replace("\r\n", "\n")
    except ConfigError as error:
        raise ConfigError(f"{where}prompt_file: {error}") from None
    except ValueError:
        raise ConfigError(f"{where}prompt_file: {plain(path)} is not UTF-8 text") from None


def _subagent(id: str, entry: _Entry) -> Subagent:
    permission, tools = entry.permission or _Permission(), entry.tools or {}
    return Subagent(
        id=id,
        name=entry.name,
        description=entry.description.strip(),
        kind=entry.kind,
        model=entry.model or DEFAULT_MODEL,
        prompt=entry.prompt,
        handler=entry.handler,
        command=entry.command,
        program=entry.program,
        args=entry.args,
        repo=entry.repo,
        setup=entry.setup,
        check=entry.check,
        sandbox=SandboxConfig() if entry.program and entry.sandbox is None else entry.sandbox or None,
        python_tools=entry.python_tools,
        output_type=entry.output_type,
        gateway=entry.gateway,
        retry=entry.retry,
        temperature=entry.temperature,
        top_p=entry.top_p,
        reasoning_effort=entry.reasoning_effort,
        allowed=frozenset(name.lower() for name in (*permission.allow, *(name for name in tools if tools[name]))),
        asked=frozenset(name.lower() for name in permission.ask),
        denied=frozenset(name.lower() for name in (*permission.deny, *(name for name in tools if not tools[name]))),
    )
