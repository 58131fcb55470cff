import pytest

from dispatcher import BudgetExceededError, ConfigError, InvalidInputError
from dispatcher.store.reservations import CallBounds, CountFirst, Delay, Grant, Spend
from dispatcher.types import Usage
from tests.support.metering import CENT, ask, reserve, running, settle
from tests.support.stage import stage_on_both_servers  # noqa: F401

DAY_MS = 86_400_000


async def test_output_is_capped_only_where_a_budget_applies(stage):
    (claim,) = await running(stage, "t")
    assert await stage.store.reservations.reserve(claim, 1, ask()) == Grant(None, None)
    await settle(stage, claim)
    await stage.client.set_budget("p", cost=1)
    assert await stage.store.reservations.reserve(claim, 2, ask()) == Grant(8192, None)


@pytest.mark.parametrize(
    ("limit", "cap"),
    [
        ({"maxOutputTokensPerRequest": 70}, 70),
        ({"maxCostPerRequest": 0.0005}, 400),
        ({"maxCostPerSession": 0.0003}, 200),
    ],
)
async def test_the_cap_shrinks_to_what_is_left_and_names_the_limit(stage, limit, cap):
    (claim,) = await running(stage, "t", **limit)
    grant = await stage.store.reservations.reserve(claim, 1, ask())
    assert grant.max_output == cap
    assert grant.shrunk_by.startswith(*limit)


async def test_a_call_whose_bound_does_not_fit_is_refused_with_both_numbers(stage):
    (claim,) = await running(stage, "t", maxInputTokensPerRequest=1000)
    with pytest.raises(BudgetExceededError, match="up to 4000, by an estimate 900"):
        await reserve(stage, claim, 1, ask(4000, 900))


async def test_the_input_is_counted_only_when_its_bound_would_refuse_shrink_or_delay_the_call(stage):
    a, b = await running(stage, "a", "b", maxCostPerRequest=0.001)
    assert await reserve(stage, a, 1, ask(500, max_output=100, can_count=True)) == Grant(100)
    for bound in (2000, 950, 500):
        assert isinstance(await reserve(stage, b, 1, ask(bound, max_output=100, can_count=True)), CountFirst)


async def test_output_that_the_cap_does_not_bind_is_reserved_on_top_and_what_has_no_bound_is_refused(stage):
    (claim,) = await running(stage, "t")
    assert await reserve(stage, claim, 1, ask(unbounded="it searches")) == Grant()
    await stage.client.set_budget("p", output_tokens=1000)
    with pytest.raises(InvalidInputError, match="it searches"):
        await reserve(stage, claim, 2, ask(unbounded="it searches"))
    with pytest.raises(BudgetExceededError):
        await reserve(stage, claim, 3, ask(uncapped_output=700, answers=3, min_output=101))
    assert (await reserve(stage, claim, 4, ask(uncapped_output=700, answers=3))).max_output == 100
    assert (await stage.client.usage("p")).reserved.output_tokens == 1000


async def test_the_rest_of_a_call_with_no_full_report_stays_held(stage):
    (claim,) = await running(stage, "t", maxOutputTokensPerRequest=150)
    await reserve(stage, claim, 1, ask(400, 100, max_output=100))
    await settle(stage, claim, confirmed=False, input_tokens=100, output_tokens=10, cost=110_000)
    usage = await stage.client.usage("p")
    assert (usage.output_tokens, usage.unconfirmed, usage.remaining.output_tokens) == (10, Usage(300, 90, 0.00039), 50)
    grant = await reserve(stage, claim, 2, ask(max_output=100))
    assert grant.max_output == 50 and grant.shrunk_by.endswith("has used 10, with 90 more unconfirmed")


async def test_a_requests_own_limit_outlasts_its_tasks_in_one_key_unless_it_is_temporary(stage):
    (claim,) = await running(stage, "t")
    await stage.client.set_budget("p", cost=1)
    await stage.client.set_budget("made up", cost=1e-9, temporary=True)
    await stage.store.reservations.report_usage(claim, Spend(cost=100 * CENT))
    await stage.finish("t")
    for days in (7.5, 391.5):  # the first sweep deletes its task
        stage.advance(int(days * DAY_MS))
        await stage.store.maintenance.forget()
    assert (stage.redis.keys("*:p"), stage.redis.keys("*made up")) == (["dispatch:budget:request:p"], [])
    with pytest.raises(BudgetExceededError):
        await stage.add("refused")
    stage.advance(2 * DAY_MS)
    await stage.store.maintenance.forget()
    assert stage.redis.keys("*budget*:p") == []


async def test_a_budget_for_a_tasks_id_is_refused_and_names_its_request(stage):
    await running(stage, "t")
    with pytest.raises(InvalidInputError, match='give its parent id, "p"'):
        await stage.client.set_budget("t", cost=1)


async def test_the_oldest_task_that_waits_for_reservations_goes_first(stage):
    old, holder, young = await running(stage, "old", "holder", "young", maxCostPerRequest=1)
    await stage.store.reservations.reserve(holder, 1, Spend(cost=60 * CENT))
    assert isinstance(await stage.store.reservations.reserve(old, 1, Spend(cost=60 * CENT)), Delay)
    assert isinstance(await stage.store.reservations.reserve(young, 1, Spend(cost=CENT)), Delay)
    await settle(stage, holder, cost=CENT)
    assert isinstance(await stage.store.reservations.reserve(young, 1, Spend(cost=CENT)), Delay)
    assert isinstance(await stage.store.reservations.reserve(old, 1, Spend(cost=60 * CENT)), Grant)
    assert isinstance(await stage.store.reservations.reserve(young, 1, Spend(cost=CENT)), Grant)


async def test_reserving_settling_and_reporting_twice_count_once(stage):
    (claim,) = await running(stage, "t", maxCostPerRequest=1)
    for _ in range(2):
        await stage.store.reservations.reserve(claim, 1, Spend(cost=60 * CENT))
    assert (await stage.client.usage("p")).reserved.cost == 0.6
    for _ in range(2):
        await settle(stage, claim, cost=10 * CENT)
        await stage.store.reservations.report_usage(claim, Spend(cost=20 * CENT))
    usage = await stage.client.usage("p")
    assert (usage.cost, usage.reserved.cost, usage.remaining.cost) == (0.3, 0, 0.7)
    assert usage.by_subagent["a"].cost == usage.by_model["m/a"].cost == usage.by_session["t"].cost == 0.3


async def test_sums_are_exact_beyond_fourteen_digits(stage):
    (claim,) = await running(stage, "t", maxCostPerRequest=1_000_000)
    await stage.store.reservations.report_usage(claim, Spend(cost=987_654_321_012_345))
    assert stage.redis.hget("dispatch:budget:request:p", "cost") == "987654321012345"
    await stage.store.reservations.reserve(claim, 1, Spend(cost=1))
    await settle(stage, claim, cost=1)
    assert (await stage.client.usage("p")).cost == 987_654.321_012_346


async def test_a_huge_reservation_is_released_to_the_last_unit(stage):
    (claim,) = await running(stage, "t", maxCostPerRequest=1_000_000)
    await stage.store.reservations.reserve(claim, 1, Spend(cost=987_654_321_012_345))
    await settle(stage, claim)
    assert (await stage.client.usage("p")).reserved.cost == 0


async def test_a_lost_workers_call_is_charged_nothing_and_its_whole_bound_is_unconfirmed_once(stage):
    (claim,) = await running(stage, "t", maxOutputTokensPerRequest=1000)
    await stage.store.reservations.reserve(claim, 1, ask(400, 100, max_output=50))
    await stage.lose()
    await stage.lose()
    usage = await stage.client.usage("p")
    assert (usage.input_tokens, usage.output_tokens, usage.cost, usage.reserved.output_tokens) == (0, 0, 0, 0)
    assert usage.unconfirmed == Usage(400, 50, 0.00045)


async def test_a_spent_request_lets_calls_finish_cancels_waiters_and_takes_tasks_again_after_a_top_up(stage):
    first, second = await running(stage, "first", "second", maxCostPerRequest=1)
    await stage.add("waiter", after=["first"])
    await stage.store.reservations.reserve(first, 1, Spend(cost=30 * CENT))
    await stage.store.reservations.reserve(second, 1, Spend(cost=70 * CENT))
    await settle(stage, second, cost=70 * CENT)
    with pytest.raises(BudgetExceededError, match=r"maxCostPerRequest is \$1.00, .* used \$0.70; \$0.70 more"):
        await stage.store.reservations.reserve(second, 2, Spend(cost=70 * CENT))
    assert await stage.states("first", "waiter") == ["running", "cancelled"]
    assert (await stage.client.get("waiter")).error.code == "budget_exceeded"
    with pytest.raises(BudgetExceededError):
        await stage.add("refused")
    await stage.add("another request's", parent="q")
    await stage.client.set_budget("p", cost=2)
    assert (await stage.add("accepted")).state == "pending"


async def test_one_call_that_is_too_large_does_not_spend_the_request(stage):
    (claim,) = await running(stage, "t", maxCostPerRequest=1)
    await stage.store.reservations.report_usage(claim, Spend(cost=CENT))
    with pytest.raises(BudgetExceededError):
        await stage.store.reservations.reserve(claim, 1, Spend(cost=500 * CENT))
    assert (await stage.add("small")).state == "pending"


async def test_sessions_are_counted_once_whatever_their_retries_and_continuations(stage):
    await running(stage, "one", "two", maxTotalSessionsPerRequest=2)
    await stage.lose()
    await stage.drain()
    await stage.add("continued", session="one")
    with pytest.raises(BudgetExceededError, match="maxTotalSessionsPerRequest is 2"):
        await stage.add("three")
    assert (await stage.client.usage("p")).sessions == 2


async def test_a_session_budget_covers_the_tasks_that_continue_it(stage):
    (claim,) = await running(stage, "t", maxInputTokensPerSession=100)
    await stage.store.reservations.report_usage(claim, Spend(input_tokens=80))
    await stage.finish("t")
    await stage.add("continued", session="t")
    await stage.add("fresh")
    await stage.claim()
    assert isinstance(await stage.store.reservations.reserve(stage.claims["fresh"], 1, ask(30)), Grant)
    with pytest.raises(BudgetExceededError, match="maxInputTokensPerSession"):
        await stage.store.reservations.reserve(stage.claims["continued"], 1, ask(30))


async def test_a_model_with_no_price_cannot_be_called_under_a_cost_limit(stage):
    (claim,) = await running(stage, "t")
    await stage.client.set_budget("p", cost=1)
    with pytest.raises(ConfigError, match="no known price"):
        await stage.store.reservations.reserve(claim, 1, CallBounds(10, 10))


async def test_the_sampler_cancels_what_is_over_and_lets_a_reserved_call_finish(stage):
    reporter, caller = await running(stage, "reporter", "caller", maxOutputTokensPerRequest=100)
    await stage.store.reservations.reserve(caller, 1, Spend(output_tokens=10))
    await stage.store.reservations.report_usage(reporter, Spend(output_tokens=100))
    assert await stage.store.maintenance.sample_budgets() == []
    await stage.store.reservations.report_usage(reporter, Spend(output_tokens=101))
    assert await stage.store.maintenance.sample_budgets() == ["reporter"]


async def test_a_task_that_goes_on_reporting_past_its_budget_is_cancelled_with_no_sweeper(stage):
    (claim,) = await running(stage, "t", maxOutputTokensPerRequest=100, budgetSampleIntervalMs=600_000)
    await stage.store.reservations.report_usage(claim, Spend(output_tokens=101))
    assert await stage.states("t") == ["running"]
    stage.advance(600_000)
    await stage.store.reservations.report_usage(claim, Spend(output_tokens=102))
    assert (await stage.client.get("t")).error.code == "budget_exceeded"


async def test_a_pause_holds_a_model_for_everyone_and_calls_resume_one_by_one(stage):
    first, second = await running(stage, "first", "second")
    await stage.add("elsewhere", subagent="b")
    await stage.claim()
    await stage.store.reservations.reserve(first, 1, ask())
    await settle(stage, first, pause_ms=600_000)
    assert (await stage.store.reservations.reserve(second, 1, ask())).waiting == "provider_pause"
    assert isinstance(await stage.store.reservations.reserve(stage.claims["elsewhere"], 1, ask()), Grant)
    stage.advance(600_000)
    assert isinstance(await stage.store.reservations.reserve(second, 1, ask()), Grant)
    stage.advance(-60_000)  # so that this machine's own slowness cannot close the gap
    assert (await stage.store.reservations.reserve(first, 2, ask())).waiting == "provider_pause"


@pytest.mark.parametrize("limit", [{"requestsPerMinute": 2}, {"tokensPerMinute": 500}])
async def test_a_rate_limit_holds_over_any_minute(stage, limit):
    claims = await running(stage, "a", "b", "c", top={"models": {"m/a": limit}})
    answers = [await stage.store.reservations.reserve(claim, 1, ask(100, max_output=100)) for claim in claims]
    assert [getattr(answer, "waiting", None) for answer in answers] == [None, None, "rate_limit"]
    stage.advance(61_000)
    assert isinstance(await stage.store.reservations.reserve(claims[2], 1, ask(100, max_output=100)), Grant)


async def test_tokens_that_were_reserved_and_not_used_return_to_the_minute(stage):
    first, second = await running(stage, "a", "b", top={"models": {"m/a": {"tokensPerMinute": 1000}}})
    assert (await stage.store.reservations.reserve(first, 1, ask(400))).max_output == 250
    assert isinstance(await stage.store.reservations.reserve(second, 1, ask(400)), Delay)
    await settle(stage, first, input_tokens=100, output_tokens=10)
    assert isinstance(await stage.store.reservations.reserve(second, 1, ask(400)), Grant)


async def test_a_provider_that_counts_the_cap_on_arrival_gets_none_of_it_back(stage):
    first, second = await running(stage, "a", "b", top={"models": {"m/a": {"tokensPerMinute": 1000}}})
    await reserve(stage, first, 1, ask(400, max_output=500, rate_counts_cap=True))
    await settle(stage, first, input_tokens=100, output_tokens=10)
    assert (await reserve(stage, second, 1, ask(1, max_output=400))).waiting == "rate_limit"
    assert await reserve(stage, second, 1, ask(1, max_output=399)) == Grant(399)


@pytest.mark.parametrize("lost", ["minute", "minute-calls"])
async def test_the_minutes_count_cannot_be_evicted_and_mends_itself_if_it_is_lost(stage, lost):
    (claim,) = await running(stage, "t", top={"models": {"m/a": {"tokensPerMinute": 1000}}})
    await reserve(stage, claim, 1, Spend(900))
    assert stage.redis.ttl(f"dispatch:{lost}:m/a") == -1
    stage.redis.delete(f"dispatch:{lost}:m/a")
    stage.advance(61_000)
    answers = [await reserve(stage, claim, call, Spend(400)) for call in (2, 3, 4)]
    assert [type(answer) for answer in answers] == [Grant, Grant, Delay]


async def test_a_stream_of_small_calls_does_not_keep_a_large_one_from_the_minute(stage):
    small, large = await running(stage, "small", "large", top={"models": {"m/a": {"tokensPerMinute": 1000}}})
    for call in range(1, 9):
        if isinstance(await stage.store.reservations.reserve(small, call, Spend(100)), Grant):
            await settle(stage, small, call, input_tokens=100)
        for _ in range(20):
            if isinstance(await stage.store.reservations.reserve(large, 1, Spend(950)), Grant):
                return
            stage.advance(1000)
    pytest.fail("the large call has waited for more than two minutes")


async def test_the_sampler_cancels_a_session_that_is_over_and_no_other(stage):
    over, under = await running(stage, "over", "under", maxCostPerSession=1)
    await stage.store.reservations.report_usage(over, Spend(cost=101 * CENT))
    await stage.store.reservations.report_usage(under, Spend(cost=99 * CENT))
    assert await stage.store.maintenance.sample_budgets() == ["over"]
