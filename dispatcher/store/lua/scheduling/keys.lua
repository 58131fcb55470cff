-- Keys: of a tenant's tasks with one key, one runs at a time. lifecycle/admission.lua has a task take its key.
--   key:TENANT<tab>KEY     who holds the key
--   keyed:TENANT<tab>KEY   the live tasks that have the key, whatever they wait for, by sequence number. A child's
--                          number is negated, so that a short search for a circle of waits finds the newest children
--   stopping:BATCH         the ended steps that a worker still runs, if their batch has a key
--
-- A task takes its key once its delay, its dependencies and its session's turn allow, and before a team's seat. It
-- keeps the key through retries, sleeps and lost workers, until it has ended and its worker has let go. A batch
-- keeps it until that is true of all its steps too.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local journal = require('model.journal')
local tasks = require('model.tasks')
local trees = require('model.trees')
local blocking = require('scheduling.blocking')

local call, key, digits = db.call, db.key, db.digits
local refuse, quote = check.refuse, check.quote

local keys = {}

local record = db.declare_record('key', {
  holder = 'text',
  replaced_below = 'number', -- the tasks with a lower sequence number are being cancelled
})

-- Returns the subject of a task's key: the name under which it is stored, and tasks are blocked on it.
function keys.subject(task)
  return (task.tenant or '') .. '\t' .. task.key
end

-- Returns the task that holds a key, if any.
function keys.holder(subject)
  local id = record.get(subject).holder
  return id and tasks.get(id)
end

-- Adds new tasks that share a spec to their key.
function keys.add(list)
  local keyed, sign = key('keyed', keys.subject(list[1])), list[1].nested and -1 or 1
  for _, task in ipairs(list) do db.buffer('ZADD', keyed, digits(sign * task.seq), task.id) end
end

-- Takes a task that has ended off its key's live tasks.
function keys.remove(task)
  db.buffer('ZREM', key('keyed', keys.subject(task)), task.id)
end

-- Gives the task its key if that is free. Returns whether the task holds it.
function keys.take(task)
  local subject = keys.subject(task)
  if not keys.holder(subject) then record.get(subject).holder = task.id end
  return keys.holder(subject) == task
end

-- Frees the key of an ended task, if it holds it. The next task takes it at once, so that no newcomer gets ahead.
function keys.release(task)
  local subject = keys.subject(task)
  local state = record.get(subject)
  if state.holder ~= task.id then return end
  if tasks.is_batch(task) and (task.open or call('EXISTS', key('stopping', task.id)) == 1) then return end
  state.holder = nil
  blocking.wakers.key(subject)
end

local function batch_with_key(step)
  local batch = trees.parent(step)
  return batch and batch.key and batch
end

-- Notes that a step has ended while a worker still runs it.
function keys.note_stopping(step)
  if batch_with_key(step) then call('SADD', key('stopping', step.parent), step.id) end
end

-- Notes that ended steps of one batch have no worker any more. The last to stop frees the key of an ended batch.
function keys.note_stopped(steps)
  local batch = batch_with_key(steps[1])
  if not batch then return end
  db.buffer_ids('SREM', key('stopping', batch.id), steps)
  if not (tasks.live(batch) or batch.token) then keys.release(batch) end
end

-- Returns the ids of up to `count` tasks that cannot start before this task has freed its key.
function keys.waiters_of(task, count)
  local subject = keys.subject(task)
  return keys.holder(subject) == task and call('ZRANGE', key('keyed', subject), 0, count - 1) or {}
end

-- Returns the first of a key's live tasks with a sequence number from `low` to `high`.
local function find(subject, low, high)
  for _, range in ipairs({ { low, high }, { -high, -low } }) do
    while true do
      local id = call('ZRANGEBYSCORE', key('keyed', subject), digits(range[1]), digits(range[2]), 'LIMIT', 0, 1)[1]
      if not id then break end
      if tasks.get(id) then return tasks.get(id) end
      call('ZREM', key('keyed', subject), id) -- it was deleted by hand
    end
  end
end

-- Refuses a new task at `position` that asks for the key of a task above it.
function keys.check_ancestors(name, position)
  if trees.has_live_ancestor(position, function(ancestor) return ancestor.key == name end) then
    refuse('INVALID', 'key ' .. quote(name) .. ' is that of a live ancestor, which could be waiting for this task')
  end
end

-- === on_conflict: replace ===

-- Cancels every earlier task that has this task's key, in a deferred step.
function keys.replace_with(task)
  local subject = keys.subject(task)
  if not find(subject, 0, task.seq - 1) then return end
  record.get(subject).replaced_below = task.seq
  deferred.add('cancel_replaced', subject)
end

function keys.is_replaced(task)
  return task.seq < (record.get(keys.subject(task)).replaced_below or 0)
end

-- Returns the next task to cancel since it was replaced, or nil once there is none.
function keys.next_replaced(subject)
  local state = record.get(subject)
  local task = state.replaced_below and find(subject, 0, state.replaced_below - 1)
  if not task then state.replaced_below = nil end
  return task
end

-- === on_conflict: join ===
-- A submission that joins stores no task, so the task that it joined is remembered under its id. The same submission
-- then gives the same task, even after that has ended.

-- Returns the task that an earlier submission with this id has joined.
local function joined_before(subject, id, caller)
  local found = journal.recall(caller, 'join\t' .. id)
  local task = found and tasks.get(found)
  if not (task and task.key and keys.subject(task) == subject) then return nil end
  -- If the caller is a manual retry, and the task had failed before it began, the caller must redo that work.
  return not (caller and task.error_code and task.ended_at <= caller.created_at) and task or nil
end

-- Returns the task that the submission `id` joins, or nil if the key has no live task. `caller` is the running task
-- that submits, if one does.
function keys.join(subject, id, caller)
  local task = id and joined_before(subject, id, caller)
  if task then return task end
  task = keys.holder(subject)
  if not tasks.live(task) or keys.is_replaced(task) then
    task = find(subject, record.get(subject).replaced_below or 0, 2 ^ 53)
  end
  if task and id then journal.remember(caller, 'join\t' .. id, task.id) end
  return task
end

return keys
