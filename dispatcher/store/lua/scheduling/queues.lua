-- The queue for a model's slots: its order, the cap on each parent, its depth, and how long a task may wait in it.
--   waiters:MODEL            every waiter, by rank
--   queue:MODEL<tab>PARENT   one parent's waiters, by rank
--   parents:MODEL            parent -> how many of its background tasks hold a slot
-- PARENT is the parent's id, or TENANT<tab>ID if it has a tenant. The sync lane waits as a parent with an empty id,
-- which has no cap.
--
-- To find the next task, take the first tenant (scheduling/shares.lua), its first ready parent, and that parent's first
-- waiter. A hand-over is therefore O(log n), even when nearly every parent is at its cap.
--
-- Under `auto`, a maxActivePerParent that nobody set is a soft cap. A parent that is past it stays ready, but ranks
-- behind every parent that has fewer slots. So no slot stays idle, and large requests share the slots evenly.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local shares = require('scheduling.shares')

local current, call, key, first, signal = db.current, db.call, db.key, db.first, db.signal
local plus, digits = db.plus, db.digits
local refuse, quote = check.refuse, check.quote
local define, READ, hooks = entry.define, entry.READ, entry.hooks

local queues = {}

local PARENTS_A_STEP, SLOTS_A_STEP = 50, 50

-- Returns the PARENT under which a task, or a new task's position, waits and counts its slots.
function queues.parent_of(task)
  if task.lane then return (task.tenant or '') .. '\t' end
  return (task.tenant and task.tenant .. '\t' or '') .. (task.owner or task.parent)
end

function queues.tenant_of(parent)
  return parent:match('^(.*)\t') or ''
end

-- Returns what this call knows of one parent on one model. Its count of slots is saved at the end of the call.
local function parent_in(pool, name)
  local parent = pool.parents[name]
  if not parent then
    local is_sync = name:sub(-1) == '\t'
    local slots = not is_sync and tonumber(call('HGET', key('parents', pool.model), name)) or 0
    parent = {
      name = name, tenant = queues.tenant_of(name), queue = key('queue', pool.model .. '\t' .. name),
      cap = math.huge, soft_cap = math.huge, slots = slots, stored_slots = slots,
    }
    if not is_sync then parent[pool.limits.softCap and 'soft_cap' or 'cap'] = pool.limits.maxActivePerParent end
    pool.parents[name] = parent
  end
  return parent
end

-- Writes the parents' counts of slots that have changed.
function queues.save()
  for model, pool in pairs(current.memo.pools) do
    for name, parent in pairs(pool.parents) do
      if parent.slots ~= parent.stored_slots and parent.slots > 0 then
        call('HSET', key('parents', model), name, digits(parent.slots))
      elseif parent.slots ~= parent.stored_slots then
        call('HDEL', key('parents', model), name)
      end
      parent.stored_slots = parent.slots
    end
  end
end
hooks.save_parent_counts = queues.save

-- Returns a parent's rank among the ready parents, given that of its first waiter, if it has one.
local function rank_of(parent, rank)
  return rank and parent.slots >= parent.soft_cap and pools.rank_past_cap(rank, parent.slots) or rank
end

-- Adds a parent to its tenant's ready parents or removes it, after its slots have changed or its queue has grown by
-- `change`. A parent is ready if it has a waiter and is under its cap. `rank` is from `rank_of`.
local function update_readiness(share, parent, change, rank)
  local ready, was_ready = rank and parent.slots < parent.cap
  if ready then
    was_ready = call('ZADD', shares.ready_parents(share), digits(rank), parent.name) == 0
  else
    was_ready = call('ZREM', shares.ready_parents(share), parent.name) == 1
  end
  if ready and was_ready then return end
  local waiters = change -- a parent that was capped and still is has that many more waiters behind its cap
  if ready or was_ready then
    local size = rank and call('ZCARD', parent.queue) or 0
    waiters = ready and change - size or size
  end
  share.behind_parent_cap = plus(share.behind_parent_cap, waiters)
end

-- Updates the parent's readiness and its tenant's turn, after a change to either.
local function refile(pool, share, parent, change)
  update_readiness(share, parent, change, rank_of(parent, (select(2, first(parent.queue)))))
  shares.reposition(pool, share)
end

-- Sets how many slots a parent holds, when an audit has found the count wrong.
function queues.correct_parent(pool, name, slots)
  local parent = parent_in(pool, name)
  parent.slots = slots or 0
  refile(pool, shares.open(pool, parent.tenant), parent, 0)
end

-- Returns how many tasks like this one, or at this position, the limits would let start now.
local function startable(pool, task)
  local free = pools.free_slots(pool, task.lane)
  if free <= 0 then return 0 end
  local parent = parent_in(pool, queues.parent_of(task))
  return math.max(math.min(free, parent.cap - parent.slots, shares.free_slots(pool, task.tenant)), 0)
end

-- Returns what a waiter waits for, as a `waiting_on`.
function queues.reason(task)
  local pool = pools.get(task.model)
  local halted = pools.halted(task.model)
  if halted == 'paused' or (halted and not task.lane) then return halted end
  if shares.free_slots(pool, task.tenant) <= 0 then return 'tenant_cap' end
  local parent = parent_in(pool, queues.parent_of(task))
  return parent.slots < parent.cap and 'model_full' or 'parent_cap'
end

-- Returns reason -> how many of the model's waiters wait for that reason.
function queues.count_reasons(model)
  local state, halted = pools.get(model).state, pools.halted(model)
  if halted then return { [halted] = state.waiting } end
  return {
    parent_cap = state.parent_capped, tenant_cap = state.tenant_capped,
    model_full = plus(state.waiting, -(state.parent_capped or 0) - (state.tenant_capped or 0)),
  }
end

-- Returns the depth of the queue that a new task would join, and the name of that queue's `room` signal. maxQueueDepth
-- applies separately to each running task's children, and to each tenant's top-level tasks.
local function depth_at(pool, position)
  if not trees.is_child(position) then
    return shares.get(pool, position.tenant).depth or 0, (position.tenant or '') .. '\t'
  end
  local parent = parent_in(pool, queues.parent_of(position))
  return call('ZCARD', parent.queue), parent.name
end

-- Counts waiters that have joined a tenant's queue, or if negative have left it. `of_depth` of them count towards its
-- maxQueueDepth.
local function count_waiters(pool, share, count, of_depth)
  pool.state.waiting, share.waiting = plus(pool.state.waiting, count), plus(share.waiting, count)
  if of_depth ~= 0 then share.depth = plus(share.depth, of_depth) end
end

-- Counts waiters that have left a parent's queue, and wakes the producers that wait for room there.
local function count_leavers(pool, share, parent, count, of_depth)
  count_waiters(pool, share, -count, -of_depth)
  pool.state.left = (pool.state.left or 0) + count
  if of_depth > 0 then signal('room', pool.model .. '\t' .. parent.tenant .. '\t') end
  if of_depth < count then signal('room', pool.model .. '\t' .. parent.name) end
end

local function take_slot(pool, share, parent, task, rank)
  shares.take_slot(pool, share, task, rank)
  pools.add_holder(pool, task)
  if not task.lane then parent.slots = parent.slots + 1 end
end

-- Returns the pool, the open share and the parent that a task belongs to.
local function open_queue(task)
  local pool = pools.get(task.model)
  return pool, shares.open(pool, task.tenant), parent_in(pool, queues.parent_of(task))
end

-- Adds tasks that share a spec to the queue, from the one at index `from` on.
function queues.add(list, from)
  local pool, share, parent = open_queue(list[1])
  local all, own, of_depth = db.buffer('ZADD', key('waiters', pool.model)), db.buffer('ZADD', parent.queue), 0
  local in_all, in_own = #all, #own
  for i = from, #list do
    local task = list[i]
    local rank = pools.rank(task)
    local score = digits(rank)
    in_all, in_own, task.at = in_all + 2, in_own + 2, 'queue'
    all[in_all - 1], all[in_all], own[in_own - 1], own[in_own] = score, task.id, score, task.id
    if pools.counts_towards_depth(rank) then of_depth = of_depth + 1 end
  end
  count_waiters(pool, share, #list - from + 1, of_depth)
  refile(pool, share, parent, #list - from + 1)
end

-- Gives slots to tasks that share a spec, as far as the limits allow, and adds the rest to the queue. Returns those
-- that got a slot. While there are waiters, everyone joins them, and `promote` decides who is next.
function queues.enter(list)
  local pool, share, parent = open_queue(list[1])
  local free, granted = startable(pool, list[1]), {}
  if not pool.state.moved_at then pools.note_progress(pool.model) end
  if pool.state.waiting and free > 0 then deferred.add('promote', pool.model) end
  for i = 1, pool.state.waiting and 0 or math.min(free, #list) do
    granted[i] = list[i]
    take_slot(pool, share, parent, list[i], rank_of(parent, pools.rank(list[i])))
  end
  if #granted < #list then queues.add(list, #granted + 1) end
  return granted
end

-- Takes a waiter out of the queue, with no slot.
function queues.leave(task)
  local pool, share, parent = open_queue(task)
  db.buffer('ZREM', key('waiters', pool.model), task.id)
  db.buffer('ZREM', parent.queue, task.id)
  count_leavers(pool, share, parent, 1, pools.counts_towards_depth(pools.rank(task)) and 1 or 0)
  refile(pool, share, parent, -1)
end

-- Returns whether the settings have changed, and some parent may still be filed under the earlier cap.
local function needs_recheck(pool)
  return pool.state.revision ~= current.config.revision or pool.state.refile_cursor
end

-- Frees the slots of those tasks that hold one. They share a spec.
function queues.free_slots(list)
  local holders = {}
  for i = 1, #list do
    if list[i].slot_at then holders[#holders + 1] = list[i] end
  end
  if not holders[1] then return end
  local pool, share, parent = open_queue(holders[1])
  local was_capped = parent.slots >= math.min(parent.cap, parent.soft_cap) or needs_recheck(pool)
  shares.give_back(pool, share, holders)
  pools.remove_holders(pool, holders)
  if not holders[1].lane then parent.slots = math.max(parent.slots - #holders, 0) end
  if was_capped and share.waiting then refile(pool, share, parent, 0) else shares.reposition(pool, share) end
  deferred.add('promote', pool.model)
end

-- === Handing out slots ===

-- Checks some parents against the cap of changed settings. All are checked before any slot is handed out, so that the
-- order stays exact. Only a parent that holds a slot can be at a cap, so only those are checked.
local function recheck_some_parents(pool)
  local state = pool.state
  local cursor = state.revision == current.config.revision and state.refile_cursor or '0'
  local page = call('HSCAN', key('parents', pool.model), cursor, 'COUNT', PARENTS_A_STEP)
  for i = 1, #page[2], 2 do
    local parent = parent_in(pool, page[2][i])
    refile(pool, shares.open(pool, parent.tenant), parent, 0)
  end
  state.revision, state.refile_cursor = current.config.revision, tostring(page[1]) ~= '0' and tostring(page[1]) or nil
end

-- Moves a cursor to the next waiter of its parent's queue, and reads `read_ahead` more if it must read. A cursor has
-- that waiter's `id` and `own_rank`, and the parent's `rank`. Past the end of the queue, all three are nil.
local function advance(cursor, read_ahead)
  local page = cursor.page
  if not (page and (page[cursor.at] or cursor.is_last_page)) then
    page = call('ZRANGE', cursor.parent.queue, digits(cursor.taken), digits(cursor.taken + read_ahead), 'WITHSCORES')
    cursor.page, cursor.at, cursor.is_last_page = page, 1, #page < 2 * read_ahead + 2
  end
  local at = cursor.at
  cursor.id, cursor.own_rank, cursor.at = page[at], page[at] and page[at + 1] + 0, at + 2
  cursor.rank = rank_of(cursor.parent, cursor.own_rank)
end

-- Returns a cursor for each of the first `count` ready parents, with only its `name` and `rank` filled in, and the
-- worst rank that no parent beyond those can beat.
local function ready_cursors(share, count)
  local ready, cursors = call('ZRANGE', shares.ready_parents(share), '0', digits(count - 1), 'WITHSCORES'), {}
  for i = 2, #ready, 2 do cursors[i / 2] = { name = ready[i - 1], rank = ready[i] + 0, taken = 0, of_depth = 0 } end
  return cursors, #cursors == count and cursors[count].rank or math.huge
end

-- Gives one tenant's waiters up to `most` slots, by merging its parents' queues, until the turn passes to its `rival`.
-- Returns as `hand_out` does.
local function take_turn(pool, share, rival, most, may_start)
  local cursors, horizon = ready_cursors(share, rival and math.min(most, 2) or most)
  local read_ahead = rival and 1 or math.ceil(most / #cursors)
  local for_background, granted, stopped, taken = pools.free_slots(pool), {}, {}, {}
  while #taken < most do
    local best, rank = nil, horizon
    for i = 1, #cursors do
      local cursor = cursors[i]
      if not cursor.is_capped and cursor.rank and cursor.rank <= rank then best, rank = cursor, cursor.rank end
    end
    local is_sync = pools.is_sync_rank(rank)
    if not best or (for_background <= 0 and not is_sync) then break end
    if rival and taken[1] and not shares.is_ahead(pool, share, rank, rival) then break end
    if not best.parent then
      best.parent = parent_in(pool, best.name)
      advance(best, read_ahead)
    else
      local task = tasks.get(best.id) -- nil if it was deleted by hand
      if task and may_start(task) then
        take_slot(pool, share, best.parent, task, rank)
        granted[#granted + 1], best.is_capped = task, best.parent.slots >= best.parent.cap
        if not is_sync then for_background = for_background - 1 end
      elseif task then
        stopped[#stopped + 1], task.at = task, nil
      end
      taken[#taken + 1], best.taken = best.id, best.taken + 1
      if pools.counts_towards_depth(best.own_rank) then best.of_depth = best.of_depth + 1 end
      advance(best, read_ahead + best.taken)
    end
  end

  local has_moved = false
  for _, cursor in ipairs(cursors) do
    if cursor.taken > 0 then
      call('ZREMRANGEBYRANK', cursor.parent.queue, '0', digits(cursor.taken - 1))
      count_leavers(pool, share, cursor.parent, cursor.taken, cursor.of_depth)
    end
    if cursor.parent then update_readiness(share, cursor.parent, -cursor.taken, cursor.rank) end
    has_moved = has_moved or cursor.parent ~= nil
  end
  db.buffer_list('ZREM', key('waiters', pool.model), taken)
  shares.reposition(pool, share)
  return has_moved and granted, stopped
end

-- Gives some free slots to the waiters that are next. A waiter for which `may_start(task)` is false leaves the queue
-- with no slot. Returns the list of those that got a slot, and the list of those others. Call it again until it returns
-- false: both lists may be empty after a step of housekeeping.
function queues.hand_out(model, may_start)
  local pool = pools.get(model)
  if not pool.state.waiting then return false end
  if needs_recheck(pool) then
    recheck_some_parents(pool)
    return {}, {}
  end
  local free = pools.free_slots(pool, true)
  if free <= 0 then return false end
  local share, tenant, rival = shares.next(pool)
  if not share then return share == nil and {}, {} end
  local most = math.min(free, SLOTS_A_STEP, shares.free_slots(pool, tenant))
  return take_turn(pool, share, rival, most, may_start)
end

-- Lists the first waiters of a model, by rank.
--   in:      model, count
--   reply:   the ids at the head of the model's queue
--   refuses: nothing
define('queue', READ, function(model, count)
  return call('ZRANGE', key('waiters', model), 0, count - 1)
end)

-- === A full queue ===

-- Returns how many tasks wait where a new task would, how many more the fleet would accept there, and the name of that
-- queue. While some could start at once, it counts only those.
local function measure(route, position)
  local limits = pools.limits(route.model)
  if workers.all_lack(route.id) then
    -- The task would go into a hold, which takes as many tasks as the slots and the queue together would.
    local held, name = blocking.count_held('no_worker', route.id, position.tenant), 'no_worker\t' .. route.id
    return held, limits.maxConcurrent + limits.maxQueueDepth - held, name .. '\t' .. (position.tenant or '')
  end
  local pool = pools.get(route.model)
  local free, depth, name = startable(pool, position), depth_at(pool, position)
  -- A batch fills at most half of a queue, so that other producers still find room.
  local most = position.batch and math.ceil(limits.maxQueueDepth / 2) or limits.maxQueueDepth
  return depth, free > 0 and free or most - depth, name
end

-- Returns whether a batch's blocked step should join its queue: the batch has no waiter there, or there is room.
function queues.has_room_for(step)
  local pool = pools.get(step.model)
  return call('EXISTS', parent_in(pool, queues.parent_of(step)).queue) == 0
    or depth_at(pool, step) < pool.limits.maxQueueDepth / 2
end

-- Returns how many background tasks can be accepted at a position, or refuses if one could neither start nor wait. The
-- refusal tells this package's client how to wait for room.
function queues.check_room(route, position)
  if position.accepted_before then return math.huge end -- a manual retry, whose work was accepted once already
  local depth, room, name = measure(route, position)
  if room <= 0 then
    -- Expire waiters first: those that no sweep has reached yet must not keep a new task out.
    deferred.take_turn(position.tenant or '')
    deferred.add('expire', route.model)
    deferred.run()
    depth, room, name = measure(route, position)
  end
  if room > 0 then return room end

  local model, config, pool = route.model, current.config, pools.get(route.model)
  local limit = pool.limits.maxQueueDepth
  if not position.batch then telemetry.count('refused', model, 'queue_full') end
  local why = 'the queue of ' .. model .. ' is full: ' .. depth .. ' waiting, and maxQueueDepth is ' .. digits(limit)
  if workers.all_lack(route.id) then why = why .. '; no live worker can run ' .. quote(route.id) end
  refuse('QUEUE_FULL', why, {
    model = model, depth = depth, limit = limit, retry_after = config.retryAfterMs,
    queue = not current.from_outside and {
      name = name, slot_free = pools.free_slots(pool) > 0 and shares.free_slots(pool, position.tenant) > 0,
      left = pool.state.left or 0, patient = trees.is_child(position) or pools.halted(model) ~= nil,
      max_delay = config.backpressureMaxDelayMs, max_retries = config.backpressureMaxRetries,
    } or nil,
  })
end

-- === How long a task may wait for its first start ===
-- The option waiter_ttl_ms and the setting syncAcquireTimeoutMs give a task a fixed deadline. The setting waiterTtlMs
-- counts only the time for which its queue is stuck. lifecycle/exits.lua ends the tasks that expire.

deferred.may_run_late.expire_task = true -- a caller that waits calls `expire`, and an expired task never starts

-- Starts the clock of a task that has never started, and may now ask for a slot.
function queues.start_expiry(task)
  local ttl_ms = task.ttl_ms or (task.lane and current.config.syncAcquireTimeoutMs)
  if not ttl_ms then
    if task.created_at ~= current.now then task.queued_at = current.now end
  elseif not task.expires_at and ttl_ms < constants.MAX_MS then
    task.expires_at = current.now + ttl_ms
    deferred.schedule(task.expires_at, task.tenant or '', 'expire_task', task.id)
  end
end

function queues.stop_expiry(task)
  if task.expires_at then deferred.unschedule(task.tenant or '', 'expire_task', task.id) end
  task.expires_at, task.queued_at = nil, nil
end

local function latest_progress()
  local latest = 0
  for _, model in ipairs(pools.models()) do latest = math.max(latest, pools.progress_at(model)) end
  return latest
end

-- Returns the time from which a subagent's queue on a model counts as stuck. That is now if the model is paused, is
-- down or has an open call. Otherwise it is the later of the last progress and when the workers came back.
function queues.stuck_since(model, subagent)
  local since = pools.progress_at(model)
  if since + current.config.waiterTtlMs > current.now then return since end -- the usual case needs no closer look
  if pools.halted(model) or call('EXISTS', key('reservations', model)) == 1 then return current.now end
  -- If the subagent's jobs are waiting for workers, progress on any model counts, since all models share the workers.
  if subagent and jobs.sizes()[subagent] then since = math.max(since, latest_progress()) end
  return math.max(since, workers.working_since())
end

-- Returns the earliest time at which the task could time out, if any. A sync task that has started has one too.
function queues.deadline(task)
  if task.lane and task.started_at and tasks.live(task) then
    return task.started_at + current.config.syncPromptTimeoutMs
  end
  local at = task.at
  if task.ttl_ms or task.lane or task.started_at or not task.model or (at ~= 'queue' and at ~= 'job') then
    return task.expires_at
  end
  if pools.halted(task.model) then return nil end
  local since, ttl_ms = task.queued_at or task.created_at, current.config.waiterTtlMs
  if since + ttl_ms <= current.now then since = math.max(since, queues.stuck_since(task.model, task.subagent)) end
  return math.max(since, pools.progress_at(task.model)) + ttl_ms
end

return queues
