-- The overviews of the whole fleet: `status`, and `glance` and `waiters` for the live page. None costs more when more
-- tasks wait.

local check = require('lib.check')
local db = require('lib.db')
local entry = require('lib.entry')
local index = require('model.index')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local replies = require('scheduling.replies')
local shares = require('scheduling.shares')
local budgets = require('metering.budgets')
local overruns = require('metering.overruns')
local periods = require('metering.periods')
local providers = require('metering.providers')
local provider_batches = require('lifecycle.provider_batches')

local current, call, key = db.current, db.call, db.key
local clip = check.clip
local define, READ = entry.define, entry.READ

local function describe_pool(model)
  local pool = pools.get(model)
  local limits, paused_ms, outage = pool.limits, providers.describe(model)
  local saved = call('HMGET', key('metrics'), 'cache_saved\t' .. model .. '\t', 'tier_saved\t' .. model .. '\t')
  return {
    model = model, active = pool.used, background = pool.background, waiting = call('ZCARD', key('waiters', model)),
    max_concurrent = limits.maxConcurrent, sync_reserved = limits.syncReservedSlots,
    auto = limits.auto, soft_parent_cap = limits.softCap,
    open_calls = call('HLEN', key('reservations', model)),
    max_queue_depth = limits.maxQueueDepth, max_active_per_parent = limits.maxActivePerParent,
    waiting_on = queues.count_reasons(model), paused = pools.is_paused(model), paused_ms = paused_ms, outage = outage,
    overrun = overruns.describe(providers.get(model)), failing = providers.count_failing(model),
    saved = { cache_saved = saved[1] or 0, tier_saved = saved[2] or 0 },
  }
end

-- Lists the subagents that none of the live workers can run. A built-in subagent counts only while it has waiting
-- tasks.
local function unserved()
  local names, found = {}, {}
  for _, route in pairs(current.config.routes) do
    if route.id and route.id:sub(1, 1) ~= '@' then names[route.id] = 0 end
  end
  for subagent, count in pairs(blocking.without_workers()) do names[subagent] = count end
  for name, waiting in pairs(names) do
    if workers.all_lack(name) then
      found[#found + 1] = { subagent = name, waiting = waiting, reason = workers.why_lacking(name) }
    end
  end
  table.sort(found, function(a, b) return a.subagent < b.subagent end)
  return found
end

local function pick(view, fields)
  local picked = {}
  for field in fields:gmatch('%S+') do picked[field] = view[field] end
  return picked
end

-- Cuts a status down to the fields that other clients get, which are the same in every release.
local function stable_status(view)
  for i, pool in ipairs(view.pools) do
    view.pools[i] = pick(pool, [[
      model active background waiting max_concurrent sync_reserved max_queue_depth max_active_per_parent paused_ms
    ]])
  end
  for i, worker in ipairs(view.workers) do view.workers[i] = pick(worker, 'id tasks host pid max_jobs tools') end
  return pick(view, 'namespace now pools workers unclaimed sweeper sweepers tasks')
end

-- Describes the fleet: its pools, workers and sweepers, and the namespace's budgets.
--   in:      nothing
--   reply:   {namespace, now, pools, workers, unclaimed, sweeper, sweepers, tasks, unserved, provider_batches, day,
--            month}
--   refuses: nothing
define('status', READ, function()
  local view = { namespace = current.ns, now = current.now, pools = {}, workers = {}, unclaimed = jobs.count() }
  view.sweepers, view.tasks = workers.sweeper_hosts(), index.count_stored()
  for unit, period in pairs(periods.describe()) do view[unit] = period end
  view.sweeper = view.sweepers[1] ~= nil
  local models = {}
  for _, model in ipairs(pools.models()) do models[model] = true end
  for _, route in pairs(current.config.routes) do
    if route.model then models[route.model] = true end
  end
  for model in pairs(models) do table.insert(view.pools, describe_pool(model)) end
  table.sort(view.pools, function(a, b) return a.model < b.model end)
  for _, id in ipairs(workers.live_ids()) do
    local worker = cjson.decode(call('HGET', key('worker', id), 'about') or '{}')
    worker.id, worker.tasks = id, call('SCARD', key('held', id))
    table.insert(view.workers, worker)
  end
  view.unserved, view.provider_batches = unserved(), provider_batches.list()
  return current.from_outside and stable_status(view) or view
end)

-- How many tasks of each kind the live page shows, whatever the size of the fleet or of its backlog.
local SHOWN = {
  working = 120, of_queue = 8, queued = 48, requests = 12, of_request = 4, newest = 12, ended = 12, failed = 5,
}
local EVENTS_READ, TEXT_BYTES = 100, 200

-- Adds tasks to `view`, each once and with its ancestors, until `quota` is used up. Returns what is left of the quota.
local function show(view, ids, quota)
  for _, id in ipairs(ids) do
    local task = quota > 0 and not view.seen[id] and tasks.get(id)
    if task then quota = quota - 1 end
    while task and not view.seen[task.id] do
      local short = replies.task(task)
      short.description = short.description and clip(short.description, TEXT_BYTES)
      short.error_message = short.error_message and clip(short.error_message, TEXT_BYTES)
      table.insert(view.tasks, short)
      view.seen[task.id], view.requests[task.request] = true, true
      task = trees.parent(task)
    end
  end
  return quota
end

-- Adds some tasks of a set. It uses SSCAN, whose first page, unlike SRANDMEMBER, changes little from second to second.
local function show_some(view, set, quota)
  return quota > 0 and show(view, call('SSCAN', set, 0, 'COUNT', quota)[2], quota) or 0
end

local function newest(filter, count)
  local ids = {}
  for i, each in ipairs(index.newest((index.groups(filter)), count)) do ids[i] = each.id end
  return ids
end

local function ended_lately()
  local ids = {}
  for _, each in ipairs(call('XREVRANGE', key('events'), '+', '-', 'COUNT', EVENTS_READ)) do
    local kind, first_of_entry = each[2][2], #ids + 1
    if #ids >= SHOWN.ended then break end
    if kind == 'completed' or kind == 'error' or kind == 'cancelled' or kind == 'timeout' then
      for id in each[2][4]:gmatch('[^\t]+') do table.insert(ids, first_of_entry, id) end
    end
  end
  return ids
end

-- Samples the tasks and requests for the live page.
--   in:      nothing
--   reply:   {tasks, requests, live_requests, approvals}, where the last two count those of the whole fleet
--   refuses: nothing
define('glance', READ, function()
  local view, models = { tasks = {}, seen = {}, requests = {} }, pools.models()
  local working, queued = SHOWN.working, SHOWN.queued
  table.sort(models)
  for i, model in ipairs(models) do
    local share = math.ceil(working / (#models - i + 1))
    working = working - share + show_some(view, key('slots', model), share)
    queued = show(view, call('ZRANGE', key('waiters', model), 0, SHOWN.of_queue - 1), queued)
  end
  -- Parked tasks and batches hold no slot.
  for _, worker in ipairs(call('ZRANGE', key('workers'), 0, SHOWN.working - 1)) do
    working = show_some(view, key('held', worker), working)
  end
  -- A blocked task is found only through its request.
  for _, request in ipairs(call('ZREVRANGE', key('requests'), 0, SHOWN.requests - 1)) do
    view.requests[request] = true
    show(view, newest({ request = request, state = 'live' }, SHOWN.of_request), SHOWN.of_request)
    show(view, newest({ parent = request }, 2), 2)
  end
  show(view, newest({}, SHOWN.newest), SHOWN.newest)
  show(view, ended_lately(), SHOWN.ended)
  show(view, newest({ state = 'failed' }, SHOWN.failed), SHOWN.failed)
  local shown = {}
  for request in pairs(view.requests) do shown[#shown + 1] = budgets.describe(request) end
  return {
    tasks = view.tasks, requests = shown, live_requests = index.count_live_requests(),
    approvals = call('ZCARD', key('asking')),
  }
end)

-- === The tasks behind a count of `status` ===

local MOST_WAITERS = 100
local SLOT_REASONS = { model_full = true, parent_cap = true, tenant_cap = true }

-- Returns the parents that may have waiters for one of SLOT_REASONS. Only one that holds a slot can be at its cap, and
-- the same goes for a tenant.
local function parents_waiting_for(reason, pool)
  local parents = reason ~= 'model_full' and call('HKEYS', key('parents', pool.model)) or {}
  local tenants = reason == 'model_full' and shares.in_rotation(pool, MOST_WAITERS) or {}
  if reason == 'tenant_cap' then
    for i, parent in ipairs(parents) do tenants[i] = queues.tenant_of(parent) end
    for _, id in ipairs(call('SMEMBERS', key('sync-slots', pool.model))) do
      tenants[#tenants + 1] = tasks.record.get(id).tenant
    end
  end
  local seen, enough = {}, #parents + MOST_WAITERS
  for _, tenant in ipairs(tenants) do
    local is_new = #parents < enough and not seen[tenant]
    if is_new and (shares.free_slots(pool, tenant) <= 0) == (reason == 'tenant_cap') then
      local ready = call('ZRANGE', shares.ready_parents(shares.get(pool, tenant)), 0, MOST_WAITERS - 1)
      for _, parent in ipairs(ready) do parents[#parents + 1] = parent end
    end
    seen[tenant] = true
  end
  return parents
end

-- Lists up to 100 of the tasks that wait for a reason, which may be one that the index does not know. With no reason,
-- it lists the model's queue.
--   in:      {reason?, model?}
--   reply:   the tasks
--   refuses: nothing
entry.define_json('waiters', READ, function(a)
  local ids, seen, reason, model = {}, {}, a.reason, a.model
  if model ~= nil then check.id('model', model) end
  local function take(queue, only_if_first_matches)
    local page = #ids < MOST_WAITERS and not seen[queue] and call('ZRANGE', queue, 0, MOST_WAITERS - #ids - 1) or {}
    local head = only_if_first_matches and page[1] and tasks.get(page[1])
    seen[queue] = true
    if head and queues.reason(head) ~= reason then return end
    for _, id in ipairs(page) do ids[#ids + 1] = id end
  end

  if reason then ids = newest({ waiting_on = reason, model = model }, MOST_WAITERS) end
  if model and (not reason or reason == pools.halted(model)) then
    take(key('waiters', model))
  elseif model and SLOT_REASONS[reason] then
    for _, parent in ipairs(parents_waiting_for(reason, pools.get(model))) do
      take(key('queue', model .. '\t' .. parent), true)
    end
  elseif not model and reason == (workers.alive() == 0 and 'no_worker' or 'worker') then
    for line in pairs(jobs.lines()) do take(key('jobs', line)) end
  end
  local found = {}
  for _, id in ipairs(ids) do
    local task = tasks.get(id)
    found[#found + 1] = task and replies.task(task)
  end
  return found
end)
