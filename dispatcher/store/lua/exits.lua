-- The one way out. Completion, error, cancel, timeout, expiry and a lost worker all end in `exits.finish`.

-- Gives back everything that an ended task holds.
function exits.release(task)
  pools.free(task)
  budgets.close(task)
  mail.close(task)
  teams.free_seat(task)
  sessions.end_turn(task)
  signal('task', task.id)
end

-- Records the end and tells the parent. A task that a worker still runs keeps its slot until that worker lets go or
-- loses its lease: else the provider would see more calls than the limit.
function exits.finish(task, state, code, message)
  gates.withdraw(task)
  pools.stop_expiry(task)
  task.state, task.ended_at, task.waiting = state, now, nil
  task.error_code, task.error_message = code, message and clip(message, MAX_DESCRIPTION_BYTES)
  trees.close(task)
  gates.on_end(task)
  teams.on_end(task)
  notices.ended(task)
  retention.start(task)
  if state ~= 'completed' and task.has_children then chores.defer('cancel_children', task.id) end
  telemetry.event(state, task)
  telemetry.count('ended', task.model, state)
  if task.started_at then telemetry.observe('run_ms', task.model, now - task.started_at) end
  if task.token then
    signal('worker', task.worker)
    signal('task', task.id)
  else
    exits.release(task)
  end
end

local function expire(task)
  local waited = digits(now - task.created_at)
  exits.finish(task, 'timeout', 'waiter_timeout', 'it did not start on ' .. task.model .. ' within ' .. waited .. ' ms')
end

local function cancel_with_parent(task)
  exits.finish(task, 'cancelled', 'parent_ended', 'a task above it was stopped or failed')
end

local function cancel_with_request(task)
  exits.finish(task, 'cancelled', 'cancelled', 'its request was cancelled')
end

local function has_stopped_ancestor(task)
  local ancestor = trees.parent(task)
  while ancestor and (tasks.live(ancestor) or ancestor.state == 'completed') do ancestor = trees.parent(ancestor) end
  return ancestor ~= nil
end

-- Ends a task that a sweep or a chore is yet to reach, so that it never starts. True if it did.
function exits.end_if_doomed(task)
  if task.expires_at and task.expires_at <= now then
    expire(task)
  elseif task.seq <= (budgets.ledger(task.request).cancelled_upto or 0) then
    cancel_with_request(task)
  elseif has_stopped_ancestor(task) then
    cancel_with_parent(task)
  else
    return budgets.cancel_if_spent(task)
  end
  return true
end

function exits.expire_due()
  local ids = due(key('expiry'), now, 40)
  for _, id in ipairs(ids) do
    local task = tasks.get(id)
    if task and task.expires_at then expire(task) else call('ZREM', key('expiry'), id) end
  end
  return #ids
end

function chores.kinds.cancel_children(id)
  while not chores.tired() do
    local child_id = call('SPOP', key('open', id))
    if not child_id then return end
    local child = tasks.get(child_id)
    if tasks.live(child) then cancel_with_parent(child) else chores.defer('cancel_children', child_id) end
  end
  chores.defer('cancel_children', id)
end

function chores.kinds.cancel_request(request)
  while not chores.tired() do
    local id = due(key('live', request), budgets.ledger(request).cancelled_upto or 0, 1)[1]
    if not id then return end
    local task = tasks.get(id)
    if task then cancel_with_request(task) else call('ZREM', key('live', request), id) end
  end
  chores.defer('cancel_request', request)
end

-- An ended task stays as it is, but whatever still runs below it stops.
local function stop(id, code, message)
  local task = tasks.need(id)
  if tasks.live(task) then
    exits.finish(task, 'cancelled', code, message)
  elseif task.has_children then
    chores.defer('cancel_children', id)
  end
  return tasks.describe(task)
end

define('cancel', ACCEPTED, function(id)
  return stop(id, 'cancelled', 'it was cancelled')
end)

define('interrupt', ACCEPTED, function(id)
  return stop(id, 'interrupted', 'it was interrupted; a message wakes its session')
end)

-- Cancels what the request has now. It can be given new tasks afterwards. Replies with how many were live.
define('cancel_request', ACCEPTED, function(request)
  check.id('parent', request)
  local live = call('ZCARD', key('live', request))
  if live > 0 then
    budgets.ledger(request).cancelled_upto = next_number()
    chores.defer('cancel_request', request)
  end
  return live
end)

-- A worker's watchdog ends a task here, since the task's own code may never return.
define_json('time_out', ACCEPTED, function(a)
  local task = tasks.claimed(a.id, a.token)
  if tasks.live(task) then exits.finish(task, 'timeout', a.code, a.message) end
end)

-- When a task times out whatever it does: a waiter by its TTL, and a started sync task by syncPromptTimeoutMs.
function exits.deadline(task)
  if task.lane and task.started_at and tasks.live(task) then return task.started_at + config.syncPromptTimeoutMs end
  return task.expires_at
end

-- Ends some expired waiters, and says whether there may be more. A caller names the task that it waits for, since a
-- sync task has nobody else to end it once every worker is gone.
define('expire', ACCEPTED, function(id)
  local task = id and tasks.get(id)
  if task and task.started_at and (exits.deadline(task) or math.huge) <= now then
    local limit = digits(config.syncPromptTimeoutMs)
    exits.finish(task, 'timeout', 'sync_timeout', 'it did not finish within syncPromptTimeoutMs, ' .. limit .. ' ms')
  end
  return exits.expire_due() > 0
end)
