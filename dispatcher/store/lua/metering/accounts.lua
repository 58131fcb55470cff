-- Accounts: their sums and limits, and the lines in which model calls wait for room in them.
--   budget:request:ID, budget:session:ID   the record of a request's or a session's account
--   budget-line:ACCOUNT   CALL:TASK of the waiting calls, oldest task first, so that what is left finishes some tasks
--   call-line:MODEL       the same for a model's maxConcurrent, but in order of arrival, so that another model's old
--                         backlog cannot delay a new task
--
-- An account is any scope that can have limits: a session, a request, or a day or month of a tenant or of the
-- namespace. An amount is input tokens, output tokens or cost. Cost is in nano-dollars, so every sum is exact. An
-- account has three sums of each amount, and a call starts only if its upper bound fits beside all three:
--   used          what was charged
--   unconfirmed   what calls without a full usage report may have cost beyond their charge
--   reserved      the upper bounds of the open calls
--
-- In Lua an account is a table:
--   scope      its key in SETTINGS
--   name       the session, request or tenant that it belongs to; absent for the namespace
--   record     the record that has its sums
--   fields     amount -> the names of that amount's fields in the record
--   limits     amount -> limit, for the amounts that have one
--   line       the key of its line
--   ran_out    the cached result of `accounts.spent`, until a sum changes
--   period     for a day or month, its number, with `unit` and `resets_at` (metering/periods.lua)

local check = require('lib.check')
local db = require('lib.db')
local settings = require('model.settings')
local tasks = require('model.tasks')
local trees = require('model.trees')

local current, call, key, first, signal, digits = db.current, db.call, db.key, db.first, db.signal, db.digits
local quote = check.quote

local accounts = {}

local AMOUNTS = { 'input_tokens', 'output_tokens', 'cost' }
accounts.AMOUNTS = AMOUNTS

-- Returns amounts as text, for storing inside JSON, since cjson would round them.
function accounts.pack(amounts)
  return string.format('%d %d %d', amounts.input_tokens, amounts.output_tokens, amounts.cost)
end

function accounts.unpack(text)
  local input, output, cost = text:match('^(%d+) (%d+) (%d+)$')
  return { input_tokens = input + 0, output_tokens = output + 0, cost = cost + 0 }
end

function accounts.nothing()
  return { input_tokens = 0, output_tokens = 0, cost = 0 }
end

-- Adds `amounts` to the running total `total`.
function accounts.add_up(total, amounts)
  total.input_tokens, total.output_tokens, total.cost =
    total.input_tokens + amounts.input_tokens, total.output_tokens + amounts.output_tokens, total.cost + amounts.cost
end

-- scope -> amount -> the setting that limits it.
local SETTINGS = {
  session = { input_tokens = 'maxInputTokensPerSession', cost = 'maxCostPerSession' },
  request = {
    input_tokens = 'maxInputTokensPerRequest', output_tokens = 'maxOutputTokensPerRequest',
    cost = 'maxCostPerRequest', sessions = 'maxTotalSessionsPerRequest',
  },
  tenant_day = { cost = 'maxCostPerTenantPerDay' },
  tenant_month = { cost = 'maxCostPerTenantPerMonth' },
  namespace_day = { cost = 'maxCostPerDay' },
  namespace_month = { cost = 'maxCostPerMonth' },
}
accounts.SETTINGS = SETTINGS

-- Adds the fields for one amount to a record's declared `fields`, and returns their names. Besides the three sums,
-- `limit` is the account's own limit, and `spent_at` the limit under which the account was marked as spent.
function accounts.declare(fields, sum)
  local used, reserved, unconfirmed = sum, 'reserved_' .. sum, 'unconfirmed_' .. sum
  local limit, spent_at = 'limit_' .. sum, 'spent_at_' .. sum
  fields[used], fields[reserved], fields[unconfirmed] = 'number', 'number', 'number'
  fields[limit], fields[spent_at] = 'number', 'number'
  fields.has_line = 'flag'
  return { used = used, reserved = reserved, unconfirmed = unconfirmed, limit = limit, spent_at = spent_at }
end

-- A session's account has the same fields as a request's.
local RECORD = trees.REQUEST_FIELDS
local session_record = db.declare_record('budget:session', RECORD)
local FIELDS = {
  input_tokens = accounts.declare(RECORD, 'input_tokens'), output_tokens = accounts.declare(RECORD, 'output_tokens'),
  cost = accounts.declare(RECORD, 'cost'), sessions = accounts.declare(RECORD, 'sessions'),
}

-- Returns the settings' limits, as scope -> amount -> limit.
local function limits_in(config)
  local all = {}
  for scope, names in pairs(SETTINGS) do
    all[scope] = {}
    for amount, setting in pairs(names) do
      local given = config[setting]
      all[scope][amount] = given and amount == 'cost' and math.floor(given * 1e9 + 0.5) or given
    end
  end
  return all
end

-- Returns amount -> limit: the record's own, or else that of the settings. Do not change the table, as calls may share
-- it.
function accounts.limits(scope, record, fields)
  local defaults = settings.derived(limits_in)[scope]
  local limits = defaults
  for amount, names in pairs(fields) do
    if record[names.limit] then
      limits = limits == defaults and db.copy(defaults) or limits
      limits[amount] = record[names.limit]
    end
  end
  return limits
end

local function new(scope, id, record)
  local limits, line = accounts.limits(scope, record, FIELDS), key('budget-line', scope .. ':' .. id)
  return { scope = scope, name = id, record = record, fields = FIELDS, limits = limits, line = line }
end

-- Returns whether the settings limit a scope, without reading any record.
function accounts.has_setting(scope)
  return next(settings.derived(limits_in)[scope]) ~= nil
end

-- Returns the table that caches the accounts of `owner` during this call. After changing a limit, call `clear_cache`.
function accounts.cache_of(owner)
  local known = current.memo.accounts[owner]
  if not known then
    known = {}
    current.memo.accounts[owner] = known
  end
  return known
end

function accounts.clear_cache()
  current.memo.accounts = {}
end

function accounts.request(id)
  local record = trees.request(id)
  local account = current.memo.accounts[record]
  if not account then
    account = new('request', id, record)
    current.memo.accounts[record] = account
  end
  return account
end

-- Returns a session's account. While a session has only one task, that task's record has the sums, and the account is
-- written only if a limit needs it. So give that `only_task`, if there is one, to bring the account up to date.
function accounts.session(id, only_task)
  local record = session_record.get(id)
  if only_task then
    record.input_tokens, record.output_tokens = only_task.input_tokens, only_task.output_tokens
    record.cost, record.unpriced_tokens = only_task.cost, only_task.unpriced_tokens
  end
  return new('session', id, record)
end

-- Returns the text that stands for an account, and for its present period, in a reservation's list of accounts.
function accounts.label(account)
  account.label = account.label or ' ' .. account.scope .. '=' .. (account.period or '') .. ' '
  return account.label
end

accounts.drop_session = session_record.drop

-- Returns one sum of one amount. `sum` is 'used', 'reserved' or 'unconfirmed'.
function accounts.get(account, amount, sum)
  return account.record[account.fields[amount][sum]] or 0
end

-- Writes a field of an account. Only this stores a period's number, so merely reading a period creates no key.
local function set(account, field, value)
  account.record[field], account.ran_out = value, nil
  if account.unit then account.record[account.unit] = account.period end
end

-- Adds amounts to one sum, or subtracts them if `sign` is -1. A sum that returns to zero stays in its record, since
-- deleting the field would take one more command.
function accounts.add(account, amounts, sum, sign)
  local record, all_fields = account.record, account.fields
  for at = 1, #AMOUNTS do
    local fields = all_fields[AMOUNTS[at]] -- a day or a month counts only cost
    local change = fields and amounts[AMOUNTS[at]] or 0
    if change ~= 0 then set(account, fields[sum], (record[fields[sum]] or 0) + change * (sign or 1)) end
  end
end

-- Returns how much of an amount a call could have if no other call were open.
function accounts.left(account, amount)
  local limit = account.limits[amount]
  if not limit then return math.huge end
  local record, fields = account.record, account.fields[amount]
  return limit - (record[fields.used] or 0) - (record[fields.unconfirmed] or 0)
end

-- Returns whether the amounts fit beside the open reservations.
function accounts.fits(account, amounts)
  for at = 1, #AMOUNTS do
    local amount = AMOUNTS[at]
    local wanted = account.limits[amount] and amounts[amount]
    if wanted and wanted + accounts.get(account, amount, 'reserved') > accounts.left(account, amount) then
      return false
    end
  end
  return true
end

local function find_spent(account)
  local record, limits = account.record, account.limits
  for at = 1, #AMOUNTS do
    local amount = AMOUNTS[at]
    local limit = limits[amount]
    if limit and (accounts.left(account, amount) <= 0 or limit <= (record[account.fields[amount].spent_at] or 0)) then
      return amount
    end
  end
  return false
end

-- Returns the name of the amount that the account has run out of, if any.
function accounts.spent(account)
  if account.ran_out == nil then account.ran_out = find_spent(account) end
  return account.ran_out or nil
end

-- Marks the account as spent although a little is left. Raising the limit undoes that.
function accounts.mark_spent(account, amount)
  set(account, account.fields[amount].spent_at, account.limits[amount])
end

function accounts.format(amount, value)
  if amount ~= 'cost' then return digits(value) end
  return '$' .. string.format('%.9f', value / 1e9):gsub('(%.%d%d%d-)0*$', '%1')
end

-- Describes a limit and how much of it is used, for an error message.
function accounts.explain(account, amount)
  local holder, unit = account.scope:match('^%a+'), account.unit
  local own = account.record[account.fields[amount].limit]
  local unconfirmed = accounts.get(account, amount, 'unconfirmed')
  return (own and unit and 'cost_per_' .. unit or SETTINGS[account.scope][amount])
    .. ' is ' .. accounts.format(amount, account.limits[amount])
    .. (own and not unit and " (the request's own limit)" or '')
    .. ', and ' .. (account.name and holder .. ' ' .. quote(account.name) or 'the namespace')
    .. ' has used ' .. accounts.format(amount, accounts.get(account, amount, 'used'))
    .. (unit == 'day' and ' today' or unit and ' this month' or '')
    .. (unconfirmed > 0 and ', with ' .. accounts.format(amount, unconfirmed) .. ' more unconfirmed' or '')
end

-- Returns an account as callers see it. Its figures are text, since cjson keeps only 14 digits of a number.
function accounts.describe(account)
  local view = { spent = {}, reserved = {}, unconfirmed = {}, limits = {}, resets_at = account.resets_at }
  for amount in pairs(SETTINGS[account.scope]) do
    view.spent[amount] = digits(accounts.get(account, amount, 'used'))
    view.reserved[amount] = digits(accounts.get(account, amount, 'reserved'))
    view.unconfirmed[amount] = digits(accounts.get(account, amount, 'unconfirmed'))
    view.limits[amount] = account.limits[amount] and digits(account.limits[amount])
  end
  local amount = accounts.spent(account)
  view.exhausted = amount and accounts.explain(account, amount)
  return view
end

-- === Lines of calls that wait for other calls to end ===
-- Each account has a line, and so has each model. A call stands in one line at a time, and the first call of a line
-- waits only for open calls, so the lines cannot deadlock.
--
-- The `owner` of a line is an account, or a model's equivalent. Its `line` is the line's key, and its `record` has the
-- flag `has_line`, which saves reading a line that is empty.

local SYNC_LEAD = 2 ^ 50

-- Returns the rank with which a task's call joins a line. The sync lane goes first.
local function rank(owner, task)
  return (owner.by_arrival and (owner.record.arrivals or 0) + 1 or task.seq) - (task.lane and SYNC_LEAD or 0)
end

-- Returns the task's id in a CALL:TASK.
local function task_of(member)
  return member:match('^%d+:(.*)$')
end
accounts.task_of = task_of

local function wake_first(line)
  local member = first(line)
  if member then signal('task', task_of(member)) end
  return member
end

-- Signals the task of the line's first call, so that it asks again.
function accounts.wake_line(owner)
  if owner.record.has_line and not wake_first(owner.line) then owner.record.has_line = nil end
end

-- Replaces unconfirmed amounts by the cost `billed`, and lets the account take work again if that leaves room.
function accounts.release(account, amounts, billed)
  for _, amount in ipairs(AMOUNTS) do
    local fields = account.fields[amount]
    if fields and amounts[amount] > 0 then
      set(account, fields.unconfirmed, math.max(accounts.get(account, amount, 'unconfirmed') - amounts[amount], 0))
      set(account, fields.spent_at, nil)
    end
  end
  accounts.add(account, { cost = billed }, 'used')
  accounts.wake_line(account)
end

-- Returns whether another task's call is ahead of this task in the line, or would be if this task joined now.
function accounts.is_behind_in_line(owner, task)
  if not owner.record.has_line then return false end
  local member, score = first(owner.line)
  if not member then
    owner.record.has_line = nil
    return false
  end
  if task_of(member) == task.id or score >= rank(owner, task) then return false end
  if tasks.get(task_of(member)) then return true end
  call('ZREM', owner.line, member) -- its task was deleted by hand
  return accounts.is_behind_in_line(owner, task)
end

-- Returns the task's waiting calls, as call number -> {reason, line?, turn?}.
local function waits_of(task)
  return task.waits and cjson.decode(task.waits) or {}
end

local function save(task, waits)
  local _, any = next(waits)
  task.waits, task.waiting = any and cjson.encode(waits), any and any.reason
end

local function step_out(task, number, line)
  if not line then return end
  call('ZREM', line, number .. ':' .. task.id)
  wake_first(line)
end

-- Returns why a call waits, and its turn if it has one (metering/auto.lua).
function accounts.wait_reason(task, number)
  local wait = waits_of(task)[number] or {}
  return wait.reason, wait.turn
end

-- Notes why a call waits. With an `owner`, also puts the call in that owner's line.
function accounts.start_wait(task, number, reason, owner, turn)
  local waits, line = waits_of(task), owner and owner.line
  local before = waits[number] or {}
  if before.line ~= line then step_out(task, number, before.line) end
  if line then
    local joined = call('ZADD', line, 'NX', rank(owner, task), number .. ':' .. task.id)
    if owner.by_arrival then owner.record.arrivals = (owner.record.arrivals or 0) + joined end
    owner.record.has_line = '1'
  end
  waits[number] = { reason = reason, line = line, turn = turn }
  save(task, waits)
end

-- Ends the wait of one call, or of all the task's calls if `number` is nil.
function accounts.end_wait(task, number)
  if not task.waits then return end
  local waits = waits_of(task)
  for each, wait in pairs(waits) do
    if each == (number or each) then
      step_out(task, each, wait.line)
      waits[each] = nil
    end
  end
  save(task, waits)
end

return accounts
