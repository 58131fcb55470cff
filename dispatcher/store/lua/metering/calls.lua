-- Model calls: how much a call reserves, whether it may start, and settling it. `meter`, at the end, is the entry
-- point.
--   reservations:MODEL   CALL:TASK -> the reservation, as JSON. One field for each of the model's open calls
--
-- A reservation is the right to make one call. CALL is the call's number within its task's attempt. The JSON has:
--   at                      when the call was granted
--   reserved                its upper bound, as text (`accounts.pack`)
--   stream                  {answers, output_price}, if it is a stream whose provider stops on a hang-up
--   held                    the label of each account that it is reserved in (`accounts.label`)
--   limited                 the set of the amounts that a limit applies to, for a model call under any limit
--   plain                   what `reserved` would have been, if an overrun has widened it (metering/overruns.lua)
--   is_spend                whether it is a `ctx.spend` block
--   rate_entry              its entry in the minute of the rate limits (metering/providers.lua)
--   rate_output             its output cap, if the provider counts the whole cap towards its rate limit
--   auto, was_held          under `auto`: what the controller knows of it, and whether another limit made it wait
--   leads                   the digest of the prefix that it writes to the provider's cache (metering/prefixes.lua)
--   max_output, shrunk_by, is_trial, cache   the grant, to answer a resend with

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local sessions = require('model.sessions')
local settings = require('model.settings')
local tasks = require('model.tasks')
local trees = require('model.trees')
local pools = require('scheduling.pools')
local shares = require('scheduling.shares')
local accounts = require('metering.accounts')
local auto = require('metering.auto')
local allowances = require('metering.allowances')
local brownouts = require('metering.brownouts')
local budgets = require('metering.budgets')
local overruns = require('metering.overruns')
local periods = require('metering.periods')
local prefixes = require('metering.prefixes')
local providers = require('metering.providers')

local current, call, key, first, plus, digits = db.current, db.call, db.key, db.first, db.plus, db.digits
local refuse = check.refuse
local define_json, ACCEPTED = entry.define_json, entry.ACCEPTED

local calls = {}

-- === Reservations ===

local CALLS_AUDITED = 2000
local OUTPUT_TOKENS_A_SECOND = 1000

-- Returns the task's open calls, as call number -> model.
local function open_calls_of(task)
  return task.reservations and task.reservations ~= '{}' and cjson.decode(task.reservations) or {}
end

-- Returns what this call knows of a model's open calls: their `hash`, and how many are `open`. It is also the owner of
-- the line in which calls wait for the model's maxConcurrent (metering/accounts.lua).
local function calls_on(model)
  local known = current.memo.calls_on or {}
  current.memo.calls_on = known
  if not known[model] then
    local hash = key('reservations', model)
    known[model] = {
      hash = hash, open = call('HLEN', hash), limits = pools.limits(model),
      line = key('call-line', model), record = providers.get(model), by_arrival = true,
    }
  end
  return known[model]
end

local function count_spend(task, provider, change)
  task.open_spends, provider.open_spends = (task.open_spends or 0) + change, (provider.open_spends or 0) + change
end

-- Writes a reservation, which its accounts must count too. `size` is as `size_call` returns it, and `open` is the
-- task's open calls so far.
function calls.store_reservation(task, open, number, model, size, reservation)
  local on_model = calls_on(model)
  reservation.at, reservation.reserved = current.now_text, accounts.pack(size.reserved)
  reservation.max_output, reservation.shrunk_by, reservation.is_trial = size.max_output, size.shrunk_by, size.is_trial
  reservation.limited, reservation.plain = size.limited, size.plain and accounts.pack(size.plain)
  reservation.stream, reservation.cache = size.stream, size.cache
  db.buffer('HSET', on_model.hash, number .. ':' .. task.id, cjson.encode(reservation))
  on_model.open, open[number] = on_model.open + 1, model
  task.reservations = cjson.encode(open)
end

-- Charges a bill (metering/budgets.lua), frees what its calls had reserved, and wakes the calls that wait for that.
local function close_bill(bill)
  local task, labels = bill.task, bill.reserved_in
  local list = { accounts.request(task.request), bill.is_of_one_session and accounts.session(sessions.id(task)) or nil }
  if labels:find('=%d') then periods.collect(list, task.tenant) end
  for _, account in ipairs(list) do
    if labels:find(accounts.label(account), 1, true) then accounts.add(account, bill.reserved, 'reserved', -1) end
    accounts.wake_line(account)
  end
  budgets.charge(bill)
  local on_model = calls_on(bill.model)
  db.buffer_list('HDEL', on_model.hash, bill.ids)
  accounts.wake_line(on_model)
end

-- Returns the bill to add a reservation to. That is `billing.bill` if the reservation has the same model, accounts and
-- day. Otherwise it closes that bill, and starts a new one in its place.
local function bill_for(billing, task, model, reservation)
  local bill, time = billing.bill, reservation.at + 0
  local fits = bill and bill.model == model and bill.reserved_in == reservation.held and not bill.is_of_one_session
  if fits and periods.day_of(time) == periods.day_of(bill.time) then return bill end
  billing.bill = nil
  if bill then close_bill(bill) end
  bill = budgets.new_bill(task, model, time, reservation.held)
  bill.reserved, bill.ids, bill.is_of_one_session = accounts.nothing(), {}, reservation.held:find(' session=', 1, true)
  billing.bill = bill
  return bill
end

-- Returns the most that a stream can have cost when its connection closed: its input, and what a fast model writes in
-- the time that it was open. The input is exact if `used` has the provider's report of it.
local function bound_after_hang_up(reservation, reserved, used)
  local stream, open_ms = reservation.stream, current.now - reservation.at
  if not stream or open_ms < 0 then return reserved end
  local seconds = math.floor(open_ms / 1000) + 1 -- rounded up, as the provider takes a moment to notice
  local output = math.min(seconds * OUTPUT_TOKENS_A_SECOND * stream.answers, reserved.output_tokens)
  local price = stream.output_price or 0
  local cost = reserved.cost - math.floor((reserved.output_tokens - output) * price)
  if used.input_tokens == 0 or used.unpriced then
    return { input_tokens = reserved.input_tokens, output_tokens = output, cost = cost }
  end
  cost = math.min(cost, used.cost + math.ceil(math.max(output - used.output_tokens, 0) * price))
  return { input_tokens = used.input_tokens, output_tokens = output, cost = cost }
end

-- Returns by how much a call may have used more than `used`, or nil if it cannot have.
local function unconfirmed_part(reserved, used)
  local part = {}
  for amount, bound in pairs(reserved) do part[amount] = math.max(bound - used[amount], 0) end
  return part.input_tokens + part.output_tokens + part.cost > 0 and part or nil
end

-- Tells the controller of `auto` how a call has ended.
local function report_to_auto(model, reservation, outcome)
  local on_model, began_at = calls_on(model), reservation.at + 0
  if outcome.failure and outcome.failure.pause_ms then
    auto.refused(model, reservation.auto, began_at, on_model.open, outcome.failure.names_a_time)
  elseif outcome.answered and not outcome.lost then
    -- Tasks that run tools need slots too. Those that wait for a budget, say, would not gain by more.
    local open = on_model.open
    local busy = on_model.record.failing and 0 or math.max(open, reservation.was_held and 0 or pools.get(model).used)
    auto.answered(model, reservation.auto, began_at, open, busy, outcome)
  end
end

-- Charges `outcome.used`, and frees the rest of a reservation. Unless the outcome is `confirmed`, that rest counts as
-- unconfirmed instead: all of it, or if the stream was `hung_up` only what it can have cost until then.
-- The shared accounts change only once the caller closes `billing.bill`.
-- Returns the call's model, when it began, whether it was the probe, and its overrun; or nil if it was not open.
local function settle_reservation(billing, task, number, outcome)
  if task.waits then accounts.end_wait(task, number) end
  local open, id = open_calls_of(task), number .. ':' .. task.id
  local model = open[number]
  if not model then return nil end
  open[number] = nil
  task.reservations = next(open) and cjson.encode(open) or '{}'
  local on_model = calls_on(model)
  local text = call('HGET', on_model.hash, id)
  if not text then return nil end

  local reservation = cjson.decode(text)
  local bill, reserved = bill_for(billing, task, model, reservation), accounts.unpack(reservation.reserved)
  local used, confirmed = outcome.used, outcome.confirmed
  local most = outcome.hung_up and bound_after_hang_up(reservation, reserved, used) or reserved
  if outcome.unreserved then -- a call with no cap reserves no output, so what it was seen to write counts on top
    accounts.add_up(outcome.unreserved, most)
    most = outcome.unreserved
  end
  accounts.add_up(bill.reserved, reserved)
  if reservation.auto and on_model.limits.auto then report_to_auto(model, reservation, outcome) end
  bill.ids[#bill.ids + 1], on_model.open = id, on_model.open - 1
  local unsure = not confirmed and unconfirmed_part(most, used) or nil
  budgets.add_to_bill(bill, task, used, unsure)
  brownouts.end_call(on_model.record, id, outcome.lost and unsure)
  if reservation.rate_entry and confirmed then
    local output = used.input_tokens > 0 and reservation.rate_output or 0
    local tokens = used.input_tokens + math.max(used.output_tokens, output)
    providers.correct_tokens(model, reservation.rate_entry, reservation.at, tokens)
  end
  if reservation.is_spend then count_spend(task, on_model.record, -1) end
  if reservation.leads then prefixes.release(reservation.leads, outcome.answered) end
  local plain = reservation.plain and accounts.unpack(reservation.plain) or reserved
  local overrun = confirmed and reservation.limited
    and overruns.check(on_model.record, reservation.limited, used, reserved, plain)
  return model, reservation.at + 0, providers.end_call(on_model.record, id), overrun or nil
end

-- Settles all of a task's open calls and ends its waits, once its worker has let go of it or is lost. `hung_up` says
-- that their connections are known to be closed.
function calls.close_all(task, hung_up)
  accounts.end_wait(task)
  if task.failed_calls then task.failed_calls, task.last_failure = nil, nil end
  if task.reservations and task.reservations ~= '{}' then
    local billing, outcome = {}, { used = accounts.nothing(), hung_up = hung_up }
    for number in pairs(open_calls_of(task)) do settle_reservation(billing, task, number, outcome) end
    if billing.bill then close_bill(billing.bill) end
  end
  task.reservations, task.open_spends = nil, nil
end

-- Returns the ids of tasks that were deleted by hand with a call open on the model. With `repair`, drops those calls.
function calls.find_orphans(model, repair)
  local found, on_model = {}, calls_on(model)
  for _, id in ipairs(on_model.open <= CALLS_AUDITED and call('HKEYS', on_model.hash) or {}) do
    local task_id = accounts.task_of(id)
    if call('EXISTS', key('task', task_id)) == 0 then
      found[#found + 1] = task_id
      if repair then
        on_model.open = on_model.open - call('HDEL', on_model.hash, id)
        providers.end_call(on_model.record, id)
        accounts.wake_line(on_model)
      end
    end
  end
  return found
end

-- === What the accounts allow ===

-- Returns a survey of a task's accounts, which also serves for the other calls of tasks that have the same accounts:
--   accounts      those that a call reserves in, and `labels`, all their labels
--   left          amount -> what is left in the tightest session or request, and `tightest`, amount -> that account
--   limited       amount -> whether any account at all limits it
--   period_left   the cost that is left in the tightest day or month
--   room          amount -> how much more fits in every account, beside the open reservations
--   has_line      whether any of the accounts has calls waiting
--   granted       what calls have reserved that the accounts do not count yet, until `record_grants`
local function survey(task)
  local huge = math.huge
  local found = {
    accounts = budgets.limiting_accounts(task), labels = '', tightest = {}, limited = {}, period_left = huge,
    left = { input_tokens = huge, output_tokens = huge, cost = huge }, granted = accounts.nothing(),
    room = { input_tokens = huge, output_tokens = huge, cost = huge }, has_line = false, tenant = task.tenant,
  }
  for _, account in ipairs(found.accounts) do
    found.labels, found.has_line = found.labels .. accounts.label(account), found.has_line or account.record.has_line
    for amount in pairs(account.limits) do
      if found.room[amount] then -- the limit on sessions does not bind a call
        local left = accounts.left(account, amount)
        local room = left - accounts.get(account, amount, 'reserved')
        found.limited[amount] = true
        if room < found.room[amount] then found.room[amount] = room end
        if account.period then
          if left < found.period_left then found.period_left = left end
        elseif left < found.left[amount] then
          found.left[amount], found.tightest[amount] = left, account
        end
      end
    end
  end
  return found
end

-- Adds the calls that have been granted under a survey to its accounts.
local function record_grants(allowed)
  if not allowed.last_cost then return end
  for _, account in ipairs(allowed.accounts) do
    accounts.add(account, allowed.granted, 'reserved')
    if account.period then periods.note_grant(account, allowed.last_cost, allowed.tenant) end
  end
  allowed.granted, allowed.last_cost = accounts.nothing(), nil
end

-- === How much a call reserves ===
-- A call is first sized as if it were alone. Other calls can only leave it less, so a refusal is final. Only a session
-- or a request shrinks a call's output cap for good; a day or a month makes the call wait instead.
--
-- Where that cap would tie up too much, the call gets a trial cap, which is near the length of its subagent's earlier
-- answers. If a trial cap cuts the answer off, the worker asks again with a higher one.

local LARGE_SHARE = 20 -- a bound is large if fewer than this many fit in what is left

-- Returns what is left of an amount in the tightest of all accounts.
local function least_left(allowed, amount)
  return amount == 'cost' and math.min(allowed.left.cost, allowed.period_left) or allowed.left[amount]
end

-- Returns the part of a call's amounts that its output cap sets.
local function output_of(amounts, bounds)
  return { output_tokens = amounts.output_tokens, cost = amounts.cost - (bounds.bound_cost or 0) }
end

-- Returns whether a call should begin with a trial cap. `whole` is what it would reserve with its whole cap.
local function wants_trial(allowed, model, bounds, whole)
  local on_model = calls_on(model)
  local copies = math.max(on_model.limits.maxConcurrent, bounds.trial_if_alone and LARGE_SHARE or 0)
  local function is_tight(amount)
    if not allowed.limited[amount] then return false end
    if on_model.record.failing or on_model.record.down_since then return true end -- a lost call keeps its reservation
    local left, room = least_left(allowed, amount), allowed.room[amount]
    local is_alone = room >= left and not allowed.has_line
    if not is_alone and whole[amount] * 2 > room then return true end
    -- Few answers outgrow a trial cap, so those may take a large share, and not pay for another trial.
    if bounds.was_cut or is_alone and not bounds.trial_if_alone then return false end
    return whole[amount] * copies > left or brownouts.is_risky(allowed, output_of(whole, bounds))
  end
  return is_tight('output_tokens') or (bounds.output_price or 0) > 0 and is_tight('cost')
end

-- Returns whether the input's bound is large, and so far above its estimate that an exact count is worth a request.
local function wants_count(allowed, model, bounds)
  local copies = math.max(calls_on(model).limits.maxConcurrent, LARGE_SHARE)
  return bounds.input_bound > 1.25 * bounds.input_estimate and (bounds.input_bound * copies > allowed.left.input_tokens
    or (bounds.bound_cost or 0) * copies > least_left(allowed, 'cost'))
end

local function refusal(account, amount, bound, estimate)
  local needed = accounts.format(amount, bound) .. ' more is needed'
  if estimate and estimate < bound then
    needed = 'the next call may need up to ' .. accounts.format(amount, bound) .. ', by an estimate '
      .. accounts.format(amount, estimate)
  end
  return { refusal = accounts.explain(account, amount) .. '; ' .. needed, input_matters = amount ~= 'output_tokens' }
end

-- Sizes a handler's `ctx.spend` block. Its amounts are exact, so they either fit or are refused.
local function size_spend(allowed, amounts)
  for i = 1, #accounts.AMOUNTS do
    local amount = accounts.AMOUNTS[i]
    if amounts[amount] > allowed.left[amount] then return refusal(allowed.tightest[amount], amount, amounts[amount]) end
  end
  return { reserved = amounts }
end

-- Returns the most that a model call with this output cap can use.
local function upper_bound(bounds, cap)
  local output = cap and cap * bounds.answers + bounds.uncapped_output or 0
  local cost = (bounds.bound_cost or 0) + math.ceil(output * (bounds.output_price or 0))
  return { input_tokens = bounds.input_bound, output_tokens = output, cost = cost }
end

-- Sizes a model call from its `bounds` (CallBounds in Python). Returns {refusal}, or {reserved, max_output?,
-- shrunk_by?, is_trial?}. Either has `input_matters` if an exact count of the input could give a better answer.
local function size_call(allowed, model, plain_bounds)
  local left, tightest, limited = allowed.left, allowed.tightest, allowed.limited
  local bounds = next(limited) and overruns.widen(calls_on(model).record, plain_bounds) or plain_bounds
  if limited.cost and not bounds.output_price then
    refuse('CONFIG', 'a cost limit applies, and model ' .. model .. ' has no known price: check its name, or give '
      .. 'it a `price` under `models:` in a role file')
  end
  if bounds.unbounded and (limited.cost or limited.input_tokens or limited.output_tokens) then
    refuse('INVALID', 'a budget applies, and this call on ' .. model .. ' has no upper bound: ' .. bounds.unbounded)
  end

  local answers, uncapped, output_price = bounds.answers, bounds.uncapped_output, bounds.output_price or 0
  local function worst(cap) return upper_bound(bounds, cap) end
  local function cap_within(cost)
    local cap = math.floor(((cost - bounds.bound_cost) / output_price - uncapped) / answers)
    return worst(cap).cost > cost and cap - 1 or cap -- the division can round up
  end

  local cap = bounds.max_output or providers.output_cap(model, bounds.default_output)
    or (limited.cost or limited.output_tokens) and bounds.default_output or nil
  local least_cap = cap and math.min(bounds.min_output, cap)
  local least, size = worst(least_cap), {}
  if least.input_tokens > left.input_tokens then
    return refusal(tightest.input_tokens, 'input_tokens', least.input_tokens, bounds.input_estimate)
  elseif least.output_tokens > left.output_tokens then
    return refusal(tightest.output_tokens, 'output_tokens', least.output_tokens)
  elseif least.cost > left.cost then
    local estimate = least.cost - (bounds.bound_cost or 0) + (bounds.estimate_cost or 0)
    return refusal(tightest.cost, 'cost', least.cost, estimate)
  end

  if worst(cap).output_tokens > left.output_tokens then
    cap = math.floor((left.output_tokens - uncapped) / answers)
    size.shrunk_by = accounts.explain(tightest.output_tokens, 'output_tokens')
  end
  if worst(cap).cost > left.cost then
    cap = math.max(cap_within(left.cost), least_cap)
    size.shrunk_by, size.input_matters = accounts.explain(tightest.cost, 'cost'), true
  end

  local trial = cap and bounds.trial_output
  if trial and output_price > 0 and worst(cap).cost > allowed.period_left then
    trial = math.max(math.min(trial, cap_within(allowed.period_left)), bounds.least_trial)
  elseif trial then
    -- A trial that fails is paid for. So it must save much, and more so if the whole cap is all that is left.
    trial = trial * (size.shrunk_by and 4 or 2) <= cap and wants_trial(allowed, model, bounds, worst(cap)) and trial
  end
  if trial and trial < cap then cap, size = trial, { is_trial = true } end
  size.reserved, size.max_output = worst(cap), cap
  size.stream = bounds.stops_on_hang_up and { answers = answers, output_price = bounds.output_price }
  size.limited = next(limited) and limited
  if bounds ~= plain_bounds then size.plain = upper_bound(plain_bounds, cap) end
  return size
end

-- === Whether a call may start ===

-- This reply asks the worker to count the input exactly, since a tighter bound could spare the call a wait.
local COUNT_FIRST = { count_input = { is_needed = false } }
local SKIP_FALLBACK = { waiting = 'provider_down', unavailable = true, does_not_fit = true }

-- Asks the worker for an exact count of the input, without which the call would be refused, cut short or put off.
local function count_is_needed(model)
  return { count_input = { is_needed = true, is_down = providers.is_down(model) } }
end

local function refuse_call(task, number, message, resets_at)
  task.resets_at = resets_at
  accounts.end_wait(task, number)
  budgets.review_after_refusal(task.request)
  budgets.refuse(message, resets_at)
end

-- Returns the day or month that has too little left for the call, even alone. Of several, the one that ends last.
local function short_period(limiting, cost)
  local found
  for _, account in ipairs(limiting) do
    local is_short = account.period and cost > accounts.left(account, 'cost')
    if is_short and (not found or account.resets_at > found.resets_at) then found = account end
  end
  return found
end

-- Makes a call wait until the account's day or month turns, or refuses it if its task cannot wait.
local function wait_for_period(task, number, account, cost)
  local why = accounts.explain(account, 'cost') .. '; the next call may need up to ' .. accounts.format('cost', cost)
  local can_never_fit = cost > account.limits.cost and not accounts.spent(account)
  if can_never_fit then refuse_call(task, number, why) end
  if accounts.wait_reason(task, number) ~= 'tenant_budget' then periods.note_refusal(account, cost, task.tenant) end
  if trees.fails_fast(task) then refuse_call(task, number, why, account.resets_at) end
  accounts.start_wait(task, number, 'tenant_budget', periods.line_until_turn(account))
  return { waiting = 'tenant_budget', park = true }
end

-- Returns whether a call must wait for the model's maxConcurrent.
local function model_is_full(task, own_calls, model, in_spend)
  local owner = calls_on(model)
  local limits, open = owner.limits, owner.open
  -- A call from inside a `spend` block must not wait for such blocks, or it could wait for its own.
  if in_spend then return open - (owner.record.open_spends or 0) >= limits.maxConcurrent end
  if open >= limits.maxConcurrent or accounts.is_behind_in_line(owner, task) then return true end
  if task.lane or open < limits.maxConcurrent - limits.syncReservedSlots then return false end
  -- Only the sync lane's share is left. A task that holds a slot on this model may still make one call, but not under
  -- `auto`, where more tasks hold slots after a cut than the provider takes calls.
  if limits.auto and not trees.fails_fast(task) then return true end
  for _, other in pairs(own_calls) do
    if other == model then return true end
  end
  return not (task.slot_at and task.model == model)
end

-- Returns why the provider makes a call wait, as {waiting, retry_ms, unavailable?}. `unavailable` invites a fallback.
local function provider_delay(task, provider, a)
  -- A `spend` block cannot probe the model, and a task that fails fast and has no fallback tries rather than waits.
  local outage_ms = a.bounds and providers.outage_ms(provider)
  if outage_ms and (a.has_fallback or not trees.fails_fast(task)) then
    return { waiting = 'provider_down', retry_ms = outage_ms, unavailable = true }
  end
  local wait_ms, is_long = providers.pause_ms(provider)
  return wait_ms and { waiting = 'provider_pause', retry_ms = wait_ms, unavailable = is_long or nil }
end

-- Makes a call wait for the provider. A task that fails fast must not queue behind tasks that only wait for an outage
-- to end, so such a task is told to park. That hands its slot over, and it asks for a slot again at once.
local function wait_for_provider(task, number, delay)
  if delay.waiting == 'provider_down' and task.slot_at and not trees.fails_fast(task) then
    if settings.moved_to(task.subagent, task.model) then deferred.add('leave_model', task.id) end
    local _, rank = first(key('waiters', task.model))
    if rank and pools.is_urgent_rank(rank) then delay = { waiting = 'model_full', park = true } end
  end
  accounts.start_wait(task, number, delay.waiting)
  return delay
end

local TRIVIAL_FIRST = { trivial_first = true }
local LONGEST_FAST_WAIT_MS = 1000 -- a task that fails fast does not wait for a longer rest

-- Makes a call wait in a brown-out. `rest_ms` is what is left of the model's rest, or nil while another call tests it.
local function wait_for_brownout(task, number, provider, a, rest_ms)
  providers.remember_outage(provider)
  local delay = { waiting = 'provider_down', retry_ms = rest_ms, unavailable = true }
  if a.has_fallback then return delay end
  if (rest_ms or 0) > LONGEST_FAST_WAIT_MS and trees.fails_fast(task) then return { gives_up = true } end
  pools.note_progress(task.model) -- the queue behind this task must not expire meanwhile
  if rest_ms and task.slot_at then
    -- A tenant that has every slot hands one over, since another tenant may be able to pay for a test sooner.
    local pool = pools.get(task.model)
    local own = shares.get(pool, task.tenant)
    if own.running == pool.used and (pool.state.waiting or 0) > (own.waiting or 0) then
      delay = { waiting = 'model_full', park = true }
    end
  end
  return wait_for_provider(task, number, delay)
end

local NO_CONDITIONS = {}

-- Returns the reply that lets a call start. `size` is its size, or its stored reservation.
local function grant(task, number, provider, size)
  local probe = provider.probe and not trees.fails_fast(task)
    and providers.probe_number(provider, number .. ':' .. task.id) or nil
  if not (probe or size.max_output or size.limited or size.cache) then return NO_CONDITIONS end
  return {
    max_output = size.max_output, shrunk_by = size.shrunk_by, is_trial = size.is_trial, probe = probe,
    limited = size.limited and true, cache = size.cache,
  }
end

local function wait(task, number, reason, owner, retry_ms, turn)
  accounts.start_wait(task, number, reason, owner, turn)
  return { waiting = reason, retry_ms = retry_ms }
end

-- Returns the reply for a call that has to wait for other calls in one of its accounts, or nil if it need not.
local function wait_for_accounts(task, number, allowed, reserved, can_count, in_spend)
  record_grants(allowed)
  for _, account in ipairs(allowed.accounts) do
    local fits = accounts.fits(account, reserved)
    if not fits and can_count then return COUNT_FIRST end
    if not fits and in_spend then
      refuse('INVALID', 'cannot wait for the budget inside an open `spend`: it could wait for that very reservation')
    end
    if not fits or (not in_spend and accounts.is_behind_in_line(account, task)) then
      allowed.has_line = true
      return wait(task, number, 'budget', account)
    end
  end
end

-- Runs a reserve step of `meter`, under a survey of the task's accounts. Returns the grant, a delay, or a request to
-- count the input or to send a trivial request first.
local function reserve(task, a, allowed)
  local number, bounds, model, open = digits(a.call), a.bounds, a.model or task.model, open_calls_of(task)
  local granted = open[number] and call('HGET', calls_on(open[number]).hash, number .. ':' .. task.id)
  if granted then return grant(task, number, providers.get(open[number]), cjson.decode(granted)) end

  if pools.is_paused(model) then
    if a.is_fallback then return SKIP_FALLBACK end
    accounts.start_wait(task, number, 'paused')
    return { waiting = 'paused', park = true }
  end
  local provider = calls_on(model).record
  local delay = provider_delay(task, provider, a)
  if delay and delay.unavailable and a.has_fallback then return delay end
  if delay and delay.unavailable and not a.parked then return wait_for_provider(task, number, delay) end

  local can_count = bounds and bounds.can_count
  local size = bounds and size_call(allowed, model, bounds) or size_spend(allowed, a.amounts)
  if can_count and size.input_matters then return count_is_needed(model) end
  local reserved, room = size.reserved, allowed.room
  local waits_for_period = reserved and reserved.cost > allowed.period_left
  if can_count and waits_for_period then return count_is_needed(model) end
  if a.is_fallback and (size.refusal or size.shrunk_by or waits_for_period) then return SKIP_FALLBACK end
  if size.refusal then refuse_call(task, number, size.refusal) end
  if waits_for_period then
    record_grants(allowed)
    return wait_for_period(task, number, short_period(allowed.accounts, reserved.cost), reserved.cost)
  end
  -- A parked task reserves only once it has a slot again. Otherwise the slots' holders could wait for its reservation.
  if a.parked then return wait(task, number, 'model_full') end
  if delay then return wait(task, number, delay.waiting, nil, delay.retry_ms) end
  local step, rest_ms
  if size.limited and bounds.input_bound > 0 then -- an endpoint that has no bound has no trivial request either
    step, rest_ms = brownouts.next_step(provider, allowed, reserved, a.is_trivial)
  end
  if step == 'wait' then return wait_for_brownout(task, number, provider, a, rest_ms) end
  if step == 'trivial' or (a.has_failed and providers.wants_trivial_probe(provider) and not trees.fails_fast(task)) then
    return TRIVIAL_FIRST
  end
  if can_count and size.limited and wants_count(allowed, model, bounds) then return COUNT_FIRST end
  local prefix = bounds and bounds.prefix
  local followers = prefix and not task.lane and prefixes.line_to_join(prefix, calls_on(model).hash)
  if followers then return wait(task, number, 'cache', followers) end
  local tokens = reserved.input_tokens + reserved.output_tokens
  local retry_ms, too_large = providers.rate_delay(task, model, tokens)
  if retry_ms then return too_large and can_count and COUNT_FIRST or wait(task, number, 'rate_limit', nil, retry_ms) end

  local in_spend = bounds and (task.open_spends or 0) > 0
  local input_room, output_room, cost_room =
    room.input_tokens - reserved.input_tokens, room.output_tokens - reserved.output_tokens, room.cost - reserved.cost
  if allowed.has_line or input_room < 0 or output_room < 0 or cost_room < 0 then
    delay = wait_for_accounts(task, number, allowed, reserved, can_count, in_spend)
    if delay then return delay end
  end
  local on_model = calls_on(model)
  local is_paced, was_held, turn = bounds and on_model.limits.auto
  if is_paced then
    local waited_for, earlier_turn = accounts.wait_reason(task, number)
    was_held, turn = waited_for and not earlier_turn or nil, auto.take_turn(model, earlier_turn)
    if turn.at > current.now and not trees.fails_fast(task) then
      return wait(task, number, 'rate_limit', nil, turn.at - current.now, turn)
    end
  end
  if model_is_full(task, open, model, in_spend) then return wait(task, number, 'model_full', on_model, nil, turn) end
  if current.stack and allowed.period_left < math.huge then
    record_grants(allowed)
    local short = allowances.first_short(allowed.accounts, reserved.cost, task)
    if short then return wait(task, number, 'budget', short) end
  end

  size.cache = prefix and prefixes.start_call(prefix, task, number .. ':' .. task.id)
  if task.waiting then task.waiting = nil end
  if task.waits then accounts.end_wait(task, number) end
  room.input_tokens, room.output_tokens, room.cost = input_room, output_room, cost_room
  allowed.last_cost = reserved.cost
  accounts.add_up(allowed.granted, reserved)
  calls.store_reservation(task, open, number, model, size, {
    held = allowed.labels, is_spend = not bounds or nil, rate_entry = providers.count_call(model, task, number, tokens),
    rate_output = bounds and bounds.rate_counts_cap and reserved.output_tokens or nil,
    leads = size.cache == 'lead' and prefix or nil,
    auto = is_paced and auto.begin(model, on_model.open + 1) or nil, was_held = was_held,
  })
  if not bounds then count_spend(task, provider, 1) end
  providers.start_call(provider, bounds and number .. ':' .. task.id)
  if step == 'test' then brownouts.start_test(provider, number .. ':' .. task.id) end
  return grant(task, number, provider, size)
end

-- === Settling ===

-- Counts a failed call against its task and its provider. `failure` is a FailureReport, and the answer is a
-- ProviderState, by which the worker decides on a call retry. Both are classes in Python.
local function note_failure(task, failure, is_new, was_probe)
  local provider = providers.get(failure.model)
  local was_down = provider.down_since ~= nil
  if is_new then
    task.failed_calls, task.last_failure = plus(task.failed_calls, 1), failure.reason
    if failure.pause_ms then providers.pause(provider, failure.pause_ms, auto.is_paced(failure.model)) end
    if failure.retried then telemetry.count('retried', failure.model, failure.retried) end
    if failure.blames_provider then providers.failed(provider, task, failure, was_probe) end
    if failure.is_refusal then brownouts.note_answer(provider) end
  end
  -- A task that keeps failing steps aside for a waiter, whose call shows whether the task or the provider is at fault.
  local may_be_own, fails_fast = not provider.down_since and (task.failed_calls or 0) > 1, trees.fails_fast(task)
  local step_aside = failure.blames_provider and may_be_own and not fails_fast and task.model == failure.model
    and (pools.get(task.model).state.waiting or 0) > 0
  if step_aside and failure.retried then task.waiting = task.waiting or 'retry' end
  return {
    was_down = was_down, is_down = provider.down_since ~= nil, sync = fails_fast,
    step_aside = step_aside or false, served_at = provider.served_at or 0, now = current.now,
  }
end

-- Runs a settle step of `meter`.
local function settle(task, a, billing)
  local model, began_at, was_probe, overrun = settle_reservation(billing, task, digits(a.call), a)
  if model then pools.note_progress(model) end
  if a.failure then return note_failure(task, a.failure, model ~= nil, was_probe) end
  if model and a.answered then
    task.answered_by = model
    if task.failed_calls then task.failed_calls, task.last_failure = nil, nil end
    providers.succeeded(providers.get(model), began_at)
    if not a.lost then brownouts.note_answer(providers.get(model)) end
  end
  return overrun and { overrun = overrun } or true
end

-- === The entry point ===

local STEPS_A_CALL = 50

-- Runs a step, and keeps its reply or its error in `step.answer`.
local function answer(step, run, shared)
  local ok, reply = pcall(run, step.task, step, shared)
  step.answer = ok and reply or { error = entry.error_text(reply) }
end

-- Runs steps of one kind, whose tasks share a spec. They also share their accounts, unless sessions have limits.
local function run_list(steps)
  if steps[1].used then
    local billing = {}
    for i = 1, #steps do answer(steps[i], settle, billing) end
    return billing.bill and close_bill(billing.bill)
  end
  local is_shared, allowed = not accounts.has_setting('session')
  for i = 1, #steps do
    allowed = is_shared and allowed or survey(steps[i].task)
    answer(steps[i], reserve, allowed)
    if i == #steps or not is_shared then record_grants(allowed) end
  end
end

-- Runs a list so that a fault in its shared accounts fails only its own steps. Otherwise nothing of the call would be
-- saved, although other lists' reservations have been deleted.
local function run_isolated(steps)
  local ok, failure = pcall(run_list, steps)
  for i = 1, ok and 0 or #steps do
    if steps[i].used or not steps[i].answer then steps[i].answer = { error = entry.error_text(failure) } end
  end
end

-- Reserves and settles calls for any of a worker's tasks. The steps of tasks that share a spec keep their order, and
-- their accounts are read and written once. After a delay, the worker asks again on the task's signal or after
-- `retry_ms`. A reserve step and a settle step never change places.
--   in:      {steps}, each one of
--              reserve   {id, token, call, model?, bounds or amounts, is_fallback?, has_fallback?, has_failed?,
--                        is_trivial?, parked?}
--              settle    {id, token, call, used, confirmed, unreserved?, hung_up?, lost?, answered?, failure?,
--                        call_ms?, quota_gap_ms?}
--   reply:   for each step {error}, or
--              {max_output?, shrunk_by?, is_trial?, probe?, limited?, cache?},
--              {waiting, retry_ms?, unavailable?, park?, does_not_fit?}, {count_input = {is_needed, is_down?}},
--              {trivial_first} or {gives_up}
--              true, {overrun}, or after a failure {was_down, is_down, sync, step_aside, served_at, now}
--   refuses: nothing as a whole. A step's error is CLAIM_LOST, BUDGET_EXCEEDED, CONFIG or INVALID
define_json('meter', ACCEPTED, function(a)
  local steps = a.steps
  check.list('steps', steps, STEPS_A_CALL)
  local alike, answers = {}, {}
  for i = 1, #steps do
    local step, following = steps[i], steps[i + 1]
    local ok, task = pcall(tasks.need_claim, step.id, step.token, step.used)
    if ok then step.task, alike[#alike + 1] = task, step else step.answer = { error = entry.error_text(task) } end
    if not following or not following.used ~= not step.used then
      for _, list in ipairs(tasks.by_spec(alike, 'task')) do run_isolated(list) end
      alike = {}
    end
  end
  for i = 1, #steps do answers[i] = steps[i].answer end
  deferred.reset_limit()
  return answers
end)

-- A call in a provider's batch is sized, reserved and billed in the same way (lifecycle/provider_batches.lua).
calls.survey, calls.size_call, calls.record_grants = survey, size_call, record_grants
calls.bill_for, calls.close_bill, calls.unconfirmed_part = bill_for, close_bill, unconfirmed_part

return calls
