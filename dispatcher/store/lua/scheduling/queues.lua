-- The tasks that wait for a model's slots, and the cap on each parent.
--   waiters:MODEL            every waiter, by rank
--   queue:MODEL<tab>PARENT   one parent's waiters, by rank
--   parents:MODEL            parent -> how many of its background tasks hold a slot
-- A tenant's parent is TENANT<tab>ID. The sync lane waits as the parent with an empty id, which has no cap.
--
-- The next task is the first of the first parent of the first tenant (scheduling/shares.lua), so a hand-over is
-- O(log n) even when nearly every parent is at its cap.

local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local values = require('lib.values')
local tasks = require('model.tasks')
local pools = require('scheduling.pools')
local ranks = require('scheduling.ranks')
local shares = require('scheduling.shares')

local call, key, first, signal = db.call, db.key, db.first, db.signal
local plus, digits = values.plus, values.digits

local queues = {}

local PARENTS_A_STEP = 50

-- The parent that a task, or a new task's place, counts towards.
function queues.parent_of(task)
  if task.lane then return (task.tenant or '') .. '\t' end
  return (task.tenant and task.tenant .. '\t' or '') .. (task.owner or task.parent)
end

function queues.tenant_of(parent)
  return parent:match('^(.*)\t') or ''
end

-- What a call knows of one parent on one model. Its count of slots is written at the end of the call, if it changed.
local function parent_in(pool, name)
  local parent = pool.parents[name]
  if not parent then
    local is_sync = name:sub(-1) == '\t'
    local slots = not is_sync and tonumber(call('HGET', key('parents', pool.model), name)) or 0
    parent = {
      name = name, tenant = queues.tenant_of(name), queue = key('queue', pool.model .. '\t' .. name),
      cap = is_sync and math.huge or pool.limits.maxActivePerParent, slots = slots, stored_slots = slots,
    }
    pool.parents[name] = parent
  end
  return parent
end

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

-- Lists a parent as ready or not, after its slots have changed or its queue has grown by `change`.
local function file_parent(share, parent, change)
  local ready_parents, _, rank = shares.ready_parents(share), first(parent.queue)
  local ready, was_ready = rank and parent.slots < parent.cap
  if ready then
    was_ready = call('ZADD', ready_parents, digits(rank), parent.name) == 0
  else
    was_ready = call('ZREM', ready_parents, parent.name) == 1
  end
  if ready and was_ready then return end
  local size = rank and call('ZCARD', parent.queue) or 0
  share.behind_parent_cap = plus(share.behind_parent_cap, (ready and 0 or size) - (was_ready and 0 or size - change))
end

local function refile(pool, parent)
  local share = shares.open(pool, parent.tenant)
  file_parent(share, parent, 0)
  shares.file(pool, share)
end

-- Sets how many slots a parent holds, when an audit has found the count wrong.
function queues.correct_parent(pool, name, slots)
  local parent = parent_in(pool, name)
  parent.slots = slots or 0
  refile(pool, parent)
end

local function under_cap(pool, task)
  local parent = parent_in(pool, queues.parent_of(task))
  return parent.slots < parent.cap
end

local function can_start(pool, task)
  return pools.has_free_slot(pool, task.lane) and not shares.at_cap(pool, task.tenant) and under_cap(pool, task)
end

-- What a waiter waits for, as a `waiting_on`.
function queues.reason(task)
  local pool = pools.get(task.model)
  local halted = pools.halted(task.model)
  if halted == 'paused' or (halted and not task.lane) then return halted end
  if shares.at_cap(pool, task.tenant) then return 'tenant_cap' end
  return under_cap(pool, task) and 'model_full' or 'parent_cap'
end

-- reason -> how many of the model's waiters wait for it.
function queues.count_reasons(model)
  local state, halted = pools.get(model).state, pools.halted(model)
  if halted then return { [halted] = state.waiting } end
  return {
    parent_cap = state.parent_capped, tenant_cap = state.tenant_capped,
    model_full = plus(state.waiting, -(state.parent_capped or 0) - (state.tenant_capped or 0)),
  }
end

-- maxQueueDepth bounds the children of each running task, and apart from those each tenant's top-level tasks.
-- Returns how many wait in the queue that a new task would join, and the name that its `room` signal goes by.
function queues.depth(model, place)
  local pool = pools.get(model)
  if not ranks.is_child(place) then return shares.get(pool, place.tenant).depth or 0, (place.tenant or '') .. '\t' end
  local parent = parent_in(pool, queues.parent_of(place))
  return call('ZCARD', parent.queue), parent.name
end

function queues.can_start(model, place)
  return can_start(pools.get(model), place)
end

local function count_waiter(pool, share, rank, change)
  pool.state.waiting, share.waiting = plus(pool.state.waiting, change), plus(share.waiting, change)
  if ranks.is_new_request(rank) then share.depth = plus(share.depth, change) end
end

local function remove_waiter(pool, share, parent, id, rank)
  db.gather('ZREM', key('waiters', pool.model), id)
  call('ZREM', parent.queue, id)
  count_waiter(pool, share, rank, -1)
  pool.state.left = plus(pool.state.left, 1)
  signal('room', pool.model .. '\t' .. (ranks.is_new_request(rank) and parent.tenant .. '\t' or parent.name))
end

local function take_slot(pool, share, parent, task)
  shares.take_slot(pool, share, task)
  pools.add_holder(pool, task)
  task.at = nil
  if not task.lane then parent.slots = parent.slots + 1 end
end

-- The pool, the open share and the parent that a task belongs to.
local function place_of(task)
  local pool = pools.get(task.model)
  return pool, shares.open(pool, task.tenant), parent_in(pool, queues.parent_of(task))
end

function queues.add(task)
  local rank, pool, share, parent = ranks.of(task), place_of(task)
  if not pool.state.moved_at then pools.moved(task.model) end
  task.at = 'queue'
  db.gather('ZADD', key('waiters', task.model), digits(rank), task.id)
  call('ZADD', parent.queue, digits(rank), task.id)
  count_waiter(pool, share, rank, 1)
  file_parent(share, parent, 1)
  shares.file(pool, share)
end

-- For copies of a waiter, which stand right behind it (lifecycle/copying.lua).
function queues.add_copies(task, copies)
  local rank, count, scores, pool, share, parent = ranks.of(task), #copies.ids, {}, place_of(task)
  for at = 1, count do scores[at] = digits(rank + at) end
  db.add_all(key('waiters', task.model), scores, copies.ids)
  db.add_all(parent.queue, scores, copies.ids)
  count_waiter(pool, share, rank, count)
  file_parent(share, parent, count)
  shares.file(pool, share)
end

-- Gives the task a slot and returns true, or gives it a place in the queue.
function queues.enter(task)
  local pool = pools.get(task.model)
  local free = can_start(pool, task)
  if free and not pool.state.waiting then
    take_slot(pool, shares.open(pool, task.tenant), parent_in(pool, queues.parent_of(task)), task)
    return true
  end
  queues.add(task)
  if free then deferred.add('promote', task.model) end
  return false
end

-- Takes a waiter out of the queue: `to_slot`, or for good.
function queues.leave(task, to_slot)
  local pool, share, parent = place_of(task)
  remove_waiter(pool, share, parent, task.id, ranks.of(task))
  if to_slot then take_slot(pool, share, parent, task) end
  file_parent(share, parent, -1)
  shares.file(pool, share)
end

function queues.free_slot(task)
  if not task.slot then return end
  local pool, share, parent = place_of(task)
  shares.free_slot(pool, share, math.max(current.now - (task.slot_at or current.now), 0))
  pools.remove_holder(pool, task)
  if not task.lane then parent.slots = math.max(parent.slots - 1, 0) end
  if parent.slots + 1 >= parent.cap and share.waiting then file_parent(share, parent, 0) end
  shares.file(pool, share)
  deferred.add('promote', task.model)
end

-- After the settings change, the parents are filed under the new cap before any slot is handed out, so that the order
-- stays exact. Only a parent that holds a slot can be at a cap.
local function refile_some(pool)
  local state = pool.state
  local cursor = state.revision == current.config.revision and state.refile_cursor or '0'
  local page = call('HSCAN', key('parents', pool.model), cursor, 'COUNT', PARENTS_A_STEP)
  for i = 1, #page[2], 2 do refile(pool, parent_in(pool, page[2][i])) end
  state.revision, state.refile_cursor = current.config.revision, tostring(page[1]) ~= '0' and tostring(page[1]) or nil
end

-- The waiter that should get a free slot. False if there is none, and nil after a step of tidying: then ask again.
function queues.next_waiter(model)
  local pool = pools.get(model)
  if not pool.state.waiting then return false end
  if pool.state.revision ~= current.config.revision or pool.state.refile_cursor then return refile_some(pool) end
  local name = pools.has_free_slot(pool, true) and shares.next_parent(pool)
  if not name then return name end
  local parent = parent_in(pool, name)
  local id, rank = first(parent.queue)
  if not id then return refile(pool, parent) end
  if not pools.has_free_slot(pool, ranks.is_sync(rank)) then return false end
  local task = tasks.get(id)
  if task then return task end
  -- It was deleted by hand.
  local share = shares.open(pool, parent.tenant)
  remove_waiter(pool, share, parent, id, rank)
  file_parent(share, parent, -1)
  shares.file(pool, share)
end

return queues
