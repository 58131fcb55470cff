-- Limits on spending, reservations and usage.

local check = require('lib.check')
local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local errors = require('lib.errors')
local values = require('lib.values')
local requests = require('model.requests')
local tasks = require('model.tasks')
local accounts = require('metering.accounts')
local budgets = require('metering.budgets')
local calls = require('metering.calls')
local lines = require('metering.lines')
local periods = require('metering.periods')
local stopping = require('lifecycle.stopping')
local entry = require('commands.entry')
local replies = require('commands.replies')

local call, key, hash = db.call, db.key, db.hash
local plus, quote = values.plus, values.quote
local refuse = errors.refuse
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

local STEPS_A_CALL, MAX_LIMIT = 50, 1e15

local function run_step(step)
  if step.used then return calls.settle(tasks.need_claim(step.id, step.token, true), step) end
  return calls.reserve(tasks.need_claim(step.id, step.token), step)
end

-- Reserves and settles for any of a worker's tasks, in order. The accounts that they share are read and written once.
-- After a delay, ask again on the task's signal or after `retry_ms`.
--   in:      {steps}, each one of
--              {id, token, call, model?, bounds or amounts, is_fallback?, has_fallback?, parked?}   reserve
--              {id, token, call, used, confirmed, answered?, trouble?}                              settle
--   reply:   for each step {error}, or
--              {max_output?, shrunk_by?, probe?}, {waiting, retry_ms?, unavailable?, park?}
--              or {count_input = {is_needed, is_down?}}
--              true, or after trouble {was_down, is_down, sync, step_aside, served_at, now}
--   refuses: nothing as a whole. A step's error is CLAIM_LOST, BUDGET_EXCEEDED, CONFIG or INVALID
define_json('meter', ACCEPTED, function(a)
  check.list('steps', a.steps, STEPS_A_CALL)
  local answers = {}
  for i, step in ipairs(a.steps) do
    local ok, reply = pcall(run_step, step)
    answers[i] = ok and reply or { error = errors.is_refusal(reply) and reply.refusal or errors.locate(reply) }
  end
  deferred.reset_limit()
  return answers
end)

-- Charges usage that was not reserved. `totals` is all that this attempt has reported, so a repeat charges nothing.
--   in:      {id, token, totals}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('report', ACCEPTED, function(a)
  local task, used = tasks.need_claim(a.id, a.token, true), {}
  for _, amount in ipairs(accounts.AMOUNTS) do
    used[amount] = math.max(a.totals[amount] - (task['reported_' .. amount] or 0), 0)
    task['reported_' .. amount] = plus(task['reported_' .. amount], used[amount])
  end
  budgets.charge(task, task.model, current.now, used, {}, {})
  -- A task that goes on spending is sampled here too, as it may be parked, or there may be no sweeper.
  local since_sample = current.now - (task.sampled_at or task.started_at)
  if tasks.live(task) and since_sample >= current.config.budgetSampleIntervalMs then
    task.sampled_at = current.now
    stopping.cancel_if_over(task)
  end
end)

-- Gives a request limits of its own, in place of the settings'. `temporary` ones go with the request's tasks.
--   in:      {parent, limits, temporary?}
--   reply:   true
--   refuses: nothing
define_json('set_budget', ACCEPTED, function(a)
  check.id('parent', a.parent)
  if type(a.limits) ~= 'table' then refuse('INVALID', 'limits must be an object') end
  for amount, limit in pairs(a.limits) do
    if not accounts.SETTINGS.request[amount] then refuse('INVALID', 'unknown limit ' .. quote(amount)) end
    check.integer(amount, limit, 0, MAX_LIMIT)
  end
  local task = tasks.get(a.parent)
  if task and task.request ~= a.parent and not call('ZSCORE', key('requests'), a.parent) then
    refuse('INVALID', quote(a.parent) .. ' is a task, and a budget covers a whole request: give its parent id, '
      .. quote(task.request))
  end
  local ledger = requests.get(a.parent)
  for amount, limit in pairs(a.limits) do ledger['limit_' .. amount] = limit end
  accounts.forget()
  ledger.temporary = a.temporary and '1' or nil
  requests.touch(a.parent)
  lines.wake(accounts.request(a.parent))
  deferred.add('cancel_unstarted', a.parent)
end)

--   in:      request
--   reply:   {parent, spent, reserved, unconfirmed, limits, exhausted?, live, failed, unpriced_tokens?, breakdown,
--            sessions}
--   refuses: nothing
define('usage', READ, function(request)
  check.id('parent', request)
  local view = replies.request(request)
  view.breakdown, view.sessions = hash(key('usage', request)), {}
  for _, id in ipairs(call('ZREVRANGE', key('sessions', request), 0, 99)) do
    view.sessions[id] = hash(key('budget:session', id))
  end
  return view
end)

-- The present day and month of a tenant, or with none of the namespace.
--   in:      tenant?
--   reply:   {day, month}, each {spent, reserved, unconfirmed, limits, exhausted?, resets_at}
--   refuses: nothing
define('periods', READ, function(tenant)
  if tenant then check.id('tenant', tenant) end
  return periods.describe(tenant)
end)
