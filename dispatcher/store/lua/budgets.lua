-- What a request and a session have spent, and may. Cost is in billionths of a dollar, so every sum is exact.
--   budget:request:ID   the ledger: spent, reserved_*, the request's own limit_*, and its count of live top-level tasks
--   budget:session:ID   spent and reserved
--   usage:REQUEST       spend by subagent and by model;  sessions:REQUEST   its sessions, by cost

local AMOUNTS = { 'input_tokens', 'output_tokens', 'cost' }
local LIMIT_NAMES = {
  request = {
    input_tokens = 'maxInputTokensPerRequest', output_tokens = 'maxOutputTokensPerRequest',
    cost = 'maxCostPerRequest', sessions = 'maxTotalSessionsPerRequest',
  },
  session = { input_tokens = 'maxInputTokensPerSession', cost = 'maxCostPerSession' },
}

function budgets.ledger(request)
  return records.get('budget:request', request)
end

-- scope -> record, for the two budgets that cover a task.
function budgets.accounts(task)
  return { request = budgets.ledger(task.request), session = records.get('budget:session', sessions.id(task)) }
end

function budgets.limit(scope, account, amount)
  local own, name = account['limit_' .. amount], LIMIT_NAMES[scope][amount]
  local set = name and config[name]
  return own or (set and amount == 'cost' and math.floor(set * 1e9 + 0.5)) or set
end

function budgets.left(scope, account, amount)
  return (budgets.limit(scope, account, amount) or math.huge) - (account[amount] or 0)
end

local function show(amount, value)
  if amount ~= 'cost' then return digits(value) end
  return '$' .. string.format('%.9f', value / 1e9):gsub('(%.%d%d%d-)0*$', '%1')
end

function budgets.explain(scope, account, amount, needed)
  return LIMIT_NAMES[scope][amount] .. ' is ' .. show(amount, budgets.limit(scope, account, amount)) .. ', and '
    .. scope .. ' ' .. quote(account.id) .. ' has used ' .. show(amount, account[amount] or 0)
    .. (needed and '; ' .. show(amount, needed) .. ' more is needed' or '')
end

function budgets.refuse(message)
  telemetry.count('refused', nil, 'budget')
  refuse('BUDGET_EXCEEDED', message)
end

-- Why the request is spent, if it is. `spent_at_*` is the limit under which `review` gave up: raising that undoes it.
local function spent(request)
  local ledger = budgets.ledger(request)
  for _, amount in ipairs(AMOUNTS) do
    local limit = budgets.limit('request', ledger, amount)
    if limit and limit <= math.max(ledger[amount] or 0, ledger['spent_at_' .. amount] or 0) then
      return budgets.explain('request', ledger, amount)
    end
  end
end

-- After a refused call: a request is spent too if what is left would not pay for its average call. One huge call
-- that does not fit therefore leaves the small ones alone.
function budgets.review(request)
  local ledger = budgets.ledger(request)
  for _, amount in ipairs(AMOUNTS) do
    if ledger.calls and budgets.left('request', ledger, amount) < (ledger[amount] or 0) / ledger.calls then
      ledger['spent_at_' .. amount] = budgets.limit('request', ledger, amount)
    end
  end
  if spent(request) then chores.defer('cancel_unstarted', request) end
end

function budgets.check_room(request, new_sessions)
  local ledger, why = budgets.ledger(request), spent(request)
  if why then budgets.refuse(why) end
  if new_sessions > 0 and budgets.left('request', ledger, 'sessions') < new_sessions then
    budgets.refuse(budgets.explain('request', ledger, 'sessions', new_sessions))
  end
end

function budgets.count_sessions(request, count)
  local ledger = budgets.ledger(request)
  ledger.sessions = plus(ledger.sessions, count)
end

function budgets.cancel_if_spent(task)
  local why = not task.started_at and not tasks.is_batch(task) and spent(task.request)
  if why then exits.finish(task, 'cancelled', 'budget_exceeded', why) end
  return why and true or false
end

function chores.kinds.cancel_unstarted(request, after)
  while spent(request) do
    if chores.tired() then return chores.defer('cancel_unstarted', request, after) end
    local id, seq = chores.next_after(key('live', request), after)
    if not id then return end
    local task = tasks.get(id)
    if task then budgets.cancel_if_spent(task) end
    after = seq
  end
end

-- For usage that is known only afterwards. A reserved call is let finish.
function budgets.cancel_if_over(task)
  if task.hold then return false end
  for scope, account in pairs(budgets.accounts(task)) do
    for _, amount in ipairs(AMOUNTS) do
      if budgets.left(scope, account, amount) < 0 then
        exits.finish(task, 'cancelled', 'budget_exceeded', budgets.explain(scope, account, amount))
        return true
      end
    end
  end
  return false
end

function budgets.charge(task, used)
  local accounts, any = budgets.accounts(task), false
  for _, amount in ipairs(AMOUNTS) do
    local value = used[amount] or 0
    if value > 0 then
      any, task[amount] = true, plus(task[amount], value)
      for _, account in pairs(accounts) do account[amount] = plus(account[amount], value) end
      call('HINCRBY', key('usage', task.request), 'subagent\t' .. amount .. '\t' .. task.subagent, digits(value))
      call('HINCRBY', key('usage', task.request), 'model\t' .. amount .. '\t' .. task.model, digits(value))
      telemetry.count(amount, task.model, nil, value)
    end
  end
  if not any then return end
  accounts.request.calls = plus(accounts.request.calls, 1)
  call('ZADD', key('sessions', task.request), accounts.session.cost or 0, sessions.id(task))
  retention.touch(task.request)
  if spent(task.request) then chores.defer('cancel_unstarted', task.request) end
end

-- `totals` is all that this attempt has reported, so sending it twice charges once.
define_json('report', ACCEPTED, function(a)
  local task, used = tasks.need_claim(a.id, a.token, true), {}
  for _, amount in ipairs(AMOUNTS) do
    used[amount] = math.max(a.totals[amount] - (task['reported_' .. amount] or 0), 0)
    task['reported_' .. amount] = plus(task['reported_' .. amount], used[amount])
  end
  budgets.charge(task, used)
  -- A task that goes on spending is sampled here too, as it may be parked, or there may be no sweeper.
  if tasks.live(task) and now - (task.sampled_at or task.started_at) >= config.budgetSampleIntervalMs then
    task.sampled_at = now
    budgets.cancel_if_over(task)
  end
end)

-- Gives a request limits of its own, in place of the settings'.
define_json('set_budget', ACCEPTED, function(a)
  check.id('parent', a.parent)
  if type(a.limits) ~= 'table' then refuse('INVALID', 'limits must be an object') end
  for amount, limit in pairs(a.limits) do
    if not LIMIT_NAMES.request[amount] then refuse('INVALID', 'unknown limit ' .. quote(amount)) end
    check.integer(amount, limit, 0, 1e15)
  end
  local ledger = budgets.ledger(a.parent)
  for amount, limit in pairs(a.limits) do ledger['limit_' .. amount] = limit end
  retention.touch(a.parent)
  budgets.call_next(a.parent)
  chores.defer('cancel_unstarted', a.parent)
end)

-- Numbers go as text, since cjson keeps 14 digits.
function budgets.describe(request)
  local ledger = budgets.ledger(request)
  local view = { parent = request, spent = {}, reserved = {}, limits = {}, exhausted = spent(request) }
  for amount in pairs(LIMIT_NAMES.request) do
    local limit = budgets.limit('request', ledger, amount)
    view.spent[amount], view.limits[amount] = digits(ledger[amount] or 0), limit and digits(limit)
    view.reserved[amount] = digits(ledger['reserved_' .. amount] or 0)
  end
  view.live = call('ZCARD', key('live', request))
  return view
end

define('usage', READ, function(request)
  check.id('parent', request)
  local view = budgets.describe(request)
  view.breakdown, view.sessions = hash(key('usage', request)), {}
  for _, id in ipairs(call('ZREVRANGE', key('sessions', request), 0, 99)) do
    view.sessions[id] = hash(key('budget:session', id))
  end
  return view
end)
