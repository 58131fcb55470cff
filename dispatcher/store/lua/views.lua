-- Looking inside. Each of these costs the same however many tasks wait.

local SCANNED_A_CALL = 300

local function describe_pool(model)
  local pool = pools.get(model)
  local limits, paused_until = pool.limits, records.get('pause', model).paused_until or 0
  return {
    model = model, active = pool.used, background = pool.background, waiting = call('ZCARD', key('waiters', model)),
    max_concurrent = limits.maxConcurrent, sync_reserved = limits.syncReservedSlots,
    max_queue_depth = limits.maxQueueDepth, max_active_per_parent = limits.maxActivePerParent,
    paused_ms = math.max(paused_until - now, 0),
  }
end

define('status', READ, function()
  local view = { namespace = ns, now = now, pools = {}, workers = {}, unclaimed = jobs.count() }
  view.sweeper, view.tasks = (records.get('pulse').sweeper_until or 0) > now, call('ZCARD', key('tasks'))
  local models = {}
  for _, model in ipairs(call('SMEMBERS', key('models'))) do models[model] = true end
  for _, route in pairs(config.routes) do
    if route.model then models[route.model] = true end
  end
  for model in pairs(models) do table.insert(view.pools, describe_pool(model)) end
  table.sort(view.pools, function(a, b) return a.model < b.model end)
  for _, id in ipairs(call('ZRANGEBYSCORE', key('workers'), now + 1, '+inf')) do
    local worker = cjson.decode(call('HGET', key('worker', id), 'about') or '{}')
    worker.id, worker.tasks = id, call('SCARD', key('held', id))
    table.insert(view.workers, worker)
  end
  return view
end)

-- Newest first: the tasks of `parent` (a request, or with `nested` a task), the live ones of `request`, or all.
-- The reply's `before` continues the list, which may have to go on past an empty page when a `state` is asked for.
define_json('list', READ, function(a)
  local index = a.request and key('live', a.request) or a.parent and trees.siblings(a) or key('tasks')
  local count = math.min(a.state and SCANNED_A_CALL or a.limit, SCANNED_A_CALL)
  local entries = call('ZREVRANGEBYSCORE', index, a.before and a.before - 1 or '+inf', '-inf', 'WITHSCORES', 'LIMIT', 0, count)
  local found = {}
  for i = 1, #entries, 2 do
    local task = (not a.state or call('HGET', key('task', entries[i]), 'state') == a.state) and tasks.get(entries[i])
    if task then found[#found + 1] = tasks.describe(task) end
  end
  return { tasks = found, before = #entries == 2 * count and tonumber(entries[#entries]) or nil }
end)

-- Those of up to a few hundred ids that exist.
define('describe', READ, function(...)
  local found = {}
  for _, id in ipairs({ ... }) do
    local task = tasks.get(id)
    if task then found[#found + 1] = tasks.describe(task) end
  end
  return found
end)

-- The ids at the head of a model's queue.
define('queue', READ, function(model, count)
  return call('ZRANGE', key('waiters', model), 0, count - 1)
end)

-- The requests that were active last, with their budgets.
define('requests', READ, function(count)
  local found = {}
  for i, request in ipairs(call('ZREVRANGE', key('requests'), 0, count - 1)) do found[i] = budgets.describe(request) end
  return found
end)
