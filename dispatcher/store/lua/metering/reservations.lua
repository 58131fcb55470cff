-- A reservation is the right to make one call: it has an owner, a model, amounts, and the accounts that they count in.
--   reservations:MODEL   CALL:TASK -> the reservation, as JSON. Its length is the number of the model's open calls
-- A task's `reservations` maps the numbers of its open calls to their models.
--
-- The JSON has:
--   at                    when it was granted
--   reserved, estimate    the upper bound, and what is charged if the worker is lost; as text, since cjson rounds
--   held                  scope -> period (or true), for each account that it counts in
--   is_spend              it is a `ctx.spend` block
--   rate_entry            its entry in the minute (metering/rates.lua), and `rate_output`, if that counts the whole cap
--   max_output, shrunk_by the grant, should it be asked for again

local current = require('lib.current')
local db = require('lib.db')
local sessions = require('model.sessions')
local accounts = require('metering.accounts')
local budgets = require('metering.budgets')
local health = require('metering.health')
local lines = require('metering.lines')
local periods = require('metering.periods')
local rates = require('metering.rates')

local call, key = db.call, db.key

local reservations = {}

local CALLS_AUDITED = 2000

local function pack(amounts)
  return string.format('%d %d %d', amounts.input_tokens, amounts.output_tokens, amounts.cost)
end

local function unpacked(text)
  local input, output, cost = text:match('^(%d+) (%d+) (%d+)$')
  return { input_tokens = tonumber(input), output_tokens = tonumber(output), cost = tonumber(cost) }
end

-- call number -> model
function reservations.of(task)
  return task.reservations and cjson.decode(task.reservations) or {}
end

function reservations.get(task, number, model)
  local text = call('HGET', key('reservations', model), number .. ':' .. task.id)
  return text and cjson.decode(text)
end

function reservations.open_calls(model)
  local counts = current.memo.open_calls or {}
  current.memo.open_calls = counts
  counts[model] = counts[model] or call('HLEN', key('reservations', model))
  return counts[model]
end

local function count_open(model, change)
  local counts = current.memo.open_calls
  if counts and counts[model] then counts[model] = counts[model] + change end
end

-- The owner of the line in which calls wait for the model's maxConcurrent.
function reservations.line_of(model)
  return { line = key('call-line', model), record = health.get(model), by_arrival = true }
end

local function count_spend(task, model, change)
  local provider = health.get(model)
  task.open_spends, provider.open_spends = (task.open_spends or 0) + change, (provider.open_spends or 0) + change
end

-- Writes a reservation of this `size` (metering/sizing.lua), which its accounts count already.
function reservations.store(task, number, model, size, reservation)
  reservation.at, reservation.reserved, reservation.estimate = current.now, pack(size.reserved), pack(size.estimate)
  reservation.max_output, reservation.shrunk_by = size.max_output, size.shrunk_by
  count_open(model, call('HSET', key('reservations', model), number .. ':' .. task.id, cjson.encode(reservation)))
  local open = reservations.of(task)
  open[number] = model
  task.reservations = cjson.encode(open)
end

-- `bounds` is absent for a `spend` block.
function reservations.open(task, number, model, binding, size, bounds)
  local reserved, held = size.reserved, {}
  for _, account in ipairs(binding) do
    accounts.add(account, reserved, 'reserved')
    held[account.scope] = account.period or true
  end
  reservations.store(task, number, model, size, {
    held = held, is_spend = not bounds or nil,
    rate_entry = rates.record(model, task.token .. ':' .. number, reserved.input_tokens + reserved.output_tokens),
    rate_output = bounds and bounds.rate_counts_cap and reserved.output_tokens or nil,
  })
  if not bounds then count_spend(task, model, 1) end
  health.start_call(health.get(model), bounds and number .. ':' .. task.id)
end

local function free(task, held, reserved)
  local list = { accounts.request(task.request), held.session and accounts.session(sessions.id(task)) or nil }
  if held.tenant_day or held.tenant_month or held.namespace_day or held.namespace_month then
    periods.collect(list, task.tenant)
  end
  for _, account in ipairs(list) do
    if held[account.scope] == (account.period or true) then accounts.add(account, reserved, 'reserved', -1) end
    lines.wake(account)
  end
end

-- Charges `used` and frees the rest. Unless the usage is `confirmed`, the rest is held as unconfirmed instead. With no
-- `used`, nobody knows how far the provider got, and the estimate is charged, with all of the output cap.
-- Returns the reservation and whether it was a probe, or nothing if it was not open.
function reservations.settle(task, number, used, confirmed)
  lines.leave(task, number)
  local open, id = reservations.of(task), number .. ':' .. task.id
  local model = open[number]
  if not model then return nil end
  open[number] = nil
  task.reservations = next(open) and cjson.encode(open) or '{}'
  local reservation = reservations.get(task, number, model)
  if not reservation then return nil end
  count_open(model, -call('HDEL', key('reservations', model), id))

  local reserved, unconfirmed = unpacked(reservation.reserved), {}
  used = used or unpacked(reservation.estimate)
  for amount, bound in pairs(confirmed and {} or reserved) do
    if bound > used[amount] then unconfirmed[amount] = bound - used[amount] end
  end
  free(task, reservation.held, reserved)
  budgets.charge(task, model, reservation.at, used, unconfirmed, reservation.held)
  if reservation.rate_entry and confirmed then
    local output = used.input_tokens > 0 and reservation.rate_output or 0
    local tokens = used.input_tokens + math.max(used.output_tokens, output)
    rates.correct(model, reservation.rate_entry, reservation.at, tokens)
  end
  if reservation.is_spend then count_spend(task, model, -1) end
  lines.wake(reservations.line_of(model))
  return reservation, health.end_call(health.get(model), id)
end

-- Closes all that a task has reserved or waits to, once its worker has let go of it or is lost.
function reservations.close(task)
  lines.leave(task)
  task.failed_calls, task.last_failure = nil, nil
  if not task.reservations then return end
  for number in pairs(reservations.of(task)) do reservations.settle(task, number) end
  task.reservations, task.open_spends = nil, nil
end

-- The open calls on a model whose tasks were deleted by hand. With `repair` they no longer count towards its limit.
function reservations.orphans(model, repair)
  local found, name = {}, key('reservations', model)
  for _, id in ipairs(reservations.open_calls(model) <= CALLS_AUDITED and call('HKEYS', name) or {}) do
    local task_id = id:match('^%d+:(.*)$')
    if call('EXISTS', key('task', task_id)) == 0 then
      found[#found + 1] = task_id
      if repair then
        count_open(model, -call('HDEL', name, id))
        health.end_call(health.get(model), id)
        lines.wake(reservations.line_of(model))
      end
    end
  end
  return found
end

return reservations
