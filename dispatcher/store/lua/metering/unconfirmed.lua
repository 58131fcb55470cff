-- Unconfirmed spend: remembers which accounts each amount counts in, so that an operator can release it from them all.
--   unconfirmed   DAY, MODEL, TENANT, REQUEST, SUBAGENT, SESSION and TASK, joined by tabs -> amounts (`accounts.pack`)
--   release:ID    the progress of one `release_unconfirmed`, kept for an hour so that a resend gets the same reply
--
-- A field of `unconfirmed` is a row. A name in it is empty if there is no such owner, or if its record is gone. Every
-- hour the rows are merged as their tasks and requests expire, down to one for each day, model and tenant.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local accounts = require('metering.accounts')
local periods = require('metering.periods')

local current, call, key, plus, digits = db.current, db.call, db.key, db.plus, db.digits
local refuse = check.refuse
local define_json, ACCEPTED = entry.define_json, entry.ACCEPTED

local unconfirmed = {}

local HOUR_MS, ROWS_A_PAGE, MAX_COST = 3600000, 40, 1e15
local NAMES = { 'day', 'model', 'tenant', 'request', 'subagent', 'session', 'task' }

-- === The rows ===

local function field_of(row)
  local names = {}
  for i, name in ipairs(NAMES) do names[i] = row[name] or '' end
  return table.concat(names, '\t')
end

local function add_to_row(row, amounts)
  local field = field_of(row)
  local total = accounts.unpack(call('HGET', key('unconfirmed'), field) or '0 0 0')
  accounts.add_up(total, amounts)
  call('HSET', key('unconfirmed'), field, accounts.pack(total))
end

-- Returns a page of rows, each with its names, its `field` and its `amounts`, and the next cursor. The cursor starts
-- and ends as 0.
local function page_of_rows(cursor)
  local page, rows = call('HSCAN', key('unconfirmed'), digits(cursor), 'COUNT', ROWS_A_PAGE), {}
  for at = 1, #page[2], 2 do
    local row, i = { field = page[2][at], amounts = accounts.unpack(page[2][at + 1]) }, 0
    for name in (row.field .. '\t'):gmatch('([^\t]*)\t') do
      i = i + 1
      row[NAMES[i]] = name ~= '' and name or nil
    end
    rows[#rows + 1] = row
  end
  return rows, tonumber(page[1])
end

local function merge_in_an_hour()
  deferred.schedule(current.now + HOUR_MS, '', 'merge_unconfirmed', '')
end

-- Notes the unconfirmed amounts of a task's call that began at `time`. The caller adds them to the shared accounts.
function unconfirmed.add(task, model, time, amounts)
  local row = { day = periods.day_of(time), model = model, tenant = task.tenant, request = task.request }
  -- A free server that reports no usage leaves unconfirmed tokens on every call. Those need no row for each task.
  if amounts.cost > 0 or accounts.has_setting('session') then
    row.subagent, row.session, row.task = task.subagent, sessions.id(task), task.id
    accounts.add(accounts.session(row.session), amounts, 'unconfirmed')
    task.unconfirmed_cost = plus(task.unconfirmed_cost, amounts.cost)
  end
  if call('EXISTS', key('unconfirmed')) == 0 then merge_in_an_hour() end
  add_to_row(row, amounts)
end

-- Takes out of a row the names whose records are gone.
local function forget_expired(row)
  if row.task and not tasks.get(row.task) then row.task = nil end
  if row.session and not (sessions.get(row.session) or tasks.get(row.session)) then row.session = nil end
  if row.request and not trees.request(row.request).calls then row.request, row.subagent = nil, nil end
end

-- Merges the rows whose owners have expired, and deletes those that count in nothing any more.
function deferred.kinds.merge_unconfirmed(_, cursor)
  local rows, next_cursor = page_of_rows(cursor or 0)
  for _, row in ipairs(rows) do
    forget_expired(row)
    local counts = row.request or (row.amounts.cost > 0 and periods.remembers(row.tenant, tonumber(row.day)))
    if not counts or field_of(row) ~= row.field then
      row.amounts = accounts.unpack(call('HGET', key('unconfirmed'), row.field)) -- another may have merged into it
      call('HDEL', key('unconfirmed'), row.field)
      if counts then add_to_row(row, row.amounts) end
    end
  end
  if next_cursor ~= 0 then
    deferred.add('merge_unconfirmed', '', next_cursor)
  elseif call('EXISTS', key('unconfirmed')) == 1 then
    merge_in_an_hour()
  end
end

-- === Releasing ===

local releases = db.declare_record('release', {
  stage = 'text', -- 'adding' while it adds up the matching rows, then 'releasing', then 'done'
  cursor = 'number',
  cost_left = 'number', -- of the matching rows that it has yet to release
  billed_left = 'number', -- what it has yet to charge for them
  input_tokens = 'number', -- these three are what it has released
  output_tokens = 'number',
  cost = 'number',
})
deferred.kinds.forget_release = releases.drop
deferred.may_run_late.forget_release, deferred.may_run_late.merge_unconfirmed = true, true

-- Replaces unconfirmed `cost` by `billed` in a hash of sums, if that hash is still kept.
local function release_in_hash(name, unconfirmed_field, cost_field, cost, billed)
  local stored = tonumber(call('HGET', name, unconfirmed_field))
  if not stored then return end
  call('HSET', name, unconfirmed_field, digits(math.max(stored - cost, 0)))
  call('HINCRBY', name, cost_field, digits(billed))
end

-- Deletes a row, and replaces its amounts by the cost `billed` everywhere that they count.
local function release_row(row, billed)
  call('HDEL', key('unconfirmed'), row.field)
  forget_expired(row)
  local amounts, cost, model = row.amounts, row.amounts.cost, row.model
  local task = row.task and tasks.get(row.task)
  if task then
    task.unconfirmed_cost = plus(task.unconfirmed_cost, -math.min(cost, task.unconfirmed_cost or 0))
    task.cost = plus(task.cost, billed)
  end
  if row.session then accounts.release(accounts.session(row.session), amounts, billed) end
  if row.request then
    accounts.release(accounts.request(row.request), amounts, billed)
    -- An idle request that has only its own limits left is in no list.
    if billed > 0 and call('EXISTS', key('usage', row.request)) == 1 then trees.list_by_cost(row.request) end
    for group, name in pairs({ model = model, subagent = row.subagent }) do
      local fields = group .. '\t%s\t'
      release_in_hash(key('usage', row.request),
        fields:format('unconfirmed_cost') .. name, fields:format('cost') .. name, cost, billed)
    end
  end
  periods.release(row.tenant, tonumber(row.day), amounts, billed)
  if row.tenant then
    if billed > 0 then periods.rank(row.tenant) end
    local history = key('spend', row.day .. ':' .. row.tenant)
    release_in_hash(history, 'unconfirmed\t' .. model, 'cost\t' .. model, cost, billed)
  end
  telemetry.count('released_cost', model, nil, cost)
  telemetry.count('cost', model, nil, billed)
end

-- Returns a row's part of what was billed, in proportion to its cost. The last row gets whatever rounding has left.
local function take_billed_part(release, cost)
  local billed, cost_left = release.billed_left, release.cost_left
  local part = cost >= cost_left and billed or math.floor(billed * (cost / cost_left))
  release.billed_left, release.cost_left = billed - part, math.max(cost_left - cost, 0)
  return part
end

local function run_page(release, a)
  local rows, cursor = page_of_rows(release.cursor)
  for _, row in ipairs(rows) do
    local matches = row.tenant == (a.tenant or row.tenant) and row.request == (a.parent or row.request)
      and row.model == (a.model or row.model)
    if matches and release.stage == 'adding' then
      release.cost_left = release.cost_left + row.amounts.cost
    elseif matches then
      release_row(row, take_billed_part(release, row.amounts.cost))
      accounts.add_up(release, row.amounts)
    end
  end
  release.cursor, current.work = cursor, current.work + #rows
  if cursor ~= 0 then return end
  if release.stage == 'adding' and a.billed > release.cost_left then
    releases.drop(a.id)
    refuse('INVALID', 'billed is ' .. accounts.format('cost', a.billed) .. ', and only '
      .. accounts.format('cost', release.cost_left) .. ' is unconfirmed there')
  end
  release.stage = release.stage == 'adding' and 'releasing' or 'done'
end

-- Frees the unconfirmed spend that matches every filter given, and charges `billed` in its place. Call it again with
-- the same `id` until it is done.
--   in:      {id, tenant?, parent?, model?, billed, over?}
--   reply:   {input_tokens, output_tokens, cost} that were released, or false if it is not done yet; or that of
--            `check.stale` with what is unconfirmed for the request, or else in the tenant's or the namespace's month
--   refuses: INVALID, if more is billed than is unconfirmed
define_json('release_unconfirmed', ACCEPTED, function(a)
  check.id('id', a.id)
  for _, name in ipairs({ 'tenant', 'parent' }) do
    if a[name] ~= nil then check.id(name, a[name]) end
  end
  if a.model ~= nil then check.text('model', a.model, math.huge) end
  check.integer('billed', a.billed, 0, MAX_COST)
  local release = releases.get(a.id)
  if a.over and (release.stage or 'adding') == 'adding' then
    local account = a.parent and accounts.request(a.parent) or periods.of_holder(a.tenant or '').month
    local held = accounts.describe(account).unconfirmed
    local stale = check.stale(a.over, held, { held.cost })
    if stale then return stale end
  end
  if not release.stage then
    release.stage, release.cursor, release.cost_left, release.billed_left = 'adding', 0, 0, a.billed
    release.input_tokens, release.output_tokens, release.cost = 0, 0, 0
    deferred.schedule(current.now + HOUR_MS, '', 'forget_release', a.id)
  end
  while release.stage ~= 'done' and not deferred.over_limit() do run_page(release, a) end
  if release.stage ~= 'done' then return false end
  return { input_tokens = release.input_tokens, output_tokens = release.output_tokens, cost = digits(release.cost) }
end)

return unconfirmed
