"""Gives programs their environment variables, without the worker's secrets."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from dispatcher.config import Role

_REDIS_NAME = re.compile(r"(REDIS|VALKEY).*(URL|PASS|AUTH)", re.IGNORECASE)
_REDIS_VALUE = re.compile(r"\b(redis|valkey)s?(\+\w+)?://", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"((^|_)(KEYS?|PASS)|_PWD)_?\d*$|((^|_)(API_?KEYS?|TOKEN|SECRET|CREDENTIALS?)|PASS(WORD|WD|PHRASE))(_|\d*$)",
    re.IGNORECASE,
)
# Each pattern captures a password twice: with its prefix (`user:` or `password=`), and alone. The first allows for
# an unescaped / or @ in the password, and does not take a port for one.
_URL_PASSWORDS = (
    re.compile(r"://([^\s/:\[]*:(?!\d+[/,;?])([^\s@]+(?:@[^\s/@]*)*))@"),
    re.compile(r"[?&;](password=([^\s&;]+))", re.IGNORECASE),
)
SHORTEST_KEY = 8  # hiding a shorter value would garble ordinary text

# A variable belongs to a model provider, or to a cloud that sells models, if its name starts with one of these.
_PROVIDER_PREFIX = re.compile(
    r"(ANTHROPIC|CLAUDE|OPENAI|CODEX|OPENCODE|AWS|AZURE|GOOGLE|GEMINI|VERTEX(AI)?|CLOUDSDK|GROQ|MISTRAL|XAI|GROK|COHERE"
    r"|CO(?=_API_KEY|_BASE_URL)|DEEPSEEK|OPENROUTER|TOGETHER(AI)?|FIREWORKS|CEREBRAS|MOONSHOT(AI)?|KIMI|NEBIUS|ALIBABA"
    r"|DASHSCOPE|OVHCLOUD|SAMBANOVA|ZAI|ZHIPU(AI)?|MINIMAX|PERPLEXITY(AI)?|DEEPINFRA|NVIDIA|NOVITA|BASETEN|REPLICATE"
    r"|SILICONFLOW|AI21|WATSONX|CRUSOE|HF|HUGGING_?FACE|META(?=_API|_MODEL)|VOYAGE|DEEPGRAM|ELEVENLABS|OTARI|STAV|PAIG"
    r"|TYPESAFE|OLLAMA|VLLM|LMSTUDIO|LITELLM|HELICONE|PORTKEY|(GITHUB_)?COPILOT|HEROKU_INFERENCE|VERCEL_OIDC"
    r"|(VERCEL_|PYDANTIC_)?AI_GATEWAY)_"
)
# Of a provider's variables, these get a credential without being named like one, or choose where calls go.
_LOGIN_OR_ADDRESS = re.compile(
    r".*_(KEY_(ID|FILE_DESCRIPTOR)|PROFILE|CREDS_FILE|CERTIFICATE_PATH|CUSTOM_HEADERS|BASE_URL|API_BASE|UNIX_SOCKET)"
    r"|AWS_(CONTAINER_.*|ROLE_ARN)|AZURE_.*ENDPOINT|ANTHROPIC_FEDERATION_.*|OPENCODE_AUTH_CONTENT"
    r"|CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|GATEWAY|ANTHROPIC_.*)|HOST_AUTH_.*)"
)
# Without its variables, a cloud's SDK would try the user's default login and then the machine's, which may be another
# account altogether. These make it find none.
_NO_CLOUD_LOGIN = {
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}


def with_gateway(role: Role, url: str, key: str) -> dict[str, str]:
    """Returns a program's environment, in which the gateway replaces every provider's address and credentials.

    That includes a protocol that the worker has no key for. The gateway then refuses the call, where the program would
    otherwise turn to a login of its own.
    """
    return through_gateway(_without_providers(role) | _NO_CLOUD_LOGIN, url, key)


def through_gateway(given: dict[str, str], url: str, key: str) -> dict[str, str]:
    """Returns the variables with those added that send a program's model calls to the gateway."""
    env = given | {"DISPATCH_GATEWAY_URL": url, "ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
    env |= dict.fromkeys(("DISPATCH_GATEWAY_KEY", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"), key)
    # Claude Code and opencode prefer their settings files to the variables above. These two overrule the files.
    env["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] = "1"
    env["OPENCODE_CONFIG_CONTENT"] = _opencode_config(env.get("OPENCODE_CONFIG_CONTENT", ""), url, key)
    # opencode and Codex prefer a stored login, with which opencode ignores any address. These two replace the login.
    env |= {"OPENCODE_AUTH_CONTENT": "{}", "CODEX_API_KEY": key}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in env):
        bypassed = env.get("no_proxy") or env.get("NO_PROXY")
        env["no_proxy"] = env["NO_PROXY"] = "*" if bypassed == "*" else ",".join(filter(None, (bypassed, "127.0.0.1")))
    return env


def with_real_keys() -> dict[str, str]:
    """Returns the environment of a command with `gateway: false`: all but what gives access to Redis or the web API."""
    return {name: value for name, value in os.environ.items() if not _gives_fleet_access(name, value)}


def for_bash(role: Role) -> dict[str, str]:
    """Returns the `Bash` tool's environment. A model reads what it prints, so it has no secret of any kind."""
    env = {name: value for name, value in _without_providers(role).items() if not _url_passwords(value)}
    env = {name: env[name] for name in env if not _is_key(name, role) and not name.upper().endswith("_BASE_URL")}
    return env | _NO_CLOUD_LOGIN


def _without_providers(role: Role) -> dict[str, str]:
    """Drops providers' credentials and addresses, and any variable that has a copy of a key. Other secrets stay.

    The path of a credentials file is no key, and an unrelated variable may have the same one, such as /dev/null.
    """
    env, models = with_real_keys(), role.models.values()
    theirs = set(filter(_PROVIDER_PREFIX.match, env)) | (env.keys() & {model.api_key_env for model in models})
    dropped = {name for name in theirs if _is_key(name, role) or _LOGIN_OR_ADDRESS.fullmatch(name)}
    secrets = [env[name].strip() for name in dropped if _is_key(name, role) and not os.path.exists(env[name])]
    secrets += [model.base_url for model in models if model.base_url and re.search("[@?]", model.base_url)]
    secrets = [secret for secret in secrets if len(secret) >= SHORTEST_KEY]
    return {name: env[name] for name in env.keys() - dropped if not any(secret in env[name] for secret in secrets)}


def _opencode_config(given: str, url: str, key: str) -> str:
    """Adds to the user's inline configuration of opencode that its only providers are the gateway's two."""
    config: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        config |= json.loads(given)
    providers = {name: {"options": {"baseURL": f"{url}/v1", "apiKey": key}} for name in ("anthropic", "openai")}
    return json.dumps(config | {"enabled_providers": list(providers), "provider": providers})


def keys(role: Role) -> list[str]:
    """Returns the secrets to hide in a program's error text. The longest come first, as one may contain another."""
    found = {value for name, value in os.environ.items() if len(value) >= SHORTEST_KEY and _is_key(name, role)}
    for value in os.environ.values():
        for labelled, password in _url_passwords(value):
            found.add(password if len(password) >= SHORTEST_KEY else labelled)
            if len(decoded := unquote(password)) >= SHORTEST_KEY:
                found.add(decoded)
    return sorted(found, key=len, reverse=True)


def _url_passwords(value: str) -> list[tuple[str, str]]:
    """Returns the passwords of the URLs in a value, each with its prefix and alone."""
    return [found for pattern in _URL_PASSWORDS for found in pattern.findall(value)]


def _gives_fleet_access(name: str, value: str) -> bool:
    own_secret = name.startswith("ROLEBOX_") and _SECRET_NAME.search(name)
    return bool(own_secret or _REDIS_NAME.search(name) or _REDIS_VALUE.search(value))


def _is_key(name: str, role: Role) -> bool:
    """Returns whether the role names the variable as an API key, or its name looks like a secret's."""
    return any(name == model.api_key_env for model in role.models.values()) or bool(_SECRET_NAME.search(name))
