"""Predicts what the rest of a run of `map` will use from the items that have ended, and warns of limits in its way.

Cost follows an item's size, and a few large items can account for much of it. So a line is fitted through the ended
items, which predicts each other item from its size, and the scatter around that line gives the range. Survey
statisticians call this a regression estimator. `--estimate` uses it on a sample, and every other run as it goes.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from dispatcher.config import Pool
from dispatcher.support.text import dollars
from dispatcher.types import PeriodUsage, RequestUsage, Usage

DEFAULT_SAMPLE_SIZE = 30
AMOUNTS = ("cost", "input_tokens", "output_tokens")
_STANDARD_ERRORS = 3  # more than the usual two: the lengths of answers are skewed, and a sample misses the longest
_LEAST_MARGIN = 0.05  # a sample with no scatter does not prove that the other items have none
_MOST_FITTED = 2000  # items; fitting the line through more would take time and hardly move it
_MOST_LOOKED_AT = 20_000  # items, from which a sample is drawn
_REFIT_GROWTH = 1.25  # a run predicts again once the number of ended items has grown by this factor
_CHEAP_WAYS = ("batch", "flex")  # each costs half as much as an ordinary call
_HEADROOM = 1.25  # a suggested limit is this much above the expected need


@dataclass(frozen=True, slots=True)
class Range:
    low: float
    expected: float
    high: float


@dataclass(frozen=True, slots=True)
class Estimate:
    """What the `items` left after the sample will take. `seconds` assumes the present limits and an idle fleet."""

    items: int
    sampled: int
    cost: Range
    input_tokens: Range
    output_tokens: Range
    seconds: Range
    ways: dict[str, Range] = field(default_factory=dict)  # with `by`: the cost by "batch", "flex" and "ordinary" calls


@dataclass(slots=True)
class Sizes:
    """How many items there are, and the sums of their sizes and of the squares of those."""

    count: int = 0
    total: float = 0
    squares: float = 0

    @classmethod
    def of(cls, sizes: Iterable[float]) -> Sizes:
        sums = cls()
        for size in sizes:
            sums.add(size)
        return sums

    def add(self, size: float, sign: int = 1) -> None:
        self.count += sign
        self.total += sign * size
        self.squares += sign * size**2

    def plus(self, more: float) -> Sizes:
        """Returns the sums as they would be if each item were larger by `more`."""
        squares = self.squares + 2 * more * self.total + self.count * more**2
        return Sizes(self.count, self.total + self.count * more, squares)


class Predictor:
    """Collects what the steps of a run use, and predicts the use of the items that have not ended."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.rest = Sizes.of(sizes)
        # An item's weight is its size plus the mean size, which stands for what a step costs whatever its item.
        self._mean = self.rest.total / max(self.rest.count, 1)
        self._under_way: dict[int, tuple[int, Counter[str]]] = {}  # item -> its first size, and its use of each amount
        self._ended, self._total = 0, Counter[str]()
        self._fitted: list[tuple[int, Counter[str]]] = []  # the size and use of every `_stride`th ended item
        self._stride, self._next_fit = 1, 1.0
        self._ways = set[str]()

    def add_step(
        self, index: int, size: int, usage: Usage, seconds: float, *, ends_item: bool, ways: Collection[str] = ()
    ) -> None:
        """Counts a step. `ways` are the cheaper ways that it could have taken."""
        size, used = self._under_way.setdefault(index, (size, Counter()))
        self._ways.update(ways)
        cheap: dict[str, Any] = {"batch": usage.cost / (2 if ways else 1), "flex": usage.cost / (1 + ("flex" in ways))}
        used.update(cheap)
        used.update({amount: getattr(usage, amount) for amount in AMOUNTS} | {"seconds": seconds, "steps": 1})
        if not ends_item:
            return
        del self._under_way[index]
        if self._ended % self._stride == 0:
            self._fitted.append((size, used))
        if len(self._fitted) == _MOST_FITTED:
            self._fitted, self._stride = self._fitted[::2], 2 * self._stride
        self._ended += 1
        self._total.update(used)
        self.rest.add(size, -1)

    def draw(self, items: Iterable[tuple[int, int]], count: int, seed: int | None) -> list[int]:
        """Draws a sample from the run's items, each an index and a size. Of very many, it looks at a random part."""
        looked_at = min(self.rest.count, max(_MOST_LOOKED_AT, 10 * count))
        chosen = set(random.Random(seed).sample(range(self.rest.count), looked_at))
        weights = {index: size + self._mean for number, (index, size) in enumerate(items) if number in chosen}
        return draw_sample(weights, count, seed)

    def new_needs(self) -> Iterator[tuple[str, float, float]]:
        """Yields each amount, the least of it that the whole run needs, and the expected need.

        It yields nothing unless enough items have ended since it last did.
        """
        if self._ended < self._next_fit:
            return
        self._next_fit = self._ended * _REFIT_GROWTH
        for amount in AMOUNTS:
            used = self._total[amount]
            more = self._predict(amount, self.rest) if used else Range(0, 0, 0)
            # The first items to end are no random sample, and a line through them can be far too steep.
            yield amount, used + min(more.low, used / self._ended * self.rest.count), used + more.expected

    def estimate(self, rest: Sizes, seconds: float, at_once: int, pools: Sequence[Pool]) -> Estimate:
        """Estimates the items `rest`, after a sample that took `seconds`. At most `at_once` steps run together."""
        cost, inputs, outputs, work, steps = (self._predict(each, rest) for each in (*AMOUNTS, "seconds", "steps"))
        # At best the steps run back to back in every slot. At worst they keep the sample's pace, warm-up and all.
        idle_in_sample = max(seconds * min(at_once, self._ended) - self._total["seconds"], 0)
        idle = idle_in_sample / self._total["steps"] * steps.expected
        times = [work.low / at_once, (work.expected + idle / 2) / at_once, (work.high + 2 * idle) / at_once]
        if len(pools) == 1:  # with several models, the sample does not say how the tokens divide among them
            tokens = map(sum, zip(astuple(inputs), astuple(outputs), strict=True))
            for needs, rate in (tokens, pools[0].tokens_per_minute), (astuple(steps), pools[0].requests_per_minute):
                if rate:  # its first minute's allowance is there from the start
                    times = [max(time, 60 * (need / rate - 1)) for time, need in zip(times, needs, strict=True)]
        ways = {way: self._predict(way, rest) for way in _CHEAP_WAYS if way in self._ways}
        ways |= {"ordinary": cost} if ways else {}
        return Estimate(rest.count, self._ended, cost, inputs, outputs, Range(*times), ways)

    def _predict(self, amount: str, rest: Sizes) -> Range:
        return predict([(size + self._mean, used[amount]) for size, used in self._fitted], rest.plus(self._mean))


def draw_sample(weights: Mapping[int, float], count: int, seed: int | None) -> list[int]:
    """Draws about `count` items, spread over the sizes, of which a heavier item is likelier to be one.

    It lays the items end to end by size, each as long as its weight, and takes those under evenly spaced points.
    """
    if count >= len(weights):
        return list(weights)
    chance = random.Random(seed)
    order = list(weights)
    chance.shuffle(order)
    order.sort(key=weights.__getitem__)
    gap = sum(weights.values()) / count
    point, end, drawn = chance.random() * gap, 0.0, []
    for index in order:
        end += weights[index]
        if point < end:
            drawn.append(index)
            point += gap * math.ceil((end - point) / gap)
    return sorted(drawn)


def predict(sample: list[tuple[float, float]], rest: Sizes) -> Range:
    """Predicts the total for the items whose weights are `rest`. `sample` has each ended item's weight and figure."""
    count = len(sample)
    shares = [1 / weight for weight, _ in sample]  # an item that was likely to be drawn stands for fewer others
    mean_weight, mean = (fmean(values, shares) for values in zip(*sample, strict=True))
    if count < 3:  # too few for a line, and use may follow the number of items or their size
        guesses = mean * rest.count, mean * rest.total / mean_weight
        return Range(min(guesses) / (1 + 2 / count), fmean(guesses), 3 * max(guesses))
    spread = fmean([(weight - mean_weight) ** 2 for weight, _ in sample], shares)
    covariance = fmean([(weight - mean_weight) * (figure - mean) for weight, figure in sample], shares)
    slope = max(covariance / spread, 0) if spread > 1e-6 else 0
    expected = max(mean * rest.count + slope * (rest.total - mean_weight * rest.count), 0)
    misses = [(figure - mean - slope * (weight - mean_weight)) / weight for weight, figure in sample]
    variance = sum(miss**2 for miss in misses) / (count - 2)
    # The first term is the doubt about the line, and the second the scatter of the items that are left.
    error = math.sqrt(variance * (rest.total**2 / count + rest.squares))
    margin = max(_STANDARD_ERRORS * (1 + 2 / count) * error, _LEAST_MARGIN * expected)
    return Range(max(expected - margin, 0), expected, expected + margin)


# Warning early that a limit will stop the run


class _RequestLimit(NamedTuple):
    setting: str
    option: str  # of `map`, which overrides the setting


_LIMITS = {
    "cost": _RequestLimit("maxCostPerRequest", "--budget"),
    "input_tokens": _RequestLimit("maxInputTokensPerRequest", "--max-input-tokens"),
    "output_tokens": _RequestLimit("maxOutputTokensPerRequest", "--max-output-tokens"),
    "sessions": _RequestLimit("maxTotalSessionsPerRequest", "--max-sessions"),
}


class LimitWarnings:
    """Gives one warning for each limit that is too low for a run of `count` items.

    `before` is the request's usage at the start, and `periods` each day's and month's, by the name of its limit.
    """

    def __init__(self, count: int, before: RequestUsage, periods: Mapping[str, PeriodUsage]) -> None:
        self._count, self._before, self._periods = count, before, periods
        self._needs: dict[str, tuple[float, float]] = {}
        self._warned: set[str] = set()

    def check(self, now: RequestUsage, needs: Iterable[tuple[str, float, float]]) -> Iterator[str]:
        """Yields the new warnings. `now` has the present limits, and `needs` updates what the run is taken to need."""
        self._needs |= {amount: (at_least, expected) for amount, at_least, expected in needs}
        for amount, (at_least, expected) in self._needs.items():
            limit, before = getattr(now.limits, amount), getattr(self._before, amount)
            if limit is not None and expected and before + at_least > limit and self._is_new(amount):
                reached = int(self._count * max(limit - before, 0) / expected)
                enough = _round_up(before + expected * _HEADROOM)
                suggested = f"{enough:f}".rstrip("0").rstrip(".") if amount == "cost" else math.ceil(enough)
                yield (
                    f"the limit of {_show(amount, limit)} ({_LIMITS[amount].setting}) will stop this run after about "
                    f"{reached:,} of {self._count:,} items, which need about {_show(amount, expected)}; to do them "
                    f"all, pass {_LIMITS[amount].option} {suggested}"
                )
            for name, period in self._periods.items() if amount == "cost" else ():
                if period.remaining is not None and at_least > period.remaining and self._is_new(name):
                    yield (
                        f"{name} has {dollars(period.remaining)} left, and this run needs about {dollars(expected)}; "
                        "the rest will wait until the period turns, unless that limit is raised"
                    )

    def _is_new(self, limit: str) -> bool:
        new = limit not in self._warned
        self._warned.add(limit)
        return new


def option_for(message: str | None) -> str:
    """Returns the option that raises the limit which a refusal names, or nothing."""
    return next((each.option for each in _LIMITS.values() if each.setting in (message or "")), "")


def _show(amount: str, value: float) -> str:
    return dollars(value) if amount == "cost" else f"{round(value):,} {amount.replace('_', ' ')}"


def _round_up(value: float) -> float:
    """Rounds up to two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit
