from decimal import Decimal

import pytest

from dispatcher.config import FleetConfig
from dispatcher.names import PLANNER

ROLE = """
name: Review lead
model: anthropic/big
reasoningEffort: high
temperature: 0.3
prompt: Plan.
subagents:
  - name: Code  Reviewer
    prompt: Review.
    top_p: 0.9
  - name: Indexer
    handler: handlers.py:index
    model: search/index
  - name: Coder
    command: [opencode, run]
models:
  local/smol:
    baseUrl: http://127.0.0.1:8080/v1
    apiKeyEnv: LOCAL_KEY
    price: {input: 0.10, output: 0.40, cacheRead: 0}
    maxOutputTokens: 1024
mcp:
  docs: {command: [python, docs.py], env: {PORT: 80}}
  wiki: {url: "http://127.0.0.1:9/mcp"}
"""


def test_a_role_gives_its_planner_subagents_models_and_tool_servers(load):
    role = load(ROLE)
    assert (role.planner.id, role.planner.prompt, role.planner.reasoning_effort) == (PLANNER, "Plan.", "high")
    assert [(each.id, each.kind, each.model) for each in role.subagents.values()] == [
        ("code-reviewer", "agent", "anthropic/big"),
        ("indexer", "handler", "search/index"),
        ("coder", "command", "anthropic/big"),
    ]
    reviewer = role.subagents["code-reviewer"]
    assert (reviewer.temperature, reviewer.top_p, reviewer.reasoning_effort) == (0.3, 0.9, None)
    smol = role.models["local/smol"]
    assert (smol.base_url, smol.api_key_env, smol.max_output_tokens) == ("http://127.0.0.1:8080/v1", "LOCAL_KEY", 1024)
    assert (smol.price.input, smol.price.cache_read, smol.price.cache_write) == (Decimal("0.1"), 0, None)
    assert (role.mcp["docs"].command, role.mcp["docs"].env) == (("python", "docs.py"), {"PORT": "80"})
    assert role.mcp["wiki"].url == "http://127.0.0.1:9/mcp"


def test_with_no_model_anywhere_the_key_is_default_and_there_is_no_planner(load):
    role = load("subagents: [{name: a, handler: 'pkg.mod:f'}]")
    assert role.subagents["a"].model == "default"
    assert PLANNER not in FleetConfig(role.published).stored()["routes"]


def test_the_model_option_replaces_the_model_of_every_agent_but_not_a_handlers_own(load):
    role = load(
        "{model: a/1, subagents: [{name: x, model: a/2}, {name: y, model: a/3, handler: 'h.py:f'}]}", model="b/new"
    )
    assert [each.model for each in (role.planner, *role.subagents.values())] == ["b/new", "b/new", "a/3"]


def test_subagents_in_folders_nest_inherit_and_find_their_own_files(load, write):
    write("subagents/one/role.yaml", "{name: Middle, model: b/2, prompt_file: P.md, tools: {Bash: true}}")
    write("subagents/one/P.md", "For {env:WHO}.\r\n".encode("utf-8-sig"))
    write("subagents/one/subagents/two/role.yaml", "{name: Leaf, handler: 'h.py:f', tools: null}")
    role = load("{name: Top, model: a/1, temperature: 0, top_p: 0.5}", WHO="us")
    leaf = role.subagents["leaf"]
    assert role.subagents["middle"].prompt == "For us.\n"
    assert (leaf.model, leaf.temperature, leaf.handler) == ("b/2", 0, "subagents/one/subagents/two/h.py:f")
    assert leaf.top_p == 0.5
    assert leaf.allows("Bash", default=False)


def test_an_inline_subagent_hides_a_folder_of_the_same_name(load, write):
    write("subagents/a/role.yaml", "{name: A, prompt: folder}")
    role = load("subagents: [{name: a, prompt: inline}]")
    assert (role.subagents["a"].prompt, role.ignored_keys) == ("inline", ("subagents/a/role.yaml",))


def test_chained_ids_tell_equal_names_apart(load):
    role = load("""
        name: Team Lead
        subagents:
          - name: Tester
          - {name: Web, subagents: [{name: Tester}, {name: Designer}]}
        """)
    assert list(role.subagents) == ["team-lead--tester", "web", "web--tester", "designer"]
    routes = FleetConfig(role.published).stored()["routes"]
    assert routes.pop("tester") == {"ambiguous": ["team-lead--tester", "web--tester"]}
    assert {alias: route["id"] for alias, route in routes.items() if alias != route["id"]} == {
        "team-lead--web": "web",
        "team-lead--web--tester": "web--tester",
        "web--designer": "designer",
        "team-lead--web--designer": "designer",
    }


def test_every_subagent_can_be_reached_when_one_is_named_like_the_role(load):
    role = load("{name: a, subagents: [{name: x}, {name: a, subagents: [{name: x}]}]}")
    routes = FleetConfig(role.published).stored()["routes"]
    assert [routes[id]["id"] for id in role.subagents] == ["a--x", "a", "a--a--x"]


@pytest.mark.parametrize(
    ("subagents", "cause"),
    [
        ("[{name: A b}, {name: a-B}]", "another subagent beside it has the id a-b"),
        ("[{name: '@planner'}]", "cannot start with @"),
        ("[{prompt: p}]", "subagent 1: name is required"),
        (f"[{{name: {'x' * 201}}}]", "1 to 200 printable characters"),
        ("[reviewer]", "must be a mapping with a name"),
        ("{reviewer: {prompt: p}}", "subagents must be a list"),
        ("[{name: a, handlr: 'h.py:f'}]", "subagent a: unknown key handlr; did you mean handler?"),
        ("[{name: a, handler: h.py}]", "handlers.py:function"),
        ("[{name: a, handler: 'h.py:f', command: [x]}]", "both a handler and a command"),
        ("[{name: a, command: opencode run}]", "command must be a list"),
        ("[{name: a, command: []}]", "command must not be empty"),
        ("[{name: a, prompt_file: gone.md}]", "gone.md: No such file"),
        ("[{name: a, model: '*'}]", "must name one model"),
        ("[{name: a, temperature: 3}]", "from 0 to 2"),
        ("[{name: a, permissions: {deny: [Read]}}]", "did you mean permission?"),
        ("[{name: a, permission: {allow: [Bash], denny: [Read]}}]", "did you mean deny?"),
        ("[{name: a, permission: {denny: [Read]}}]", "denny must be `allow`, `ask` or `deny`"),
        ("[{name: a, permission: {deny: ['Bash(rm *)']}}]", "must name whole tools"),
        ("[{name: a, models: {}}]", "belongs at the top"),
    ],
)
def test_a_bad_subagent_is_refused_with_its_cause(refusal, subagents, cause):
    assert cause in refusal(f"subagents: {subagents}")


def test_keys_for_roleboxs_other_features_are_passed_over_and_listed(load):
    role = load("""
        name: Lead
        mode: primary
        permission: allow
        hooks: {token: "{env:UNSET}"}
        subagents:
          - {name: a, skills: [x], dispatch: {maxActivePerParent: 1}}
        """)
    assert role.ignored_keys == ("mode", "hooks", "permission", "a.skills", "a.dispatch")
    assert role.settings.max_active_per_parent == 3
    assert not role.planner.allows("Bash", default=False)


@pytest.mark.parametrize(
    ("rules", "usable"),
    [
        ("tools: null", "Read docs_find"),
        ("permission: {allow: [bash]}", "Read docs_find Bash"),
        ("permission: {allow: [Bash, Write], deny: [BASH, read]}", "docs_find Write"),
        ("permission: {allow: [Bash]}\ntools: {bash: false, Write: true}", "Read docs_find Write"),
        ("permission: {deny: [Bash]}\ntools: {Bash: true}", "Read docs_find"),
        ("permission: {allow: [Bash], deny: ['*']}", "Bash"),
        ("permission: {allow: ['*'], deny: [Bash]}", "Read docs_find Write"),
        ("permission: {allow: [docs_find], deny: [docs_*]}", "Read"),
        ("permission: {write: allow, read: ask, bash: {'git *': allow}}", "Read docs_find Write"),
        ("permission: {ask: [Bash, Write], deny: [write]}", "Read docs_find Bash"),
        ("permission: ask", "Read docs_find"),
        ("permission: deny", ""),
    ],
)
def test_a_deny_wins_and_unnamed_tools_keep_their_default(load, rules, usable):
    defaults = {"Read": True, "docs_find": True, "Bash": False, "Write": False}
    child = load(f"{rules}\nsubagents: [{{name: child}}]").subagents["child"]
    assert [tool for tool, default in defaults.items() if child.allows(tool, default=default)] == usable.split()


def test_a_subagents_own_permission_replaces_its_parents_but_the_tools_map_still_holds(load):
    role = load("""
        permission: {deny: [Write]}
        tools: {Bash: false}
        subagents: [{name: a, permission: {allow: [Write, Bash]}}]
        """)
    assert [role.subagents["a"].allows(tool, default=False) for tool in ("Write", "Bash")] == [True, False]


# The keys of role.yaml that are about Python functions.


def fetch(retry):
    return f"subagents: [{{name: Fetch, handler: 'app.py:fetch', retry: {retry}}}]"


def test_a_retry_policy_is_a_mapping_or_a_number_of_attempts(load):
    policies = [load(fetch(text)).subagents["fetch"].retry for text in ("3", "{attempts: 2, backoffMs: 5}", "{}")]
    assert [(each.attempts, each.backoff_ms) for each in policies] == [(3, 1000), (2, 5), (5, 1000)]


@pytest.mark.parametrize("spelling", ["onStartup", "on_startup"])
def test_a_hook_is_spelled_as_here_or_as_in_arq(load, spelling):
    assert load(f"{spelling}: app.py:startup").on_startup == "app.py:startup"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fetch("{attempts: 0}"), "retry: attempts"),
        (fetch("true"), "retry: attempts"),
        (fetch("{backoff: 1}"), "backoffMs"),
        ("subagents: [{name: Agent, retry: 3}]", "retry is for a handler or a command"),
        ("subagents: [{name: Agent, onStartup: 'a.py:b'}]", "at the top of the main role.yaml"),
        ("onShutdown: shutdown", "handlers.py:function"),
    ],
)
def test_a_slip_is_refused(refusal, text, message):
    assert message in refusal(text)


# The keys that are about coding agents.


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("program: claude-code", "a program needs a model"),
        ("program: claude-code, model: openai/gpt-5.4", "claude-code does not speak the protocol of openai/gpt-5.4"),
        ("program: codex, model: anthropic/m", "codex does not speak the protocol of anthropic/m"),
        ("program: codex, model: openai/m, sandbox: false", "it needs `permission: {allow: [Bash]}`"),
        ("program: opencode, model: openai/m, permission: {ask: [Bash]}", "cannot wait for a person's approval"),
    ],
)
def test_a_program_that_could_not_work_as_the_role_says_is_refused(refusal, keys, message):
    assert message in refusal(f"subagents: [{{name: Coder, {keys}}}]")
