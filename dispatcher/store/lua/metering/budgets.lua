-- All the accounts of a task together: charging them, and judging whether they allow more work. Also the entry points
-- for a request's budget and usage.
--   usage:REQUEST      a request's spend, by subagent and by model
--   sessions:REQUEST   its sessions, by cost
--   idle-budgets       the requests that have nothing left but their own limits, by their last activity

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local index = require('model.index')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local accounts = require('metering.accounts')
local periods = require('metering.periods')
local unconfirmed = require('metering.unconfirmed')

local current, call, key, hash, plus, digits = db.current, db.call, db.key, db.hash, db.plus, db.digits
local refuse, quote = check.refuse, check.quote
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

local budgets = {}

local AMOUNTS = accounts.AMOUNTS
local SAVINGS = { 'cache_saved', 'tier_saved' } -- by how much the provider's cache and a cheap tier lowered a cost
local MAX_LIMIT, REQUESTS_A_CALL = 1e15, 100

local function session_account(task)
  return accounts.session(sessions.id(task), not task.session and task or nil)
end

-- Returns the record of the session that `source` stands for (`sessions.source`), for a further task to join.
function budgets.open_session(source)
  if not source.refs then session_account(source) end
  return sessions.open(source)
end

-- Returns the accounts that a task's call reserves in, narrowest first: the request's, and any other that has a limit.
function budgets.limiting_accounts(task)
  local list = { accounts.has_setting('session') and session_account(task) or nil }
  list[#list + 1] = accounts.request(task.request)
  return periods.collect(list, task.tenant, true)
end

function budgets.refuse(message, resets_at)
  telemetry.count('refused', nil, 'budget')
  refuse('BUDGET_EXCEEDED', message, { resets_at = resets_at })
end

-- Returns why the request's budget is spent, or nil if it is not.
function budgets.spent(request)
  local account = accounts.request(request)
  local amount = accounts.spent(account)
  return amount and accounts.explain(account, amount)
end

-- Marks a request as spent after a refused call, if what is left would not pay for its average call. So one huge call
-- that does not fit leaves the request's small calls alone.
function budgets.review_after_refusal(request)
  local account = accounts.request(request)
  local calls = account.record.calls
  for _, amount in ipairs(AMOUNTS) do
    if calls and accounts.left(account, amount) < accounts.get(account, amount, 'used') / calls then
      accounts.mark_spent(account, amount)
    end
  end
  if accounts.spent(account) then deferred.add('cancel_unstarted', request) end
end

-- Refuses new work if the request is closed or spent, or may not start `new_sessions` more sessions.
function budgets.check_request(request, new_sessions)
  local account = accounts.request(request)
  if account.record.closed then refuse('CONFLICT', 'request ' .. quote(request) .. ' is closed to new work') end
  local amount = accounts.spent(account)
  if amount then budgets.refuse(accounts.explain(account, amount)) end
  if new_sessions > 0 and accounts.left(account, 'sessions') < new_sessions then
    budgets.refuse(accounts.explain(account, 'sessions') .. '; ' .. new_sessions .. ' more is needed')
  end
end

-- Refuses new work from a producer while a day or month is spent. `tenant` may be absent.
function budgets.check_periods(tenant)
  local account = periods.spent(tenant)
  if account then budgets.refuse(accounts.explain(account, 'cost'), account.resets_at) end
end

function budgets.sessions_left(request)
  return accounts.left(accounts.request(request), 'sessions')
end

function budgets.count_sessions(request, count)
  local record = trees.request(request)
  record.sessions = plus(record.sessions, count)
end

-- Returns why the task has gone over a budget, if it has. This catches usage that is reported only afterwards. A task
-- with an open reservation may finish its call, and a task that reserves its calls waits for a period to turn instead.
function budgets.exceeded(task)
  if (task.reservations or '{}') ~= '{}' then return nil end
  local reports_cost = task.reported and accounts.unpack(task.reported).cost > 0
  for _, account in ipairs(budgets.limiting_accounts(task)) do
    for _, amount in ipairs(AMOUNTS) do
      if accounts.left(account, amount) < 0 and (reports_cost or not account.period) then
        return accounts.explain(account, amount)
      end
    end
  end
end

-- === Charging ===
-- A bill adds up calls on one model that began on one day, by tasks that share a spec, so that the accounts that they
-- share are charged once. `reserved_in` has the label of each account that the calls were reserved in.

function budgets.new_bill(task, model, time, reserved_in)
  return {
    task = task, model = model, time = time, reserved_in = reserved_in, calls = 0, unpriced_tokens = 0,
    used = accounts.nothing(), unconfirmed = accounts.nothing(), has_session_limit = accounts.has_setting('session'),
  }
end

-- Charges one call to its task and its session, and adds it to the bill. `unsure` is the call's unconfirmed amounts,
-- or nil if all of its usage is known.
function budgets.add_to_bill(bill, task, used, unsure)
  local tokens = used.input_tokens + used.output_tokens
  if tokens + used.cost == 0 and not unsure then return end
  -- The tokens of a call that cost nothing are unpriced, unless the role gives their model a price of 0.
  -- So are those of a call that the worker could price only in part.
  local is_unpriced = used.unpriced or (used.cost == 0 and not (current.config.priced or {})[bill.model])
  local unpriced = is_unpriced and tokens or 0
  local session = (task.session or bill.has_session_limit) and session_account(task)
  if session then
    accounts.add(session, used, 'used')
    session.record.unpriced_tokens = plus(session.record.unpriced_tokens, unpriced)
  end
  if unsure then
    unconfirmed.add(task, bill.model, bill.time, unsure)
    accounts.add_up(bill.unconfirmed, unsure)
  end
  for i = 1, #AMOUNTS do
    local amount = AMOUNTS[i]
    if used[amount] > 0 then task[amount] = (task[amount] or 0) + used[amount] end
  end
  if unpriced > 0 then task.unpriced_tokens = (task.unpriced_tokens or 0) + unpriced end
  local session_cost = (session and session.record or task).cost or 0
  db.buffer('ZADD', key('sessions', task.request), digits(session_cost), sessions.id(task))
  if task.ended_at then trees.touch_request(task.request) end
  accounts.add_up(bill.used, used)
  if used.cache_saved then
    for _, saving in ipairs(SAVINGS) do bill[saving] = (bill[saving] or 0) + used[saving] end
  end
  bill.calls, bill.unpriced_tokens = bill.calls + 1, bill.unpriced_tokens + unpriced
end

-- Charges a bill to its request and its periods. A day or month that has turned since the calls began is not charged.
function budgets.charge(bill)
  if bill.calls == 0 then return end
  local task, model, used, unsure = bill.task, bill.model, bill.used, bill.unconfirmed
  local request = accounts.request(task.request)
  local list = { request }
  if used.cost + unsure.cost > 0 then periods.collect(list, task.tenant) end
  for _, account in ipairs(list) do
    local was_reserved = bill.reserved_in:find(accounts.label(account), 1, true)
    if was_reserved or not account.period or periods.includes(account, bill.time) then
      accounts.add(account, used, 'used')
      accounts.add(account, unsure, 'unconfirmed')
    end
  end

  local breakdown = key('usage', task.request)
  local function itemise(amount, figure)
    if figure == 0 then return end
    db.increment(breakdown, 'subagent\t' .. amount .. '\t' .. task.subagent, figure)
    db.increment(breakdown, 'model\t' .. amount .. '\t' .. model, figure)
  end
  for _, amount in ipairs(AMOUNTS) do
    itemise(amount, used[amount])
    telemetry.count(amount, model, nil, used[amount])
  end
  if bill.cache_saved then
    for _, saving in ipairs(SAVINGS) do
      itemise(saving, bill[saving])
      telemetry.count(saving, model, nil, bill[saving])
    end
  end
  itemise('unpriced_tokens', bill.unpriced_tokens)
  itemise('unconfirmed_cost', unsure.cost)
  telemetry.count('unconfirmed_cost', model, nil, unsure.cost)
  if task.tenant then periods.record_spend(task.tenant, bill) end
  if used.cost > 0 then trees.list_by_cost(task.request) end
  local record = request.record
  record.calls = plus(record.calls, bill.calls)
  record.unpriced_tokens = plus(record.unpriced_tokens, bill.unpriced_tokens)
  if accounts.spent(request) then deferred.add('cancel_unstarted', task.request) end
end

-- === A request's budget and usage ===

function budgets.describe(request)
  local view = accounts.describe(accounts.request(request))
  view.parent, view.live, view.closed = request, index.count_live_in(request), trees.request(request).closed
  view.unpriced_tokens, view.failed = trees.request(request).unpriced_tokens, index.count_failed(request)
  return view
end

-- Deletes the usage of a request whose tasks are gone. If the request has limits of its own, its account stays, since
-- the request could otherwise spend its budget a second time.
function budgets.retire(request)
  local account, has_own_limit = accounts.request(request), false
  for _, fields in pairs(account.fields) do has_own_limit = has_own_limit or account.record[fields.limit] ~= nil end
  if account.record.closed or (has_own_limit and not account.record.temporary) then
    call('ZADD', key('idle-budgets'), call('ZSCORE', key('requests'), request), request)
  else
    trees.drop_request(request)
  end
  call('UNLINK', key('usage', request), key('sessions', request))
  call('ZREM', key('request-costs'), request)
end

-- Deletes some budgets that have been idle for budgetRetentionMs. Returns whether there may be more.
function budgets.forget_idle()
  local idle = db.due(key('idle-budgets'), current.now - current.config.budgetRetentionMs, 100)
  for _, request in ipairs(idle) do
    if not call('ZSCORE', key('requests'), request) then trees.drop_request(request) end -- unless it is in use again
    call('ZREM', key('idle-budgets'), request)
  end
  return idle[1] ~= nil
end

function budgets.forget_session(id, request)
  accounts.drop_session(id)
  call('ZREM', key('sessions', request), id)
end

-- Gives a request its own limits, which override the settings. `temporary` limits are deleted with the request's tasks.
-- False removes a limit. A rerun of `map` gives its `earlier` spend, which counts if the request has expired since. Its
-- sessions are counted anew, since the last run may have cancelled many steps before they started, and its new
-- checkouts start from what has been committed since.
-- `closed` says whether the request refuses all new work.
--   in:      {parent, limits, temporary?, closed?, earlier?: {used, unconfirmed}, over?}
--   reply:   true, or that of `check.stale` with the request's account
--   refuses: nothing
define_json('set_budget', ACCEPTED, function(a)
  check.id('parent', a.parent)
  if type(a.limits) ~= 'table' then refuse('INVALID', 'limits must be an object') end
  for amount, limit in pairs(a.limits) do
    if not accounts.SETTINGS.request[amount] then refuse('INVALID', 'unknown limit ' .. quote(amount)) end
    check.integer(amount, limit or 0, 0, MAX_LIMIT)
  end
  local task = tasks.get(a.parent)
  if task and task.request ~= a.parent and not call('ZSCORE', key('requests'), a.parent) then
    refuse('INVALID', quote(a.parent) .. ' is a task, and a budget covers a whole request: give its parent id, '
      .. quote(task.request))
  end
  if a.over then
    local view = budgets.describe(a.parent)
    local fields = { view.closed or false, view.limits.sessions or false }
    for _, amount in ipairs(AMOUNTS) do fields[#fields + 1] = view.limits[amount] or false end
    local stale = check.stale(a.over, view, fields)
    if stale then return stale end
  end
  local record = trees.request(a.parent)
  for amount, limit in pairs(a.limits) do record['limit_' .. amount] = limit or nil end
  if a.earlier and not record.sessions then
    accounts.add(accounts.request(a.parent), a.earlier.used, 'used')
    accounts.add(accounts.request(a.parent), a.earlier.unconfirmed, 'unconfirmed')
  end
  if a.earlier then
    record.sessions = 0
    call('UNLINK', key('commits', a.parent))
  end
  if a.closed ~= nil then record.closed = a.closed and '1' or nil end
  trees.list_by_cost(a.parent)
  accounts.clear_cache()
  record.temporary = a.temporary and '1' or nil
  trees.touch_request(a.parent)
  accounts.wake_line(accounts.request(a.parent))
  deferred.add('cancel_unstarted', a.parent)
end)

-- Reads a request's account, with its spend by subagent, by model, and for its 100 costliest sessions.
--   in:      request
--   reply:   {parent, spent, reserved, unconfirmed, limits, exhausted?, live, failed, unpriced_tokens?, breakdown,
--            sessions}
--   refuses: nothing
define('usage', READ, function(request)
  check.id('parent', request)
  local view = budgets.describe(request)
  view.breakdown, view.sessions = hash(key('usage', request)), {}
  for _, id in ipairs(call('ZREVRANGE', key('sessions', request), 0, 99)) do
    local sums = sessions.get(id) and accounts.session(id).record or tasks.record.get(id)
    view.sessions[id] = { unpriced_tokens = sums.unpriced_tokens, unconfirmed_cost = sums.unconfirmed_cost }
    for _, amount in ipairs(AMOUNTS) do view.sessions[id][amount] = digits(sums[amount] or 0) end
  end
  return view
end)

-- Returns the first `count` requests whose id begins with `start`, by name.
local function search(start, count)
  check.id('search', start)
  local is_request = call('ZSCORE', key('requests'), start) or call('ZSCORE', key('idle-budgets'), start)
    or index.count_stored_in(start) > 0
  local names = index.requests_beyond(start, is_request and count - 1 or count)
  if is_request then table.insert(names, 1, start) end
  return names
end

-- Lists a page of requests: those that match `search`, the live ones by name, those that have cost anything `by_cost`,
-- or else all of them by their last activity.
--   in:      {search?, live, by_cost, offset, limit}
--   reply:   {requests, live, total}, where the last two are counts
--   refuses: nothing
define_json('requests', READ, function(a)
  check.integer('offset', a.offset, 0, 2 ^ 40)
  check.integer('limit', a.limit, 1, REQUESTS_A_CALL)
  local names = a.search and search(a.search, a.limit) or a.live and index.live_requests(a.offset, a.limit)
    or call('ZREVRANGE', key(a.by_cost and 'request-costs' or 'requests'), a.offset, a.offset + a.limit - 1)
  local found = {}
  for i, name in ipairs(names) do found[i] = budgets.describe(name) end
  return { requests = found, live = index.count_live_requests(), total = call('ZCARD', key('requests')) }
end)

return budgets
