-- The accounts of a UTC day and month, for each tenant and for the namespace. Both periods of one holder share a
-- record, whose sums start again when a period turns.
--   budget:tenant:NAME, budget:namespace   that record
--   spend:DAY:TENANT                       a tenant's spend on one day, by model. DAY counts from 1970-01-01
--   spend-days                             DAY:TENANT of each of those, by DAY

local counters = require('lib.counters')
local current = require('lib.current')
local db = require('lib.db')
local records = require('lib.records')
local values = require('lib.values')
local tenants = require('model.tenants')
local accounts = require('metering.accounts')

local call, key, due, hash = db.call, db.key, db.due, db.hash
local digits = values.digits

local periods = {}

local DAY_MS, DAYS_KEPT = 86400000, 400
periods.DAYS_KEPT = DAYS_KEPT

local UNITS = { 'day', 'month' }
local TENANT_SCOPES = { day = 'tenant_day', month = 'tenant_month' }
local NAMESPACE_SCOPES = { day = 'namespace_day', month = 'namespace_month' }

local RECORD = {
  day = 'number', -- which day the sums `day_cost` are of; absent until one is written
  month = 'number',
  last_reserved = 'number', -- the cost that the latest call reserved
  turned_away = 'number', -- the calls since then that have had to wait for a period to turn
  spend_day = 'number', -- the latest day that is listed in `spend-days`
}
local tenant_record = records.declare('budget:tenant', RECORD)
local namespace_record = records.declare('budget:namespace', RECORD)
local FIELDS = {
  day = { cost = accounts.declare(RECORD, 'day_cost') },
  month = { cost = accounts.declare(RECORD, 'month_cost') },
}

-- The day on which a month begins. Months count from January 1970 too.
local function first_day(number)
  -- In years that begin in March, the leap day comes last, and five months always have 153 days.
  local year, place = 1970 + math.floor((number - 2) / 12), (number - 2) % 12
  local leap_days = math.floor(year / 4) - math.floor(year / 100) + math.floor(year / 400)
  return 365 * year + leap_days + math.floor((153 * place + 2) / 5) - 719468
end

local month, month_begins, month_ends = nil, 0, 0 -- the one last asked for, and its bounds in days

-- The number of the day or month that holds a time, and when it ends.
local function period_at(unit, time)
  local day = (time - time % DAY_MS) / DAY_MS
  if unit == 'day' then return day, (day + 1) * DAY_MS end
  if day < month_begins or day >= month_ends then
    month = math.floor(day / 30.436875) + 1 -- by the average month, and at most two too high
    while first_day(month) > day do month = month - 1 end
    month_begins, month_ends = first_day(month), first_day(month + 1)
  end
  return month, month_ends * DAY_MS
end

-- `tenant` is absent for the namespace's.
function periods.account(tenant, unit)
  local record, fields = tenant and tenant_record.get(tenant) or namespace_record.get(), FIELDS[unit]
  local known = accounts.known(record)
  if known[unit] then return known[unit] end
  local number, ends_at = period_at(unit, current.now)
  if number > (record[unit] or number) then -- never back, should the clock be
    local names = fields.cost
    record[unit], record.turned_away = nil, nil
    record[names.used], record[names.reserved], record[names.unconfirmed], record[names.spent_at] = nil, nil, nil, nil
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

-- Whether `time` lies in the account's present period.
function periods.includes(account, time)
  account.first_day = account.first_day or account.unit == 'day' and account.period or first_day(account.period)
  return time >= account.first_day * DAY_MS and time < account.resets_at
end

-- The periods that cover a tenant's work, or with `only_limited` those that have a limit.
local function covering(tenant, only_limited)
  local known, kind = accounts.known(tenant or ''), only_limited and 'limited' or 'all'
  if known[kind] then return known[kind] end
  local list = {}
  for _, unit in ipairs(tenant and UNITS or {}) do
    local account = periods.account(tenant, unit)
    if account.limits.cost or not only_limited then list[#list + 1] = account end
  end
  for _, unit in ipairs(UNITS) do
    if not only_limited or accounts.has_setting(NAMESPACE_SCOPES[unit]) then
      list[#list + 1] = periods.account(nil, unit)
    end
  end
  known[kind] = list
  return list
end

-- Adds those periods to `list`.
function periods.collect(list, tenant, only_limited)
  local found, size = covering(tenant, only_limited), #list
  for at = 1, #found do list[size + at] = found[at] end
  return list
end

-- Of the spent periods that cover a tenant's work, the one that ends last.
function periods.spent(tenant)
  if not (tenant or current.config.maxCostPerDay or current.config.maxCostPerMonth) then return nil end
  local list, found = covering(tenant, true), nil
  for at = 1, #list do
    local account = list[at]
    if accounts.spent(account) and (not found or account.resets_at > found.resets_at) then found = account end
  end
  return found
end

-- `limits` maps 'day' or 'month' to the tenant's own limit, or to false for the settings'.
function periods.set_limits(tenant, limits)
  local record = tenant_record.get(tenant)
  for unit, limit in pairs(limits) do record[FIELDS[unit].cost.limit] = limit or nil end
  accounts.forget()
  if periods.has_record(tenant) then return end
  for field in pairs(RECORD) do record[field] = nil end
end

function periods.own_limits(tenant)
  local record, limits = tenant_record.get(tenant), {}
  for unit, fields in pairs(FIELDS) do
    limits[unit] = record[fields.cost.limit] and digits(record[fields.cost.limit])
  end
  return limits
end

-- Whether the tenant has a limit of its own, or any spend that is still kept.
function periods.has_record(tenant)
  local record = tenant_record.get(tenant)
  return record.spend_day or record.limit_day_cost or record.limit_month_cost
end

function periods.describe(tenant)
  return {
    day = accounts.describe(periods.account(tenant, 'day')),
    month = accounts.describe(periods.account(tenant, 'month')),
  }
end

-- Keeps the tenant's record, and its history of the day that holds `time`, for DAYS_KEPT. Returns the history's id.
function periods.keep(tenant, time)
  local day, record = period_at('day', time), tenant_record.get(tenant)
  local id = digits(day) .. ':' .. tenant
  if not record.spend_day then tenants.list(tenant, true) end
  if record.spend_day ~= day then call('ZADD', key('spend-days'), day, id) end
  record.spend_day = math.max(record.spend_day or 0, day)
  return id
end

-- Adds a call that was reserved at `time` to the tenant's history.
function periods.record_spend(tenant, time, model, used, unconfirmed_cost)
  local name = key('spend', periods.keep(tenant, time))
  for _, amount in ipairs(accounts.AMOUNTS) do counters.add(name, amount .. '\t' .. model, used[amount] or 0) end
  counters.add(name, 'unconfirmed\t' .. model, unconfirmed_cost)
  counters.add(name, 'calls\t' .. model, 1)
end

-- day -> SUM<tab>MODEL -> figure, for those of the last `days` on which the tenant spent anything.
function periods.history(tenant, days)
  local today, found = period_at('day', current.now), {}
  for day = today - days + 1, today do
    local sums = hash(key('spend', day .. ':' .. tenant))
    if next(sums) then found[tostring(day)] = sums end
  end
  return found
end

-- Deletes some history that is too old, and the record of a tenant that has nothing else. True if there may be more.
function periods.forget_old()
  local ids = due(key('spend-days'), period_at('day', current.now) - DAYS_KEPT, 100)
  for _, id in ipairs(ids) do
    local day, tenant = id:match('^(%d+):(.*)$')
    local record = tenant_record.get(tenant)
    if record.spend_day == tonumber(day) then
      record.spend_day = nil
      tenants.list(tenant, periods.has_record(tenant))
      if not periods.has_record(tenant) then tenant_record.drop(tenant) end
      accounts.forget()
    end
    call('UNLINK', key('spend', id))
    call('ZREM', key('spend-days'), id)
  end
  return ids[1] ~= nil
end

return periods
