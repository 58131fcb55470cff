"""role.yaml as a file: encodings, YAML's traps, variables and bounds."""

import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dispatcher.config import load_role
from dispatcher.errors import ConfigError

ROLE = """\
name: Révision 👩\u200d💻
prompt: |
  One.
  Two.
subagents:
  - name: 审阅
dispatch:
  maxConcurrent: 7
"""


@pytest.mark.parametrize(
    "content",
    [
        ROLE.encode("utf-8-sig"),
        ROLE.encode("utf-16"),
        ROLE.replace("\n", "\r\n").encode(),
        ROLE.rstrip().encode(),
        unicodedata.normalize("NFD", ROLE).encode(),
        ROLE.replace("Révision ", "Révision\xa0").encode(),
        f"---\n{ROLE}---\n".encode(),
        ROLE.replace(": 7", ":\t7 \t# seven").encode(),
    ],
    ids=[
        "bom",
        "utf-16",
        "crlf",
        "no final newline",
        "decomposed",
        "no-break space",
        "document marks",
        "tabs after a key",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, content):
    assert load(content) == load(ROLE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name: R\xe9vision", "line 1: invalid trailing UTF-8 octet; save the file as UTF-8"),
        ("# nothing", "is empty"),
        ("```yaml\nname: a\n```", "Markdown fence"),
        ("name:\xa0a\nmodel: b", "no-break space"),
        ("dispatch:\n\xa0\xa0maxDepth: 1", "invisible character"),
        ("- a", "must be a mapping"),
        ("name: a\n---\nname: b", "holds 2 YAML documents"),
        (b"dispatch:\n\tmaxConcurrent: 2", "indent with spaces"),
        ("name: a\nprompt: Say this: hello", "line 2: mapping values are not allowed"),
        ("model: {env:A}/{env:B}", "put quotes around"),
        ("dispatch:\n  maxDepth: 1\n  maxDepth: 2", "line 3: the key maxDepth is repeated"),
        ("dispatch: {maxDepth: 1}\ndispatch: {maxSteps: 1}", "line 2: the key dispatch is repeated"),
        ("prompt: !include a.md", "tags are not read"),
        ("prompt: !!python/object/apply:os.getcwd []", "tags are not read"),
        ("prompt: *important", "quote text that starts with *"),
        ("prompt: &a [*a]", "refers to no finished anchor"),
        ("prompt: [a]", "prompt must be text"),
        ('dispatch: {"\\e[2J\\n": 1}', "unknown key '\\x1b[2J\\n'"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(refusal, content, cause):
    assert cause in refusal(content)


def test_a_role_is_found_by_its_file_or_its_folder(write, tmp_path):
    with pytest.raises(ConfigError, match=r"no role file at .*role\.yaml.*dispatcher init"):
        load_role(tmp_path, env={})
    path = write("role.yaml", ROLE)
    assert load_role(tmp_path, env={}) == load_role(str(path), env={})
    assert load_role(tmp_path, env={}).folder == tmp_path


def test_text_that_looks_like_another_type_stays_text(load):
    role = load("subagents: [{name: No, description: 2024-01-01, model: 1.10, command: [sleep, 010, on]}]")
    found = role.subagents["no"]
    assert (found.description, found.model, found.command) == ("2024-01-01", "1.10", ("sleep", "010", "on"))


def test_anchors_and_merges_work_and_an_own_key_wins(load):
    role = load("models:\n  a: &base {maxConcurrent: 2, maxQueueDepth: 3}\n  b: {maxConcurrent: 9, <<: *base}")
    assert (role.models["b"].max_concurrent, role.models["b"].max_queue_depth) == (9, 3)


def test_variables_are_replaced_in_text_numbers_and_lists_quoted_or_not(load):
    role = load(
        """
        prompt: For {env:WHO} and {env:WHO}.
        model: "{env:WHO}/m"
        subagents: [{name: a, command: [run, {env:WHO}]}]
        dispatch:
          maxConcurrent: {env:N}
          maxCostPerRequest: "{env:N}"
        """,
        WHO="acme",
        N="9",
    )
    assert (role.planner.prompt, role.planner.model) == ("For acme and acme.", "acme/m")
    assert role.subagents["a"].command == ("run", "acme")
    assert (role.settings.max_concurrent, role.settings.max_cost_per_request) == (9, 9)


def test_a_variable_cannot_change_the_structure_or_name_another(load):
    text = '"\ndispatch: {maxConcurrent: 99} # {env:SECRET} \\1'
    role = load('prompt: "{env:TEXT}"', TEXT=text, SECRET="s")
    assert (role.planner.prompt, role.settings.max_concurrent) == (text, 5)


@pytest.mark.parametrize("env", [{}, {"COST": ""}])
def test_an_unset_variable_is_an_error(refusal, env):
    assert "dispatch.maxCostPerRequest needs the variable COST" in refusal(
        "dispatch:\n  maxCostPerRequest: {env:COST}", **env
    )


@pytest.mark.parametrize(
    "content",
    [
        "models: {a: {apiKeyEnv: sk-secret}}",
        "models: {a: {apiKey: sk-secret}}",
        "models: {a: {baseUrl: 'me:sk-secret@host'}}",
        "mcp: {a: {url: 'http://me:sk-secret/'}}",
        "mcp: {a: {command: run --key sk-secret}}",
        "mcp: {a: {env: {KEY: sk-secret}}}",
        "mcp: {a: {env: {KEY: 'sk-secret}}}",
    ],
)
def test_an_error_does_not_repeat_a_key(refusal, content):
    assert "sk-secret" not in refusal(content)


def test_a_file_may_fill_one_mebibyte_and_no_more(load, refusal):
    content = "prompt: ".ljust(2**20, "x")
    assert len(load(content).planner.prompt) == 2**20 - 8
    assert "larger than the limit of 1 MiB" in refusal(content + "x")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "expand to more than"),
        (f"a: &a {'x' * 500_000}\nprompt: [{'*a, ' * 100}]", "expand to more than"),
        ("prompt: " + "[" * 500_000, "nest"),
        ("prompt: " + "[" * 70 + "]" * 70, "nested more than"),
        ("".join(f"key{n}: 1\n" for n in range(50_000)), "keys are unknown"),
        ("x:\n- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(600)) + "prompt: *a600", "too deep"),
        ("subagents:\n" + "".join(f"- name: s{n}\n" for n in range(1001)), "may have at most 1000 subagents"),
    ],
    ids=["doubling aliases", "a repeated text", "endless brackets", "brackets", "keys", "chained aliases", "subagents"],
)
def test_a_small_file_cannot_cause_unbounded_work(refusal, content, cause):
    assert cause in refusal(content)


def test_a_subagent_folder_that_links_to_its_parent_is_refused(refusal, tmp_path):
    (tmp_path / "subagents").mkdir()
    (tmp_path / "subagents/again").symlink_to(tmp_path)
    assert "nested 8 deep" in refusal("name: Lead")


KEYS = st.sampled_from(
    """name prompt prompt_file model temperature permission allow deny tools handler command subagents dispatch preset
    models mcp url env price input maxConcurrent deniedTools plannerOnly reasoningEffort <<""".split()  # noqa: SIM905
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4) | st.sampled_from(["allow", "deny", "{env:A}", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(KEYS, VALUES, min_size=1, max_size=2))
@pytest.mark.slow
def test_any_file_loads_or_is_refused_in_one_line(load, document):
    try:
        assert load(json.dumps(document), A="a").name
    except ConfigError as error:
        assert str(error).isprintable()


def test_a_models_list_of_one_needs_no_brackets(load):
    model = load("models: {a/b: {allow: web_search, fallback: a/c}}").models["a/b"]
    assert (model.allow, model.fallback) == (("web_search",), ("a/c",))
