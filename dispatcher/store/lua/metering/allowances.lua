-- Days and months that the local stacks of one workspace share, although each has a Redis of its own.
--   shared-holders   the holders (metering/periods.lua) that the workspace's ledger has to hear of
--   budget-line:allowance:HOLDER   the model calls that wait for more of that holder's allowance
--
-- The ledger is a file, and workers/process/ledger.py has its rules. It gives each limited period of this stack an
-- ALLOWANCE: the most that the stack's own used, unconfirmed and reserved cost may come to. It also tells what the
-- other stacks have spent, which is added to the period's sums, so that every other rule sees the whole.
--
-- None of this applies to a fleet on a shared Redis, where `current.stack` is false.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local accounts = require('metering.accounts')
local periods = require('metering.periods')

local current, call, key, digits = db.current, db.call, db.key, db.digits
local define_json, ACCEPTED = entry.define_json, entry.ACCEPTED

local allowances = {}

local HOLDERS_A_CALL, WOKEN_A_CALL = 200, 1000
local WANTED_MS = 1000 -- for how long a request for more counts, if no call waits in the holder's line

-- Returns the stack's own part of a period's `used` or `unconfirmed` cost.
local function own(account, sum)
  return accounts.get(account, 'cost', sum) - accounts.get(account, 'cost', 'others_' .. sum)
end

local function spent(account)
  return own(account, 'used') + own(account, 'unconfirmed')
end

local function unused(account)
  return accounts.get(account, 'cost', 'allowance') - spent(account) - accounts.get(account, 'cost', 'reserved')
end

local function line_of(account)
  return key('budget-line:allowance', account.name or '')
end

-- Returns the cost that a task's call must leave for another task's, which has waited longer; or nil if there is none.
local function wanted_ahead(account, task)
  local member = account.record.wanted and db.first(line_of(account))
  return member and accounts.task_of(member) ~= (task and task.id) and account.record.wanted or nil
end

-- Returns the owner of the line (metering/accounts.lua) in which a call must wait for an allowance, or nil if all its
-- accounts have room. A call may pass that line if it leaves room for the first, or one wait would hold up every later
-- call. It asks in all its accounts at once, or one allowance could be taken back while it waits for the next.
function allowances.first_short(list, cost, task)
  if not current.stack or cost == 0 then return nil end
  local short
  for _, account in ipairs(list) do
    short = short or account.period and cost + (wanted_ahead(account, task) or 0) > unused(account) and account
  end
  for _, account in ipairs(list) do
    local record = account.period and not wanted_ahead(account, task) and account.record
    if record and short then
      record.wanted, record.wanted_since, record.asked_at = cost, record.wanted_since or current.now, current.now
    elseif record then
      record.wanted, record.wanted_since, record.asked_at = nil, nil, nil
    end
    if short and account.period then periods.tell_ledger(account.name) end
  end
  return short and { line = line_of(short), record = {} } or nil
end

local function wake_all(account)
  for _, member in ipairs(call('ZRANGE', line_of(account), 0, WOKEN_A_CALL - 1)) do
    db.signal('task', accounts.task_of(member))
  end
end

-- Makes this a local stack with the given id, unless it has one. The ledger has spend of these `holders`.
--   in:      {stack, holders}
--   reply:   the stack's id
--   refuses: nothing
define_json('join_ledger', ACCEPTED, function(a)
  check.id('stack', a.stack)
  call('HSETNX', key('config'), 'stack', a.stack)
  for _, holder in ipairs(a.holders) do call('SADD', key('shared-holders'), holder) end
  return call('HGET', key('config'), 'stack')
end)

-- Lists the periods that the ledger has to hear of: both of each holder that has a limit on either.
--   in:      {}
--   reply:   {periods}, each {holder, unit, period, limit?, used, unconfirmed, reserved, allowance, wanted,
--            wanted_since, waiting}
--   refuses: nothing
define_json('shared_periods', ACCEPTED, function()
  local holders, found = { [''] = true }, {}
  for _, holder in ipairs(call('SRANDMEMBER', key('shared-holders'), HOLDERS_A_CALL)) do holders[holder] = true end
  for holder in pairs(holders) do
    local both = periods.of_holder(holder)
    local record, waiting = both.day.record, call('ZCARD', line_of(both.day))
    if record.wanted and waiting == 0 and current.now - record.asked_at > WANTED_MS then
      record.wanted, record.wanted_since, record.asked_at = nil, nil, nil
    end
    if not (both.day.limits.cost or both.month.limits.cost) then
      call('SREM', key('shared-holders'), holder)
      both = {}
    end
    for unit, account in pairs(both) do
      found[#found + 1] = {
        holder = holder, unit = unit, period = account.period, waiting = waiting,
        limit = account.limits.cost and digits(account.limits.cost),
        used = digits(own(account, 'used')), unconfirmed = digits(own(account, 'unconfirmed')),
        reserved = digits(accounts.get(account, 'cost', 'reserved')),
        allowance = digits(accounts.get(account, 'cost', 'allowance')),
        wanted = digits(record.wanted or 0), wanted_since = record.wanted_since or current.now,
      }
    end
  end
  return { periods = found }
end)

-- Stores the ledger's answer for one period. Returns whether the ledger is up to date and no call waits for the period.
local function store(account, given)
  local names, record = account.fields.cost, account.record
  local left, had = accounts.left(account, 'cost'), record[names.allowance] or 0
  for _, sum in ipairs({ 'used', 'unconfirmed' }) do
    local others = 'others_' .. sum
    local change = { cost = given[others] - accounts.get(account, 'cost', others) }
    accounts.add(account, change, sum)
    accounts.add(account, change, others)
  end
  accounts.add(account, { cost = given.allowance - had }, 'allowance')
  if accounts.left(account, 'cost') > left then
    record[names.spent_at], account.ran_out = nil, nil
    deferred.add('review_period', given.holder)
  end
  if accounts.left(account, 'cost') ~= left then accounts.wake_line(account) end
  local is_awaited = record.wanted or call('EXISTS', key('budget-line:turn', given.holder)) == 1
  return given.claim == spent(account) and not is_awaited
end

-- Stores the ledger's answers. `claim` is what the ledger counts for this stack.
--   in:      {periods}, each {holder, unit, period, allowance, claim, others_used, others_unconfirmed}
--   reply:   true
--   refuses: nothing
define_json('set_allowances', ACCEPTED, function(a)
  local is_settled = {}
  for _, given in ipairs(a.periods) do
    local account = periods.of_holder(given.holder)[given.unit]
    is_settled[given.holder] = account.period == given.period and store(account, given)
      and is_settled[given.holder] ~= false
  end
  for holder, settled in pairs(is_settled) do
    if settled then call('SREM', key('shared-holders'), holder) end
    local fits, is_hopeless, both = true, false, periods.of_holder(holder)
    local wanted = both.day.record.wanted or 0
    for _, account in pairs(both) do
      fits = fits and (not account.limits.cost or wanted <= unused(account))
      is_hopeless = is_hopeless or wanted > accounts.left(account, 'cost') -- the call is to wait for the period to turn
    end
    if fits or is_hopeless then wake_all(both.day) end
  end
end)

return allowances
