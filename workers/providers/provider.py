"""A model key's provider: its address, its API key, its price, and what it does with an output cap.

The built-in agent, the gateway and `doctor` all take these from `Provider`. Anthropic, OpenAI, xAI and any `baseUrl`
are resolved without loading an SDK. For the other providers, pydantic-ai supplies the address and the key's variable.
"""

from __future__ import annotations

import base64
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, get_args
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from dispatcher.config import ModelConfig
from dispatcher.config.fleet import DEFAULT_MODEL, listed_model
from dispatcher.config.values import model_key
from dispatcher.errors import ConfigError, InvalidInputError
from workers.providers.prices import MAKES_IMAGES, MILLION, Pricing, price_of
from workers.providers.quota import Quota
from workers.providers.tokens import AnswerLengths

Vendor = Literal["anthropic", "openai"]  # whose protocols a server speaks
Saver = Literal["cache", "flex"]  # what the worker adds to a request to lower its price: marks for the cache, or a tier
VENDORS: tuple[Vendor, ...] = get_args(Vendor)

# Each of these providers takes its key from NAME_API_KEY, and NAME_BASE_URL changes its address.
_ADDRESSES = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com/v1",
    "xai": "https://api.x.ai/v1",
}
_SELF_HOSTED = ("ollama", "vllm")  # NAME_API_KEY is optional
_EXTRAS = ("bedrock",)  # their SDKs are extras of this package
_AWS_ADDRESS_VARIABLES = ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"]
_ALIASES = {"gemini": "google", "vertex": "google-cloud"}
# A baseUrl at one of these domains is that company's, whatever the model key is called.
_COMPANY_BY_DOMAIN = {
    "openai.com": "openai",
    "azure.com": "azure",
    "x.ai": "xai",
    "aliyuncs.com": "alibaba",
    "cerebras.ai": "cerebras",
    "groq.com": "groq",
    "openrouter.ai": "openrouter",
}
_OWN_DOMAINS = (*_COMPANY_BY_DOMAIN, "anthropic.com", "googleapis.com", "mistral.ai")
_COUNT_INPUT = ("anthropic", "openai", "azure", "google", "google-cloud", "bedrock")  # as they bill it
# These providers stop working and billing when a stream is closed. The values are their domains.
_STOP_ON_HANG_UP = {
    "anthropic": "anthropic.com",
    "openai": "openai.com",
    "azure": "azure.com",
    "xai": "x.ai",
    "deepseek": "deepseek.com",
    "fireworks": "fireworks.ai",
    "together": "together.xyz",
}
_NEWER_CAP_FIELD = ("openai", "azure", "xai", "cerebras", "groq", "github-copilot")
_RATE_COUNTS_CAP = ("openai", "azure", "cerebras", "groq", "bedrock")
_QWEN_REASONING_TOKENS = 262_144  # the longest chain of thought known of a model at Alibaba
_IMAGE_OUTPUT_TOKENS = 3780  # of Gemini's largest image, which an output cap is not known to bind
# Models that search the web, run tools or start other agents, although a request does not ask for it.
_WORKS_UNASKED = re.compile(r"-search-(api|preview)|deep-research|sonar.*-search|[:-]online$|\bcompound\b|multi-agent")
_HAS_TIERS = re.compile(r"(ft:)?(gpt-\d|o\d|codex-|chatgpt-4)")  # OpenAI's language models
_HAS_FLEX = re.compile(r"gpt-[5-9]|o3|o4-mini")
_HAS_REGIONS = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9])")  # Claude 4.6 and later
_LONG_QUERY_VALUE = 20  # a value this long in an address's query may be a key, whatever its name


class Provider:
    """The provider of one model key. What needs an API key or an SDK raises ConfigError if the worker lacks it."""

    def __init__(self, key: str, config: ModelConfig | None = None) -> None:
        self.key = key
        self.config = config = config or ModelConfig()
        prefix, _, name = key.partition("/")
        self.model_name = name or key
        self.sdk_name = _ALIASES.get(prefix, prefix)  # pydantic-ai's name for the key's prefix
        self.vendor = vendor_of(key)
        self.company = _company(prefix, config)  # who runs the server; "" for one that only imitates OpenAI
        self.own_url = config.base_url  # None leaves the address to pydantic-ai
        if not self.own_url and name and prefix in _ADDRESSES:
            self.own_url = os.environ.get(f"{prefix.upper()}_BASE_URL") or _ADDRESSES[prefix]
        # The region of a request that names none. That is the account's default, which only a reply shows, so until
        # then it is taken for the dearer one. To state a region instead would override the account's data residency.
        self.default_region = "us" if self.vendor == "anthropic" and _HAS_REGIONS.match(name) else None
        self.answer_lengths: dict[str, AnswerLengths] = defaultdict(AnswerLengths)  # by subagent
        self.takes: dict[Saver, bool] = {}  # as far as its answers have shown
        self.quota = Quota()

    # The address.

    @cached_property
    def address(self) -> SplitResult:
        """The base URL, for a provider that speaks OpenAI's protocols or Anthropic's."""
        if self.own_url:
            return urlsplit(self.own_url)
        if not speaks_openai(self.sdk_name):
            raise ConfigError(f"The provider of {self.key!r} speaks none of the gateway's protocols: give it a baseUrl")
        with self.explaining_setup():
            return urlsplit(str(self.sdk_class()(api_key=self.api_key).base_url))

    @property
    def origin(self) -> str:
        """The host and the port, without a login."""
        return self.address.netloc.rpartition("@")[2]

    @cached_property
    def is_own_host(self) -> bool:
        """Whether calls go to the provider's own service, and not to a proxy or to a server that imitates it."""
        moved_by = [f"{self.sdk_name.upper().replace('-', '_')}_BASE_URL"]
        moved_by += {"azure": ["AZURE_OPENAI_ENDPOINT"], "bedrock": _AWS_ADDRESS_VARIABLES}.get(self.sdk_name, [])
        if not (url := self.own_url or next(filter(None, map(os.environ.get, moved_by)), None)):
            return self.sdk_name not in _SELF_HOSTED
        host = urlsplit(url).hostname or ""
        is_rented = host.endswith(".cloudapp.azure.com")  # anyone's virtual machine
        return ".".join(host.split(".")[-2:]) in _OWN_DOMAINS and not is_rented

    @cached_property
    def proxy(self) -> str | None:
        return None if proxy_bypass(self.origin) else getproxies().get(self.address.scheme)

    def url(self, path: str, query: str) -> str:
        """Returns the URL of an endpoint such as /messages. The base URL's own query is kept."""
        root = self.address.path.rstrip("/")
        if self.vendor == "anthropic":  # its base URL may or may not end in /v1
            root = root.removesuffix("/v1") + "/v1"
        query = "&".join(filter(None, (self.address.query, query)))
        return f"{self.address.scheme}://{self.origin}{root}{path}" + (f"?{query}" if query else "")

    # The API key.

    @cached_property
    def api_key(self) -> str | None:
        """None if the server needs none, or its SDK finds credentials. A baseUrl gets only what `apiKeyEnv` names."""
        name, is_optional = self.sdk_name, False
        if self.config.api_key_env:
            variables: tuple[str, ...] = (self.config.api_key_env,)
        elif self.config.base_url:
            variables = ()
        elif name in _ADDRESSES or name in _SELF_HOSTED:
            variables = (f"{name.upper()}_API_KEY",)
            is_optional = name in _SELF_HOSTED or (name == "openai" and bool(os.environ.get("OPENAI_BASE_URL")))
        else:
            variables = self.sdk_class().credential_env_vars
        for variable in variables:
            if value := os.environ.get(variable, "").strip():
                if not re.fullmatch(r"[!-~]+", value):
                    raise ConfigError(f"{variable} holds a space or a character that no API key has")
                return value
        if variables and not is_optional:
            raise ConfigError(f"The model {self.key!r} needs an API key: set {variables[0]}")
        return None

    @cached_property
    def auth_headers(self) -> dict[str, str]:
        """The headers that carry the API key, and the login in the base URL if it has one."""
        address, headers = self.address, {}
        if self.api_key:
            if self.vendor == "openai" or self.config.base_url:  # a server that imitates Anthropic may want either
                headers["authorization"] = f"Bearer {self.api_key}"
            if self.vendor == "anthropic":
                headers["x-api-key"] = self.api_key
            if self.company == "azure":
                headers["api-key"] = self.api_key
        if address.username or address.password:
            login = f"{unquote(address.username or '')}:{unquote(address.password or '')}"
            headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        return headers

    @cached_property
    def secrets(self) -> set[str]:
        """The API key, and whatever in the base URL may be a password or a key."""
        address = self.address if self.own_url or speaks_openai(self.sdk_name) else urlsplit("")
        in_query = [
            value
            for name, value in parse_qsl(address.query)
            if re.search("key|token|sig", name.lower()) or len(value) >= _LONG_QUERY_VALUE
        ]
        return set(filter(None, (self.api_key, address.password, unquote(address.password or ""), *in_query)))

    def redact(self, text: str, shortest: int = 1) -> str:
        """Hides each secret of at least `shortest` characters. Providers quote the key that they refuse."""
        for secret in sorted(self.secrets, key=len, reverse=True):  # one may contain another
            if len(secret) >= shortest:
                text = text.replace(secret, "***")
        return text

    # The price and the output cap, on which every bound of a call's cost rests.

    @cached_property
    def price(self) -> Pricing | None:
        return price_of(self.key, self.config)

    @cached_property
    def context_window(self) -> int | None:
        listed = listed_model(f"{self.company}/{self.model_name}") if self.company else None
        return self.config.context_window or (listed.context_window if listed else None)

    @cached_property
    def counts_input(self) -> bool:
        """Whether to trust the counting endpoint. A proxy's may answer with a guess, or with a constant."""
        if self.config.counts_input is not None:
            return self.config.counts_input
        return self.is_own_host and _ALIASES.get(self.company, self.company) in _COUNT_INPUT

    @cached_property
    def stops_on_hang_up(self) -> bool:
        """Whether closing a stream stops the provider's work, and its bill. A proxy may let the model go on."""
        if self.config.stops_on_hang_up is not None:
            return self.config.stops_on_hang_up
        if not self.own_url:
            return self.is_own_host and self.sdk_name in _STOP_ON_HANG_UP
        host = f".{urlsplit(self.own_url).hostname}"
        is_listed = host.endswith(tuple(f".{domain}" for domain in _STOP_ON_HANG_UP.values()))
        return is_listed and (self.is_own_host or not host.endswith(".azure.com"))

    @property
    def cap_field(self) -> str:
        """The field of a chat completion in which this provider obeys an output cap."""
        # Many servers silently ignore the newer field, and only OpenAI's reasoning models refuse the older one.
        newer = self.company in _NEWER_CAP_FIELD or re.match(r"gpt-[5-9]|o\d|codex-", self.model_name)
        return "max_completion_tokens" if newer else "max_tokens"

    @property
    def rate_counts_cap(self) -> bool:
        """Whether a call's whole output cap counts towards the provider's tokens a minute, used or not."""
        return self.company in _RATE_COUNTS_CAP

    @property
    def uncapped_output(self) -> int:
        """The most output tokens that can be billed on top of the cap, where the cap does not bind reasoning."""
        if self._is_grok:
            return self.context_window or 0
        if self.company == "alibaba":
            return min(self.context_window or _QWEN_REASONING_TOKENS, _QWEN_REASONING_TOKENS)
        return _IMAGE_OUTPUT_TOKENS if MAKES_IMAGES.search(self.model_name) else 0

    @cached_property
    def hidden_charges(self) -> str | None:
        """Why the model's calls cost more than their tokens at its price, or None if they do not."""
        name, rates = self.model_name, self.price and self.price.rates(0)[0]
        if _WORKS_UNASKED.search(name) or (re.search(r"(^|/)sonar\b", name) and not (rates and rates.calls)):
            return "the model searches or runs tools unasked"
        if MAKES_IMAGES.search(name) and not (rates and rates.output_image):
            return "the model makes images, whose price is not known"
        return None

    @property
    def unbounded(self) -> str | None:
        """Why no call on this model has an upper bound, or None if calls have one."""
        if self._is_grok and not self.context_window:
            return "its output cap does not bind reasoning: set its contextWindow under models:"
        if self.hidden_charges and "model" not in self.config.allow:
            return f"{self.hidden_charges}. {how_to_allow('model')}"
        return None

    @property
    def serves_openai(self) -> bool:
        """Whether it is OpenAI or Azure, or stands in for OpenAI."""
        return self.company in ("openai", "azure") or (self.sdk_name, self.company) == ("openai", "")

    @property
    def has_flex(self) -> bool:
        """Whether to expect a flex tier at half the price. Anthropic has none, and Groq's is no cheaper."""
        is_known = self.company in ("google", "gemini") or (self.serves_openai and _HAS_FLEX.match(self.model_name))
        is_asked_for = self.config.tier == "flex" and self.vendor != "anthropic" and self.company != "groq"
        return self.takes.get("flex", bool(is_known or is_asked_for))

    @property
    def has_batches(self) -> bool:
        """Whether it has OpenAI's or Anthropic's batch API, at half the price."""
        if self.config.batch is not None:
            return self.config.batch and bool(self.own_url)
        return self.company in VENDORS and self.is_own_host

    def price_fields(self, body: Mapping[str, Any], input_bound: int) -> dict[str, Any]:
        """Returns the fields that keep a request in OpenAI's protocols to the known price, whatever the account says.

        An OpenAI project or an Azure deployment can default to a dearer tier, and OpenRouter can pick a dearer host.
        """
        if self.company == "openrouter" and self.price and "provider" not in self.config.allow:
            rates = self.price.rates(input_bound)[0]
            highest = {"prompt": rates.input, "completion": rates.output, "request": (rates.calls or 0) / MILLION}
            routing = dict(given) if isinstance(given := body.get("provider"), dict) else {}
            stated = dict(given) if isinstance(given := routing.get("max_price"), dict) else {}
            for name, most in highest.items():
                with suppress(KeyError, TypeError, ValueError):
                    most = min(float(most), float(stated[name]))
                stated[name] = float(most)
            return {"provider": routing | {"max_price": stated}}
        serves_openai = self.serves_openai
        if self.company == "azure":  # its API has had tiers since October 2025
            version = dict(parse_qsl(self.address.query)).get("api-version") or os.environ.get("OPENAI_API_VERSION", "")
            serves_openai = not "2000" < version < "2025-10"
        is_left_to_account = body.get("service_tier") in (None, "auto") and "service_tier" not in self.config.allow
        if serves_openai and is_left_to_account and _HAS_TIERS.match(self.model_name):
            return {"service_tier": "default"}
        return {}

    @property
    def _is_grok(self) -> bool:
        """Grok's cap binds neither its reasoning nor its tool calls, whoever serves it."""
        return self.company == "xai" or bool(re.search(r"(^|/)grok-", self.model_name))

    # pydantic-ai.

    def sdk_class(self) -> Any:
        """Returns pydantic-ai's class for the key's prefix, which loads that provider's SDK."""
        from pydantic_ai.providers import infer_provider_class

        name = self.sdk_name
        try:
            return infer_provider_class(name if self.key.partition("/")[2] else "")
        except ImportError:
            package = "agent-dispatcher" if name in _EXTRAS else "pydantic-ai-slim"
            raise ConfigError(f"The model {self.key!r} needs its SDK: pip install '{package}[{name}]'") from None
        except ValueError:
            raise ConfigError(
                f"The model {self.key!r} needs a baseUrl under models:, or the form provider/model with a provider "
                "such as anthropic, openai, google, groq, mistral, xai, openrouter or ollama"
            ) from None

    @contextmanager
    def explaining_setup(self) -> Iterator[None]:
        """Rewords pydantic-ai's set-up errors, which speak of its own classes, in terms of the role file."""
        from pydantic_ai.exceptions import UserError

        try:
            yield
        except UserError as error:
            wanted = re.search(r"`([A-Z][A-Z_]+)`", error.message)
            advice = f"set {wanted[1]}, or give" if wanted else "give"
            raise ConfigError(f"To reach the model {self.key!r}, {advice} it a baseUrl under models:") from None


class Providers:
    """Finds the provider for a model key, or for the model that a request to the gateway names."""

    def __init__(self, models: Mapping[str, ModelConfig]) -> None:
        self._models = models
        # The cache is bounded because a request can name any model.
        self.get = lru_cache(maxsize=256)(lambda key: Provider(key, models.get(key)))

    def for_request(self, vendor: Vendor, name: object, own_key: str) -> Provider:
        """Picks by the model's `name` in a request: the task's own key, then `models:`, then `vendor/name`.

        Raises ConfigError if the worker cannot call that provider.
        """
        if not isinstance(name, str):
            if provider := self._first_reachable(vendor, own_key):
                return provider
            raise ConfigError("the worker has no API key or baseUrl for this protocol")
        known = [key for key in (own_key, *self._models) if vendor_of(key) == vendor]
        key = next((key for key in known if (key.partition("/")[2] or key) == name), f"{vendor}/{name}")
        try:
            key = model_key(key)
        except ValueError as error:
            raise InvalidInputError(f"the request's `model` {error}") from None
        return self.reachable(key)

    def vendors(self, own_key: str) -> list[Vendor]:
        """Returns the vendors whose protocols the worker has an API key or a baseUrl for."""
        return [vendor for vendor in VENDORS if self._first_reachable(vendor, own_key)]

    def _first_reachable(self, vendor: Vendor, own_key: str) -> Provider | None:
        for key in (own_key, f"{vendor}/{DEFAULT_MODEL}", *self._models):
            # A task that names no model has the key "default". Finding that unreachable would load pydantic-ai.
            if vendor_of(key) == vendor and key != DEFAULT_MODEL:
                with suppress(ConfigError):
                    return self.reachable(key)
        return None

    def reachable(self, key: str) -> Provider:
        provider = self.get(key)
        _ = provider.auth_headers  # raises ConfigError if it has no address or lacks its API key
        return provider


def how_to_allow(name: str) -> str:
    return f"`allow: [{name}]` under the model in models: lets it pass"


def vendor_of(key: str) -> Vendor:
    return "anthropic" if key.partition("/")[0] == "anthropic" else "openai"


def speaks_openai(sdk_name: str) -> bool:
    """Whether pydantic-ai reaches this provider, which is not OpenAI itself, through OpenAI's SDK."""
    from pydantic_ai.models import OpenAIChatCompatibleProvider

    return sdk_name in get_args(OpenAIChatCompatibleProvider.__value__)


def _company(prefix: str, config: ModelConfig) -> str:
    url = config.base_url or (os.environ.get("OPENAI_BASE_URL") if prefix == "openai" else None)
    if not url:
        return prefix
    domain = ".".join((urlsplit(url).hostname or "").split(".")[-2:])
    return _COMPANY_BY_DOMAIN.get(domain, "" if prefix == "openai" else prefix)
