-- Daily and monthly budgets, of each tenant and of the namespace; the work that waits for them; and the entry points
-- for tenants. A period is a UTC day or month. A HOLDER is a tenant, or the empty string for the namespace.
--   budget:tenant:NAME, budget:namespace   one record for both periods, whose sums start again when a period turns
--   spend:DAY:TENANT      a tenant's spend on one day, by model. DAY counts from 1970-01-01
--   spend-days            DAY:TENANT for each of those hashes, by DAY
--   budget-line:turn:HOLDER   the model calls that wait for that holder's period to turn (metering/accounts.lua)
--   tenants               the tenants that have settings or spend, by name. model/index.lua has those that have tasks
--   spenders:UNIT         the tenants that have spent in the present day or month, by minus that cost

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local index = require('model.index')
local blocking = require('scheduling.blocking')
local pools = require('scheduling.pools')
local shares = require('scheduling.shares')
local accounts = require('metering.accounts')

local current, call, key, hash, signal, digits = db.current, db.call, db.key, db.hash, db.signal, db.digits
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

local periods = {}

local DAY_MS, DAYS_KEPT = 86400000, 400

local UNITS = { 'day', 'month' }
local TENANT_SCOPES = { day = 'tenant_day', month = 'tenant_month' }
local NAMESPACE_SCOPES = { day = 'namespace_day', month = 'namespace_month' }

local RECORD = {
  day = 'number', -- the day that the `day_cost` sums belong to; absent until one of them is written
  month = 'number',
  last_reserved = 'number', -- the cost that the latest call reserved
  turned_away = 'number', -- how many calls since that one have had to wait for a period to turn
  last_tenant = 'text', -- for the namespace: whose call the latest was
  other_reserved = 'number', -- for the namespace: the cost that the latest call of any other tenant reserved
  unpriced_day = 'number', -- for a tenant: the latest day on which it used tokens that have no price
  ranked_day = 'number', -- for the namespace: the periods that `spenders:UNIT` is about
  ranked_month = 'number',
  spend_day = 'number', -- the latest day that is listed in `spend-days`
  wanted = 'number', -- on a local stack: the cost of the call that waits for an allowance (metering/allowances.lua)
  wanted_since = 'number',
  asked_at = 'number',
}
local tenant_record = db.declare_record('budget:tenant', RECORD)
local namespace_record = db.declare_record('budget:namespace', RECORD)
local FIELDS = {
  day = { cost = accounts.declare(RECORD, 'day_cost') },
  month = { cost = accounts.declare(RECORD, 'month_cost') },
}
local SHARED_SUMS = { 'allowance', 'others_used', 'others_unconfirmed' } -- metering/allowances.lua
for at = 1, #SHARED_SUMS do
  local sum = SHARED_SUMS[at]
  FIELDS.day.cost[sum], FIELDS.month.cost[sum] = 'day_' .. sum, 'month_' .. sum
  RECORD['day_' .. sum], RECORD['month_' .. sum] = 'number', 'number'
end

-- Returns the day on which a month begins. Days and months both count from January 1970.
local function first_day(number)
  -- In years that begin in March, the leap day comes last, and five months always have 153 days.
  local year, month_of_year = 1970 + math.floor((number - 2) / 12), (number - 2) % 12
  local leap_days = math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400)
  return 365 * year + leap_days + math.floor((153 * month_of_year + 2) / 5) - 719468
end

local month, month_begins, month_ends = nil, 0, 0 -- a cache of the month last asked for, and its bounds in days

function periods.day_of(time)
  return (time - time % DAY_MS) / DAY_MS
end

-- Returns the number of the day or month that contains `time`, and when that period ends.
local function period_at(unit, time)
  local day = periods.day_of(time)
  if unit == 'day' then return day, (day + 1) * DAY_MS end
  if day < month_begins or day >= month_ends then
    month = math.floor(day / 30.436875) + 1 -- an estimate from the average month, at most two too high
    while first_day(month) > day do month = month - 1 end
    month_begins, month_ends = first_day(month), first_day(month + 1)
  end
  return month, month_ends * DAY_MS
end

-- Returns the account of the present day or month: a tenant's, or the namespace's if `tenant` is nil.
local function account_of(tenant, unit)
  local record, fields = tenant and tenant_record.get(tenant) or namespace_record.get(), FIELDS[unit]
  local known = accounts.cache_of(record)
  if known[unit] then return known[unit] end
  local number, ends_at = period_at(unit, current.now)
  if number > (record[unit] or number) then -- a new period; a clock that is set back resets nothing
    local names = fields.cost
    record[unit], record.turned_away, record.other_reserved = nil, nil, nil
    record[names.used], record[names.reserved], record[names.unconfirmed], record[names.spent_at] = nil, nil, nil, nil
    for _, sum in ipairs(SHARED_SUMS) do record[names[sum]] = nil end
  end
  local scope = (tenant and TENANT_SCOPES or NAMESPACE_SCOPES)[unit]
  local account = {
    scope = scope, name = tenant, record = record, fields = fields, limits = accounts.limits(scope, record, fields),
    line = key(tenant and 'budget-line:tenant' or 'budget-line:namespace', tenant),
    unit = unit, period = record[unit] or number, resets_at = ends_at,
  }
  known[unit] = account
  return account
end

function periods.of_holder(holder)
  local tenant = holder ~= '' and holder or nil
  return { day = account_of(tenant, 'day'), month = account_of(tenant, 'month') }
end

-- On a local stack, asks a worker to report a tenant's periods, or else the namespace's, to the workspace's ledger.
function periods.tell_ledger(tenant)
  if not current.stack then return end
  if tenant then call('SADD', key('shared-holders'), tenant) end
  signal('ledger')
end

-- Returns whether `time` lies in the account's present period.
function periods.includes(account, time)
  account.first_day = account.first_day or account.unit == 'day' and account.period or first_day(account.period)
  return time >= account.first_day * DAY_MS and time < account.resets_at
end

-- Returns the days and months that a tenant's work counts in, or with `only_limited` those of them that have a limit.
local function covering(tenant, only_limited)
  local known, kind = accounts.cache_of(tenant or ''), only_limited and 'limited' or 'all'
  if known[kind] then return known[kind] end
  local list = {}
  for _, unit in ipairs(tenant and UNITS or {}) do
    local account = account_of(tenant, unit)
    if account.limits.cost or not only_limited then list[#list + 1] = account end
  end
  for _, unit in ipairs(UNITS) do
    if not only_limited or accounts.has_setting(NAMESPACE_SCOPES[unit]) then
      list[#list + 1] = account_of(nil, unit)
    end
  end
  known[kind] = list
  return list
end

-- Appends the accounts of `covering` to `list`, and returns the list.
function periods.collect(list, tenant, only_limited)
  local found, size = covering(tenant, only_limited), #list
  for at = 1, #found do list[size + at] = found[at] end
  return list
end

-- Returns the spent period that blocks a tenant's work, if any. Of several, it returns the one that ends last.
function periods.spent(tenant)
  if not (tenant or current.config.maxCostPerDay or current.config.maxCostPerMonth) then return nil end
  local list, found = covering(tenant, true), nil
  for at = 1, #list do
    local account = list[at]
    if accounts.spent(account) and (not found or account.resets_at > found.resets_at) then found = account end
  end
  return found
end

-- Returns whether the tenant has a limit of its own, or any spend that is still stored.
local function has_record(tenant)
  local record = tenant_record.get(tenant)
  return record.spend_day or record.limit_day_cost or record.limit_month_cost
end

-- Sets a tenant's own limits. `limits` maps 'day' or 'month' to a limit, or to false to go back to the settings.
local function set_limits(tenant, limits)
  local record = tenant_record.get(tenant)
  for unit, limit in pairs(limits) do record[FIELDS[unit].cost.limit] = limit or nil end
  accounts.clear_cache()
  if has_record(tenant) then return end
  for field in pairs(RECORD) do record[field] = nil end
end

local function own_limits(tenant)
  local record, limits = tenant_record.get(tenant), {}
  for unit, fields in pairs(FIELDS) do
    limits[unit] = record[fields.cost.limit] and digits(record[fields.cost.limit])
  end
  return limits
end

function periods.describe(tenant)
  local view = {}
  for _, unit in ipairs(UNITS) do
    local account = account_of(tenant, unit)
    local unpriced_day = account.record.unpriced_day
    view[unit] = accounts.describe(account)
    view[unit].unpriced = unpriced_day and periods.includes(account, unpriced_day * DAY_MS) or nil
  end
  return view
end

-- Adds the tenant to the set `tenants` if it has settings or `has_account`, and otherwise removes it.
local function list_tenant(name, has_account)
  local tenant = shares.tenant(name)
  if has_account or tenant.weight or tenant.max_concurrent then
    call('ZADD', key('tenants'), 0, name)
  else
    call('ZREM', key('tenants'), name)
  end
end

-- Keeps a tenant's record, and its spend on the day of `time`, for DAYS_KEPT. Returns that day's DAY:TENANT.
local function keep(tenant, time)
  local day, record = periods.day_of(time), tenant_record.get(tenant)
  local id = digits(day) .. ':' .. tenant
  if not record.spend_day then list_tenant(tenant, true) end
  if record.spend_day ~= day then call('ZADD', key('spend-days'), day, id) end
  record.spend_day = math.max(record.spend_day or 0, day)
  return id
end

-- Brings a tenant's position among the spenders up to date. The first tenant of a period starts the list afresh.
function periods.rank(tenant)
  local namespace = namespace_record.get()
  for _, unit in ipairs(UNITS) do
    local account, ranked = account_of(tenant, unit), 'ranked_' .. unit
    local cost = accounts.get(account, 'cost', 'used')
    if cost > 0 and namespace[ranked] ~= account.period then
      namespace[ranked] = account.period
      call('UNLINK', key('spenders', unit))
    end
    if cost > 0 then db.buffer('ZADD', key('spenders', unit), digits(-cost), tenant) end
  end
end

-- Adds a bill (metering/budgets.lua) to the tenant's history, under the day on which its calls began.
function periods.record_spend(tenant, bill)
  local name, model = key('spend', keep(tenant, bill.time)), bill.model
  for _, amount in ipairs(accounts.AMOUNTS) do db.increment(name, amount .. '\t' .. model, bill.used[amount]) end
  db.increment(name, 'unconfirmed\t' .. model, bill.unconfirmed.cost)
  db.increment(name, 'calls\t' .. model, bill.calls)
  if bill.used.cost > 0 then periods.rank(tenant) end
  if current.stack then call('SADD', key('shared-holders'), tenant) end -- the ledger's next round is soon enough
  if bill.unpriced_tokens > 0 then tenant_record.get(tenant).unpriced_day = periods.day_of(current.now) end
end

-- Returns whether spend on a day still counts anywhere: in the tenant's history, or else in the namespace's month.
function periods.remembers(tenant, day)
  if tenant then return day > periods.day_of(current.now) - DAYS_KEPT end
  return periods.includes(account_of(nil, 'month'), day * DAY_MS)
end

-- Replaces unconfirmed amounts of a day by the cost `billed`, in those present periods that contain the day.
function periods.release(tenant, day, amounts, billed)
  for _, account in ipairs(covering(tenant)) do
    if periods.includes(account, day * DAY_MS) then
      accounts.release(account, amounts, billed)
      deferred.add('review_period', account.name or '')
      periods.tell_ledger(account.name)
    end
  end
end

-- Deletes some days of spend that are too old, and the record of a tenant that has nothing else. Returns whether there
-- may be more.
function periods.forget_old()
  local ids = db.due(key('spend-days'), periods.day_of(current.now) - DAYS_KEPT, 100)
  for _, id in ipairs(ids) do
    local day, tenant = id:match('^(%d+):(.*)$')
    local record = tenant_record.get(tenant)
    if record.spend_day == tonumber(day) then
      record.spend_day = nil
      for _, unit in ipairs(UNITS) do db.buffer('ZREM', key('spenders', unit), tenant) end
      list_tenant(tenant, has_record(tenant))
      if not has_record(tenant) then tenant_record.drop(tenant) end
      accounts.clear_cache()
    end
    call('UNLINK', key('spend', id))
    call('ZREM', key('spend-days'), id)
  end
  return ids[1] ~= nil
end

-- Reads the present day and month of a tenant, or of the namespace if no tenant is given.
--   in:      tenant?
--   reply:   {day, month}, each {spent, reserved, unconfirmed, limits, exhausted?, resets_at}
--   refuses: nothing
define('periods', READ, function(tenant)
  if tenant then check.id('tenant', tenant) end
  return periods.describe(tenant)
end)

-- === Work that waits for a period to turn, or for its limit to be raised ===
-- A task that no worker has claimed is set aside in a hold. A running task parks, and its model call asks again when
-- the task is signalled.

local TURNED_AWAY_WHEN_SPENT = 3
local ORDINARY_CALLS = 20 -- a tenant's call is oversized for the namespace if fewer than this many fit in its limit
-- The reviews are kept in the timer under this name, which no tenant can have, so that they can all be found.
local REVIEWS = '\tperiods'

-- Schedules a review of the holder's waiting work for the end of the account's period. Returns the holder.
local function review_when_it_turns(account)
  local holder = account.name or ''
  local period = account.unit .. '\t' .. holder
  if current.memo.period_awaited ~= period then
    deferred.schedule(account.resets_at, REVIEWS, 'period_turned', period)
  end
  current.memo.period_awaited = period
  return holder
end

-- Returns the holder whose spent day or month keeps a tenant's tasks from starting, if there is one.
function periods.spent_holder(tenant)
  local account = periods.spent(tenant)
  return account and review_when_it_turns(account)
end

-- Returns the owner of the line (metering/accounts.lua) in which calls wait for the account's period to turn.
function periods.line_until_turn(account)
  return { line = key('budget-line:turn', review_when_it_turns(account)), record = {} }
end

-- Notes the cost that a tenant's call has reserved, as the measure of an ordinary call.
function periods.note_grant(account, cost, tenant)
  local record = account.record
  if account.name then
    keep(account.name, current.now)
  elseif tenant ~= record.last_tenant then
    record.other_reserved, record.last_tenant = record.last_reserved, tenant
  end
  record.last_reserved, record.turned_away = cost, nil
end

-- Notes that a tenant's call of this cost did not fit, and marks the period as spent, so that no more tasks start only
-- to wait. An outlier does not mark the period: that is a call more than twice the size of the last one granted, unless
-- it is the third refusal in a row. One tenant must not close the namespace for the others. So where there are tenants,
-- the namespace's period is marked only by a call that is small beside both the limit and the other tenants' calls.
function periods.note_refusal(account, cost, tenant)
  local record, usual = account.record, account.record.last_reserved or cost
  if not account.name and (tenant or record.last_tenant or record.other_reserved) then
    usual = tenant == record.last_tenant and record.other_reserved or usual
    if cost <= math.min(2 * usual, account.limits.cost / ORDINARY_CALLS) then accounts.mark_spent(account, 'cost') end
    return
  end
  if account.name then keep(account.name, current.now) end
  record.turned_away = (record.turned_away or 0) + 1
  if cost <= 2 * usual or record.turned_away >= TURNED_AWAY_WHEN_SPENT then accounts.mark_spent(account, 'cost') end
end

-- Lets all the work that waits for a holder try again. Work that still has to wait schedules the next review itself.
function deferred.kinds.review_period(holder, after)
  current.memo.period_awaited = nil
  while not deferred.over_limit() do
    local waiting_call, rank = deferred.next_after(key('budget-line:turn', holder), after)
    if not waiting_call then return blocking.wake('tenant_budget', holder) end
    signal('task', accounts.task_of(waiting_call))
    after = rank
  end
  deferred.add('review_period', holder, after)
end

function deferred.kinds.period_turned(period)
  deferred.add('review_period', period:match('\t(.*)$'))
end

-- Reviews every holder that has waiting work, after the settings have changed.
function deferred.kinds.review_periods(_, cursor)
  local page = call('ZSCAN', key('timer', REVIEWS), digits(cursor or 0), 'COUNT', 100)
  for i = 1, #page[2], 2 do deferred.add('review_period', page[2][i]:match('[^\t]*$')) end
  if tonumber(page[1]) ~= 0 then deferred.add('review_periods', '', tonumber(page[1])) end
end

-- === Tenants ===

local TENANTS_A_CALL, MAX_WEIGHT, MAX_COST = 100, 1e6, 1e15

local function describe(name, models)
  local tenant, view = shares.tenant(name), periods.describe(name)
  view.name, view.weight, view.max_concurrent = name, tenant.weight or shares.DEFAULT_WEIGHT, tenant.max_concurrent
  view.own_limits, view.live_tasks, view.active, view.waiting = own_limits(name), index.count_live(name), 0, 0
  for _, model in ipairs(models) do
    local share = shares.get(pools.get(model), name)
    view.active, view.waiting = view.active + (share.running or 0), view.waiting + (share.waiting or 0)
  end
  return view
end

-- Changes those settings of a tenant that are given. False resets a setting to its default. The weight is in
-- thousandths.
--   in:      {tenant, weight?, max_concurrent?, cost_per_day?, cost_per_month?, over?}
--   reply:   true, or that of `check.stale` with the tenant
--   refuses: nothing
define_json('set_tenant', ACCEPTED, function(a)
  check.id('tenant', a.tenant)
  if a.weight then check.integer('weight', a.weight, 1, MAX_WEIGHT) end
  if a.max_concurrent then check.integer('max_concurrent', a.max_concurrent, 1, constants.MAX_ITEMS) end
  if a.cost_per_day then check.integer('cost_per_day', a.cost_per_day, 0, MAX_COST) end
  if a.cost_per_month then check.integer('cost_per_month', a.cost_per_month, 0, MAX_COST) end
  if a.over then
    local view = describe(a.tenant, pools.models())
    local fields = { view.weight, view.max_concurrent or 0, view.own_limits.day or '', view.own_limits.month or '' }
    local stale = check.stale(a.over, view, fields)
    if stale then return stale end
  end
  local tenant = shares.tenant(a.tenant)
  if a.weight ~= nil then tenant.weight = a.weight or nil end
  if a.max_concurrent ~= nil then tenant.max_concurrent = a.max_concurrent or nil end
  set_limits(a.tenant, { day = a.cost_per_day, month = a.cost_per_month })
  list_tenant(a.tenant, has_record(a.tenant))
  shares.refresh(a.tenant)
  deferred.add('review_period', a.tenant)
end)

-- Describes tenants: their settings, budgets and tasks. A name that has never been used has the defaults.
--   in:      {names}
--   reply:   for each, {name, weight, max_concurrent?, own_limits, day, month, live_tasks, active, waiting}
--   refuses: nothing
define_json('tenants', READ, function(a)
  check.list('names', a.names, TENANTS_A_CALL)
  local models, views = pools.models(), {}
  for i, name in ipairs(a.names) do
    check.id('tenant', name)
    views[i] = describe(name, models)
  end
  return views
end)

-- Returns the key of the spenders of the present day or month, or nil if nobody has spent in it yet.
local function spenders(unit)
  return namespace_record.get()['ranked_' .. unit] == period_at(unit, current.now) and key('spenders', unit) or nil
end

local function check_search(a)
  if a.after ~= nil then check.id('after', a.after) end
  if a.search ~= nil then check.id('search', a.search) end
  return a.search or ''
end

-- Lists the tenants' names that begin with `search` and follow `after`, which must begin so too: those that have
-- settings or spend, and separately those that have tasks. With a `unit`, also gives their positions as spenders.
--   in:      {search?, after?, unit?}
--   reply:   {listed, with_tasks, ranks}, with up to 100 names in each list
--   refuses: nothing
define_json('tenant_names', READ, function(a)
  local start, ranking, ranks = check_search(a), a.unit and spenders(a.unit), {}
  local from, to = a.after and '(' .. a.after or '[' .. start, '(' .. start .. '\255' -- no UTF-8 has that byte
  local listed = call('ZRANGEBYLEX', key('tenants'), from, to, 'LIMIT', 0, TENANTS_A_CALL)
  for _, name in ipairs(ranking and listed or {}) do ranks[name] = call('ZRANK', ranking, name) or nil end
  return { listed = listed, with_tasks = index.tenants(start, a.after, TENANTS_A_CALL), ranks = ranks }
end)

local SPENDERS_SEARCHED = 1000

-- Lists the spenders of a day or month that follow `after` and begin with `search`, the highest first.
--   in:      {unit, search?, after?}
--   reply:   {names, after?}, where `after` leads to the next page; or false if `after` has spent nothing
--   refuses: nothing
define_json('spenders', READ, function(a)
  local start, ranking, names = check_search(a), spenders(a.unit), {}
  local rank = not a.after and -1 or ranking and call('ZRANK', ranking, a.after)
  if not rank then return false end
  local size = a.search and SPENDERS_SEARCHED or TENANTS_A_CALL
  local page = ranking and call('ZRANGE', ranking, rank + 1, rank + size) or {}
  for _, name in ipairs(page) do
    if name:sub(1, #start) == start then names[#names + 1] = name end
    if #names == TENANTS_A_CALL then return { names = names, after = name } end
  end
  return { names = names, after = page[size] }
end)

-- Reads a tenant's spend on each of the last `days` days on which it spent anything.
--   in:      {tenant, days}
--   reply:   day -> SUM<tab>MODEL -> figure
--   refuses: nothing
define_json('daily_spend', READ, function(a)
  check.id('tenant', a.tenant)
  check.integer('days', a.days, 1, DAYS_KEPT)
  local today, found = periods.day_of(current.now), {}
  for day = today - a.days + 1, today do
    local sums = hash(key('spend', day .. ':' .. a.tenant))
    if next(sums) then found[tostring(day)] = sums end
  end
  return found
end)

return periods
