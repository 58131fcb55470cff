"""One model call as the Meter sees it: its upper bound, its reservation, and the usage that it is charged for.

The agent's calls and the gateway's each implement `Call`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Protocol, TypeVar

from dispatcher.results.transcript import SentPart
from dispatcher.store.reservations import CallBounds, Grant, Saved, Spend
from dispatcher.types import NANOS_PER_DOLLAR
from workers.providers import tokens
from workers.providers.errors import CallFailure
from workers.providers.prices import CHEAP_TIERS, MILLION, NO_EXTRAS, STANDARD, STANDARD_TIERS, Extras, Terms
from workers.providers.provider import Provider, Saver
from workers.transcript import Receipt

T_co = TypeVar("T_co", covariant=True)

DEFAULT_OUTPUT_CAP = 8192
MIN_THINKING_TOKENS = 1024  # Anthropic refuses to think within fewer
MIN_RESPONSES_CAP = 16  # the lowest output cap that OpenAI's Responses accept
TRIVIAL_PROMPT = "Say OK."
_TRIVIAL_INPUT = tokens.TEMPLATE_TOKENS + tokens.PART_TOKENS + len(TRIVIAL_PROMPT)
_XAI_TICKS_PER_DOLLAR = 10**10
_DEEPEST_FIGURE = 2  # how many objects within a `usage` object a figure can lie

# A trial cap is a low output cap for a first try. metering/calls.lua decides when a call gets one.
_FIRST_TRIAL_SHARE = 8  # before any answer is known, the trial cap is an eighth of the default cap
_TRIAL_GROWTH = 8
_LEAST_SECOND_TRIAL = 2048
_DEFAULT_GROWTH = 4  # the default cap is raised only once, since a model can repeat itself without end
_INPUT_FOR_EACH_OUTPUT = 10  # asking again pays for the input again, so a long input gets a higher trial cap

# What providers say when they refuse a call for its output cap.
_CAP_NAMED = r"max.{0,12}tokens"
_CAP_TOO_HIGH = rf"request too large|{_CAP_NAMED}.*(exceed|too large|at most|less than|<=)"
_WINDOW_AND_INPUT = r"context length (?:is|of) (\d+).*?(\d+) (?:in the messages|input tokens|tokens from the input)"
_LEAST_HALVED_CAP = 128
_SAVER_NAMED: dict[Saver, str] = {"flex": r"flex|service.?tier", "cache": r"cache.?(control|point)|prompt.?cache"}


class TrialCapError(Exception):
    """A cap that nobody asked for has cut the answer off. The Meter sends the call again with a higher cap."""


class Call(Protocol[T_co]):
    async def estimate(self, model: str, /) -> CallEstimate:
        """Bounds the call. The Meter asks once for each model that the call may be sent to."""

    async def send(self, reservation: CallReservation) -> T_co:
        """Makes one try, and reports its usage to the reservation however it ends.

        Raises CallFailedError for a failure of the provider. Calls `reservation.check_length` before anyone acts on
        the answer.
        """

    async def send_trivial(self, reservation: CallReservation) -> None:
        """Like `send`, but sends only TRIVIAL_PROMPT, to test a model that fails. Nobody sees the answer."""


@dataclass(frozen=True, slots=True)
class CallEstimate:
    """The most that one request can be billed for. `bounds` adds what follows from its provider."""

    provider: Provider
    input_bound: int  # the provider cannot count more tokens than this
    input_estimate: int  # the tokens that are charged for an answer that comes with no usage
    max_output: int | None = None  # the output cap in the request, if it has one
    default_output: int = DEFAULT_OUTPUT_CAP  # the cap when a limit needs one, and nothing else sets it
    min_output: int = 1  # a budget that leaves fewer tokens refuses the call
    answers: int = 1  # each may be as long as the cap; 0 for a call that has no output
    unbounded: str | None = None  # why the request has no upper bound. Under a limit it is then refused
    terms: Terms = STANDARD  # the tier, region and cache that the request asks for
    streams: bool = False  # the answer is written while the connection is open, and only then
    context_window: int | None = None
    subagent: str | None = None  # whose earlier answers suggest a trial cap; None forbids a trial
    # The caller can withdraw an answer that it has begun to show. So it takes a trial cap even when no other call needs
    # the room, and asks again if the default cap cuts an answer off.
    trial_if_alone: bool = False
    thinking_budget: int = 0  # a trial cap comes on top of it, since a lower one would change the request's thinking
    prefix: str | None = None  # a digest of the input's start, if other calls may share it in the provider's cache
    without: frozenset[Saver] = frozenset()  # what an earlier try may have been refused for
    cut_at: int = 0  # the highest cap that was too low
    was_raised: bool = False  # a lower `default_output` has cut the answer off
    was_lowered: bool = False  # the provider has refused a higher `default_output`
    # Asks the provider to count the input, which the Meter does only when `input_bound` takes much of a limit.
    # It returns None if the provider cannot count, and raises CallFailedError if the provider fails.
    count_input: Callable[[], Awaitable[int | None]] | None = None

    def bounds(self) -> CallBounds:
        provider = self.provider
        cap = min(filter(None, (self.max_output, provider.config.max_output_tokens)), default=None)
        bound_cost = estimate_cost = output_price = None
        if price := provider.price:
            terms = self.terms._replace(region=self.terms.region or provider.default_region)
            bound_cost, million_out = price.ceiling(self.input_bound, terms)
            output_price = million_out / MILLION
            estimate_cost = min(price.cost(self.input_estimate, 0), bound_cost)
        trial_output, least_trial = self._trial_caps()
        return CallBounds(
            self.input_bound,
            self.input_estimate,
            max_output=cap if self.answers else 0,
            bound_cost=bound_cost,
            estimate_cost=estimate_cost,
            output_price=output_price,
            default_output=self._default_within_window(),
            min_output=min(self.min_output, cap or self.min_output),
            answers=self.answers or 1,
            uncapped_output=provider.uncapped_output if self.answers else 0,
            unbounded=self.unbounded or provider.unbounded,
            rate_counts_cap=provider.rate_counts_cap,
            can_count=self.count_input is not None and provider.counts_input,
            stops_on_hang_up=self.streams and provider.stops_on_hang_up,
            trial_output=trial_output,
            least_trial=least_trial,
            trial_if_alone=self.trial_if_alone,
            was_cut=self.cut_at > 0,
            prefix=self.prefix if self.may_use("cache") else None,
        )

    def may_use(self, saver: Saver) -> bool:
        return saver not in self.without and self.provider.takes.get(saver, True)

    def trivial(self) -> CallEstimate:
        """Returns the estimate for TRIVIAL_PROMPT, sent in place of this call."""
        return CallEstimate(
            self.provider,
            _TRIVIAL_INPUT,
            tokens.estimate(_TRIVIAL_INPUT),
            max_output=MIN_RESPONSES_CAP,
            answers=min(self.answers, 1),
            terms=self.terms,
        )

    def after_cut(self, grant: Grant) -> CallEstimate:
        """Returns the estimate for the next try, after the grant's cap proved too low."""
        cap = grant.max_output or 0
        revised = replace(self, cut_at=cap, min_output=max(self.min_output, cap + 1))
        return revised if grant.is_trial else replace(revised, default_output=cap * _DEFAULT_GROWTH, was_raised=True)

    def can_raise_default(self, cap: int | None) -> bool:
        """Whether `cap` is the default cap, and a higher one may be tried."""
        is_default = cap == self.default_output and not (self.provider.config.max_output_tokens or self.max_output)
        return is_default and self.trial_if_alone and not (self.was_raised or self.was_lowered)

    def after_failure(self, grant: Grant, failure: CallFailure) -> CallEstimate | None:
        """Returns the estimate for another try, if the provider refused a cap that a limit had added."""
        cap, said = grant.max_output, failure.short_detail.lower()
        if not cap or failure.code not in ("provider_rejected", "context_length"):
            return None
        if grant.is_trial and failure.code == "provider_rejected" and not re.search(_CAP_TOO_HIGH, said):
            return self.after_cut(grant) if re.search(_CAP_NAMED, said) else None
        is_added = not (self.max_output or self.provider.config.max_output_tokens)
        if not is_added or failure.reached_model or not re.search(rf"\b{cap}\b|{_CAP_TOO_HIGH}", said):
            return None
        if not self.was_lowered and (stated := re.search(_WINDOW_AND_INPUT, said)):
            lower = min(int(stated[1]) - int(stated[2]), cap - 1)
        else:
            lower = cap // 2 if cap // 2 >= _LEAST_HALVED_CAP else 0
        return replace(self, default_output=lower, was_lowered=True) if lower > 0 else None

    def _default_within_window(self) -> int:
        """Returns the default cap, lowered for servers that refuse a cap that the context window has no room for."""
        if not (window := self.context_window) or self.was_lowered:
            return self.default_output
        # The estimate may be too high, so some room is assumed. If there is none, `after_failure` lowers the cap.
        return min(self.default_output, max(window - self.input_estimate, window // 8, self.min_output))

    def _trial_caps(self) -> tuple[int, int] | tuple[None, None]:
        """Returns the trial cap, and the lowest one that is worth a try."""
        provider = self.provider
        if not (self.subagent and self.answers) or provider.config.max_output_tokens or provider.uncapped_output:
            return None, None
        usual, ample = provider.answer_lengths[self.subagent].caps(self.default_output // _FIRST_TRIAL_SHARE)
        least = max(usual, self.cut_at // 4) + self.min_output
        raised = max(self.cut_at * _TRIAL_GROWTH, _LEAST_SECOND_TRIAL) if self.cut_at else 0
        return max(ample + self.thinking_budget, self.input_estimate // _INPUT_FOR_EACH_OUTPUT, raised, least), least


@dataclass(frozen=True, slots=True)
class CallUsage:
    """What a call used. Unless it is `complete`, the rest of its reservation becomes unconfirmed spend."""

    input_tokens: int = 0  # cached ones included; 0 if the provider has not said
    output_tokens: int = 0  # reasoning included
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cost: int | None = None  # the provider's own figure, in nano-dollars. If None, the tokens are priced
    complete: bool = False  # the provider has reported both counts, at the end of its answer
    tier: str | None = None  # these two are None if the reply does not say
    region: str | None = None
    extras: Extras = NO_EXTRAS
    splits_cache: bool = False  # the reply says how many of its cache writes were for an hour


class CallReservation:
    """The right to make one try at a call. If nothing is reported, all that was reserved stays unconfirmed."""

    def __init__(self, estimate: CallEstimate, grant: Grant, write: Callable[[str], None]) -> None:
        self.model = estimate.provider.key
        self.write = write  # takes the model's text as it arrives, for the task's stream and transcript
        self.max_output = grant.max_output  # the output cap to send
        self.shrunk_by = grant.shrunk_by  # names the limit and the amounts, if a budget made the cap smaller
        self.limited = grant.limited  # a cost or token limit applies
        self.is_trial = grant.is_trial
        self.is_shared = grant.cache is not None  # other calls will read the prefix from the cache, or this one will
        self.is_awaited = grant.cache == "lead"  # other calls go once this one's answer has begun
        self.on_answer: Callable[[], object] = _nothing  # to call when the answer begins
        self.on_flex: Callable[[], object] = _nothing
        self.show_sent: Callable[[Iterable[SentPart]], None] = lambda _: None  # takes what is new in the request
        self.receipt = Receipt()  # for the transcript
        self.savers: set[Saver] = set()  # those that the request has
        self.ended = False  # the answer has come to its end
        self.unreserved: Spend | None = None  # what a failed call wrote, if it had no cap and so reserved no output
        self._estimate = estimate
        self._usage: CallUsage | None = CallUsage()
        self._priced: tuple[CallUsage, tuple[int, bool]] | None = None  # the latest result of `_charge`

    def check_length(self, output_tokens: int, *, cut_off: bool) -> None:
        """Raises TrialCapError if the answer needs a higher cap. Otherwise notes its length, for later trial caps."""
        estimate = self._estimate
        length = output_tokens // (estimate.answers or 1)
        cap = self.max_output or 0
        if self.is_trial and (cut_off or length >= cap):  # some servers do not say that they cut a tool call
            raise TrialCapError
        # An answer that stops far short of its cap has met the model's own limit.
        if cut_off and length > cap * 0.9 and not self.shrunk_by and estimate.can_raise_default(cap):
            raise TrialCapError
        if estimate.subagent and estimate.answers:
            estimate.provider.answer_lengths[estimate.subagent].note(length)

    def use(self, saver: Saver) -> bool:
        """Notes that the request will have the saver. Returns False instead if the provider may refuse it."""
        if is_allowed := self._estimate.may_use(saver):
            self.savers.add(saver)
            if saver == "flex":
                self.on_flex()
        return is_allowed

    def after_refusal(self, failure: CallFailure) -> CallEstimate | None:
        """Returns the estimate for a try without a saver, if the provider may have refused the request for that."""
        estimate, provider = self._estimate, self._estimate.provider
        if failure.code != "provider_rejected" or failure.reached_model:
            return None
        named = {saver for saver in self.savers if re.search(_SAVER_NAMED[saver], failure.short_detail.lower())}
        # A server that imitates a provider can refuse the marks in any words, as they change the shape of a message.
        suspects = named or (set() if provider.is_own_host or "cache" in provider.takes else self.savers & {"cache"})
        return replace(estimate, without=estimate.without | suspects) if suspects else None

    def note_savers(self) -> list[Saver]:
        """Remembers what an answered request has shown of its provider. Returns the savers newly found to be refused.

        A refusal alone proves nothing, since it may have quoted a prompt.
        """
        takes = self._estimate.provider.takes
        refused = [saver for saver in self._estimate.without if takes.get(saver, True)]
        takes |= dict.fromkeys(self.savers - takes.keys(), True) | dict.fromkeys(refused, False)
        return refused

    def price_fields(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields to set in the request's `body`, so that its price is the one that was reserved."""
        return self._estimate.provider.price_fields(body, self._estimate.input_bound) if self.limited else {}

    def report(self, usage: CallUsage) -> None:
        """Sets the usage that the provider reported at the end of its answer."""
        self._usage, self.ended = replace(usage, complete=True), True
        if usage.input_tokens and not self._estimate.terms.region:
            self._estimate.provider.default_region = usage.region

    def report_partial(self, usage: CallUsage, written_bytes: int) -> None:
        """Sets the usage that the provider had reported when the call failed. Nothing more is charged."""
        self._usage = usage
        if written_bytes and not self.max_output:
            seen = tokens.estimate(written_bytes)
            self.unreserved = Spend(0, seen, self._charge(CallUsage(output_tokens=seen))[0])

    def report_estimate(self, usage: CallUsage, written_bytes: int, *, cut_off: bool) -> None:
        """Sets the usage of an answer that ended with no final report, going by the bytes that the model wrote."""
        cap, seen = self.max_output, tokens.estimate(written_bytes)
        guess = seen if not cap else cap if cut_off else min(seen, cap * self._estimate.answers)
        self._usage, self.ended = replace(usage, output_tokens=max(usage.output_tokens, guess), cost=None), True

    def quota_gap_ms(self, call_seconds: float) -> float | None:
        """Returns the time between calls like this one that the provider's rate-limit headers allow, if it has any."""
        provider, used = self._estimate.provider, self.used
        cached = self._usage.cached_tokens if self._usage and provider.vendor == "anthropic" else 0
        output = max(used.output_tokens, self.max_output or 0) if provider.rate_counts_cap else used.output_tokens
        return provider.quota.gap_ms(used.input_tokens - cached, output, call_seconds)

    def whole_receipt(self) -> Receipt:
        """Returns the receipt, with the parts of the usage that explain the call's price."""
        receipt, usage = self.receipt, self._usage or CallUsage()
        receipt.cached_tokens, receipt.cache_write_tokens = usage.cached_tokens, usage.cache_write_tokens
        receipt.tier = usage.tier
        return receipt

    def unsent(self) -> None:
        """Makes the try free, because the model never began on it."""
        self._usage = None

    @property
    def was_sent(self) -> bool:
        return self._usage is not None

    @property
    def confirmed(self) -> bool:
        """Whether `used` is all that the provider bills."""
        return self._usage is None or (self._usage.complete and self._usage.input_tokens > 0)

    @property
    def used(self) -> Spend:
        if (usage := self._usage) is None or not (self.ended or usage.input_tokens or usage.output_tokens):
            return Spend()
        input_tokens = usage.input_tokens or (self._estimate.input_estimate if self.ended else 0)
        charged = usage if usage.input_tokens else replace(usage, input_tokens=input_tokens)
        return Spend(input_tokens, usage.output_tokens, self._charge(charged)[0])

    @property
    def unpriced(self) -> bool:
        """Whether the cost in `used` leaves out something that has no known price."""
        if (usage := self._usage) is None or usage.cost is not None:
            return False
        return bool(self._estimate.provider.hidden_charges) or not self._charge(usage)[1]

    @property
    def saved(self) -> Saved | None:
        """What the cache and a cheap tier took off the price, if the call had either."""
        usage, price = self._usage, self._estimate.provider.price
        if not (usage and price and (usage.cached_tokens or usage.cache_write_tokens or self._is_cheap(usage))):
            return None
        terms, extras = self._terms_of(usage)
        counts, cached = (usage.input_tokens, usage.output_tokens), (usage.cached_tokens, usage.cache_write_tokens)
        usual = terms._replace(tier=None) if self._is_cheap(usage) else terms
        with_cache = price.charge(*counts, *cached, usual, extras)[0]
        with_both = with_cache if usual is terms else price.charge(*counts, *cached, terms, extras)[0]
        return Saved(price.charge(*counts, 0, 0, usual, extras)[0] - with_cache, with_cache - with_both)

    def _is_cheap(self, usage: CallUsage) -> bool:
        return (usage.tier or self._estimate.terms.tier) in CHEAP_TIERS

    def _terms_of(self, usage: CallUsage) -> tuple[Terms, Extras]:
        """Returns what the call is priced by. Where the reply is silent, the request's dearer terms count."""
        asked, extras = self._estimate.terms, usage.extras
        if asked.hour_cache and not usage.splits_cache:
            extras = extras._replace(hour_cache_tokens=usage.cache_write_tokens)
        tier = usage.tier or (None if asked.tier in STANDARD_TIERS else asked.tier)
        chose_tier = asked.chose_tier or "flex" in self.savers
        return Terms(tier, usage.region or asked.region, marks_cache=asked.marks_cache, chose_tier=chose_tier), extras

    def _charge(self, usage: CallUsage) -> tuple[int, bool]:
        """Returns the cost, and whether all was priced."""
        price = self._estimate.provider.price
        if usage.cost is not None or not price:
            return usage.cost or 0, usage.cost is not None
        if self._priced and self._priced[0] is usage:
            return self._priced[1]
        counts = usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens
        self._priced = usage, price.charge(*counts, *self._terms_of(usage))
        return self._priced[1]


def _nothing() -> None:
    pass


def read_usage(usage: dict[str, Any], earlier: CallUsage | None = None) -> CallUsage:
    """Reads a `usage` object of chat completions, Responses, embeddings or Anthropic's Messages.

    Returns the largest counts that the object supports, and the provider's own cost if it gives one. A stream reports
    running totals, never increments, so each figure is the larger of this one and the `earlier` one.
    """
    earlier = earlier or CallUsage()

    usage = _with_compactions(usage)
    figures = _figures(usage)

    def figure(path: str, other_path: str = "") -> float:
        return max(figures.get(path, 0), figures.get(other_path or path, 0))

    # Only Anthropic leaves its cached tokens out of the input.
    cache_read, cache_write = figure("cache_read_input_tokens"), figure("cache_creation_input_tokens")
    input_tokens = max(figure("prompt_tokens"), figure("input_tokens") + cache_read + cache_write)
    output = figure("completion_tokens", "output_tokens")
    reasoning = figure("completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens")
    if reasoning > output:  # then the output cannot include the reasoning
        output += reasoning
    if input_tokens:  # Gemini and xAI count reasoning in the total, and not in the output
        output = max(output, figure("total_tokens") - input_tokens)
    cache_read = max(cache_read, figure("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"))
    cache_write = max(
        cache_write, figure("prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens")
    )
    extras = Extras(
        hour_cache_tokens=int(figure("cache_creation.ephemeral_1h_input_tokens")),
        input_audio_tokens=int(figure("prompt_tokens_details.audio_tokens", "input_tokens_details.audio_tokens")),
        output_audio_tokens=int(figure("completion_tokens_details.audio_tokens", "output_tokens_details.audio_tokens")),
        output_image_tokens=int(figure("completion_tokens_details.image_tokens", "output_tokens_details.image_tokens")),
        web_searches=int(figure("server_tool_use.web_search_requests")),
        unpriced=int(figure("input_tokens_details.cache_write_tokens_details.ttl_12h_tokens", "other_models")),
    )
    costs = _cost(figures, is_byok=bool(usage.get("is_byok"))), earlier.cost
    return CallUsage(
        max(int(input_tokens), earlier.input_tokens),
        max(int(output), earlier.output_tokens),
        max(int(min(cache_read, input_tokens)), earlier.cached_tokens),
        max(int(cache_write), earlier.cache_write_tokens),
        max((cost for cost in costs if cost is not None), default=None),
        tier=_word(usage.get("speed")),  # Anthropic's `service_tier` is paid for in advance, and has no other price
        region=_word(usage.get("inference_geo")),
        extras=Extras._make(map(max, extras, earlier.extras)),
        splits_cache="cache_creation.ephemeral_1h_input_tokens" in figures,
    )


def _with_compactions(usage: dict[str, Any]) -> dict[str, Any]:
    """Adds Anthropic's compactions, which its totals leave out, and counts the work of advisors and fallbacks."""
    for step in steps if isinstance(steps := usage.get("iterations"), list) else ():
        kind = step.get("type") if isinstance(step, dict) else None
        if kind == "compaction":
            names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
            totals, more = _figures(usage), _figures(step)
            usage = usage | {name: totals.get(name, 0) + more.get(name, 0) for name in names}
        elif kind != "message":
            usage = usage | {"other_models": 1}
    return usage


def _word(value: object) -> str | None:
    return value if value and isinstance(value, str) else None


def _cost(figures: dict[str, float], *, is_byok: bool) -> int | None:
    def exact(path: str) -> Decimal | None:
        return Decimal(str(figures[path])) if path in figures else None

    dollars = exact("cost")
    if dollars is not None and is_byok:  # `cost` is then only OpenRouter's fee, on top of the model's bill
        upstream = exact("cost_details.upstream_inference_cost")
        dollars = None if upstream is None else dollars + upstream
    if (ticks := exact("cost_in_usd_ticks")) is not None:
        dollars = ticks / _XAI_TICKS_PER_DOLLAR
    return None if dollars is None else math.ceil(dollars * NANOS_PER_DOLLAR)


def _figures(usage: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Returns each plausible number in a `usage` object by its path, such as `prompt_tokens_details.cached_tokens`."""
    found: dict[str, float] = {}
    for name, value in usage.items():
        if type(value) in (int, float) and 0 <= value < 10**15:
            found[prefix + name] = value
        elif isinstance(value, dict) and prefix.count(".") < _DEEPEST_FIGURE:
            found |= _figures(value, f"{prefix}{name}.")
    return found
