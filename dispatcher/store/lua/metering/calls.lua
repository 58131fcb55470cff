-- Whether a call may start, and what its end tells the fleet.

local current = require('lib.current')
local db = require('lib.db')
local errors = require('lib.errors')
local telemetry = require('lib.telemetry')
local values = require('lib.values')
local settings = require('model.settings')
local pools = require('scheduling.pools')
local ranks = require('scheduling.ranks')
local accounts = require('metering.accounts')
local budgets = require('metering.budgets')
local health = require('metering.health')
local lines = require('metering.lines')
local period_waits = require('metering.period_waits')
local rates = require('metering.rates')
local reservations = require('metering.reservations')
local sizing = require('metering.sizing')

local key, first = db.key, db.first
local plus = values.plus
local refuse = errors.refuse

local calls = {}

local COUNT_FIRST = { count_input = { is_needed = false } }

-- Without the count, the call would be refused, cut short, or put off until another day.
local function count_is_needed(model)
  return { count_input = { is_needed = true, is_down = health.is_down(model) } }
end

local function exceed(task, number, message, resets_at)
  task.resets_at = resets_at
  lines.leave(task, number)
  budgets.review(task.request)
  budgets.refuse(message, resets_at)
end

-- The day or month that has too little left for the call, even alone. Of several, the one that ends last.
local function short_period(binding, cost)
  local found
  for _, account in ipairs(binding) do
    local is_short = account.period and cost > accounts.left(account, 'cost')
    if is_short and (not found or account.resets_at > found.resets_at) then found = account end
  end
  return found
end

local function wait_for_period(task, number, account, cost)
  local why = accounts.explain(account, 'cost') .. '; the next call may need up to ' .. accounts.show('cost', cost)
  if cost > account.limits.cost and not accounts.spent(account) then exceed(task, number, why) end -- it never fits
  if lines.reason(task, number) ~= 'tenant_budget' then period_waits.note_refusal(account, cost) end
  if task.lane then exceed(task, number, why, account.resets_at) end
  lines.wait(task, number, 'tenant_budget')
  period_waits.add_call(task, account)
  return { waiting = 'tenant_budget', park = true }
end

local function model_is_full(task, model, in_spend)
  local limits, owner, open = settings.limits(model), reservations.line_of(model), reservations.open_calls(model)
  -- A call from inside a `spend` block must not wait for such blocks, its own least of all.
  if in_spend then return open - (owner.record.open_spends or 0) >= limits.maxConcurrent end
  if open >= limits.maxConcurrent or lines.is_behind(owner, task) then return true end
  if task.lane or open < limits.maxConcurrent - limits.syncReservedSlots then return false end
  -- What is left is the sync lane's, but a task's slot always covers one call.
  for _, other in pairs(reservations.of(task)) do
    if other == model then return true end
  end
  return not (task.slot and task.model == model)
end

-- The provider's own reason to hold a call: {waiting, retry_ms, unavailable?}. `unavailable` calls for a fallback.
local function provider_delay(task, model, a)
  local provider = health.get(model)
  -- A `spend` block cannot test the model, and the sync lane tries rather than wait.
  local ignores_outage = not a.bounds or (task.lane and not a.has_fallback)
  -- Work does not move to a model that an operator has paused, unless the task is itself finishing under a pause.
  if a.is_fallback and not ignores_outage and pools.is_paused(model) and not pools.is_paused(task.model) then
    return { waiting = 'provider_down', unavailable = true }
  end
  local outage_ms = not ignores_outage and health.outage_ms(provider)
  if outage_ms then return { waiting = 'provider_down', retry_ms = outage_ms, unavailable = true } end
  local wait_ms, is_long = health.pause_ms(provider)
  return wait_ms and { waiting = 'provider_pause', retry_ms = wait_ms, unavailable = is_long or nil }
end

-- The sync lane must not wait behind tasks that only wait for an outage to end. Such a task parks, which hands its slot
-- over, and asks for one again at once.
local function wait_for_provider(task, number, delay)
  if delay.waiting == 'provider_down' and task.slot and not task.lane then
    local _, rank = first(key('waiters', task.model))
    if rank and ranks.is_sync(rank) then delay = { waiting = 'model_full', park = true } end
  end
  lines.wait(task, number, delay.waiting)
  return delay
end

local function grant(task, number, model, size)
  local probe = not task.lane and health.probe_number(health.get(model), number .. ':' .. task.id) or nil
  return { max_output = size.max_output, shrunk_by = size.shrunk_by, probe = probe }
end

-- `a` is a reserve step (commands/budgets.lua). Returns the grant, a delay, or a request to count the input.
function calls.reserve(task, a)
  local number, bounds, model = tostring(a.call), a.bounds, a.model or task.model
  local granted_model = reservations.of(task)[number]
  local granted = granted_model and reservations.get(task, number, granted_model)
  if granted then return grant(task, number, granted_model, granted) end

  local delay = provider_delay(task, model, a)
  if delay and delay.unavailable and a.has_fallback then return delay end
  if delay and delay.unavailable and not a.parked then return wait_for_provider(task, number, delay) end

  local binding, can_count = budgets.binding(task), bounds and bounds.can_count
  local size = bounds and sizing.call(binding, model, bounds) or sizing.exact(binding, a.amounts)
  if can_count and size.input_matters then return count_is_needed(model) end
  if size.refusal then exceed(task, number, size.refusal) end
  local reserved = size.reserved
  local period = short_period(binding, reserved.cost)
  if period then return can_count and count_is_needed(model) or wait_for_period(task, number, period, reserved.cost) end
  -- It reserves only once it has its slot again, or the holders of the slots could be waiting for its reservation.
  if a.parked then
    lines.wait(task, number, 'model_full')
    return { waiting = 'model_full' }
  end

  local function wait(reason, owner, retry_ms)
    lines.wait(task, number, reason, owner)
    return { waiting = reason, retry_ms = retry_ms }
  end
  if delay then return wait(delay.waiting, nil, delay.retry_ms) end
  local retry_ms, too_large = rates.delay(task, model, reserved.input_tokens + reserved.output_tokens)
  if retry_ms then return too_large and can_count and COUNT_FIRST or wait('rate_limit', nil, retry_ms) end

  local in_spend = bounds and (task.open_spends or 0) > 0
  for _, account in ipairs(binding) do
    if not accounts.fits(account, reserved) then
      if can_count then return COUNT_FIRST end
      if in_spend then
        refuse('INVALID', 'cannot wait for the budget inside an open `spend`: it could wait for that very reservation')
      end
      return wait('budget', account)
    end
    if not in_spend and lines.is_behind(account, task) then return wait('budget', account) end
  end
  if model_is_full(task, model, in_spend) then return wait('model_full', reservations.line_of(model)) end

  task.waiting = nil
  lines.leave(task, number)
  reservations.open(task, number, model, binding, size, bounds)
  for _, account in ipairs(binding) do
    if account.period then period_waits.note_grant(account, reserved.cost) end
  end
  return grant(task, number, model, size)
end

-- `trouble` is Trouble in reservations.py. Returns what the worker needs to decide on another try (Verdict).
local function note_failure(task, trouble, is_new, was_probe)
  local provider = health.get(trouble.model)
  local was_down = provider.down_since ~= nil
  if is_new then
    task.failed_calls, task.last_failure = plus(task.failed_calls, 1), trouble.reason
    if trouble.pause_ms then health.pause(provider, trouble.pause_ms) end
    if trouble.retried then telemetry.count('retried', trouble.model, trouble.retried) end
    if trouble.blames_provider then health.failed(provider, task, trouble, was_probe) end
  end
  -- A task that keeps failing lets one from the queue try, which shows whether the fault is its own.
  local may_be_own = not provider.down_since and (task.failed_calls or 0) > 1
  local step_aside = trouble.blames_provider and may_be_own and not task.lane and task.model == trouble.model
    and (pools.get(task.model).state.waiting or 0) > 0
  if step_aside and trouble.retried then task.waiting = task.waiting or 'retry' end
  return {
    was_down = was_down, is_down = provider.down_since ~= nil, sync = task.lane ~= nil,
    step_aside = step_aside or false, served_at = provider.served_at or 0, now = current.now,
  }
end

-- `a` is a settle step (commands/budgets.lua).
function calls.settle(task, a)
  local number = tostring(a.call)
  local model = reservations.of(task)[number]
  local reservation, was_probe = reservations.settle(task, number, a.used, a.confirmed)
  if model then pools.moved(model) end
  if a.trouble then return note_failure(task, a.trouble, reservation ~= nil, was_probe) end
  if reservation and a.answered then
    task.answered_by, task.failed_calls, task.last_failure = model, nil, nil
    health.succeeded(health.get(model), reservation.at)
  end
  return true
end

return calls
