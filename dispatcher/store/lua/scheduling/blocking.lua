-- Blocked tasks: those that may not ask for a slot yet. They count towards neither maxQueueDepth nor waiterTtlMs.
-- `block` sets a task aside for a reason and a subject, and `wake` lets the tasks of that reason and subject try again.
--   blocked:REASON<tab>SUBJECT   those tasks, in the order that they will go on
--
--   reason          subject                           what the task waits for
--   dependency      each task in its `after`          that task to complete
--   session         the session                       its turn in the conversation
--   key             TENANT<tab>KEY                    the task that holds its key to end
--   member          the team                          any idle member, as it is on the team's board
--   team_cap        the team                          a seat
--   no_worker       the subagent                      a worker that can run it
--   tenant_budget   a tenant, or '' for all           a spent day or month to turn
--   provider_batch  its batch                         its turn after a line (lifecycle/provider_batches.lua)
--   provider_batch  none, while its line is open      the answer to its line
--   delay, retry    none: it waits in the timer       its time
--   sleep           none, likewise                    the end of its handler's `ctx.sleep`
--
-- A parked task that its worker has no room for is blocked too, under the reason that it was parked for: `children`,
-- `approval`, `paused` or `tenant_budget` (lifecycle/recovery.lua).
--
-- The reason is the task's `at`, and the `waiting_on` that users see. `no_worker` and `tenant_budget` are called
-- holds, and are counted, since `status` shows them and a full one turns new tasks away.
--   holds                      REASON<tab>SUBJECT -> how many tasks it has
--   holds:REASON<tab>SUBJECT   the same by tenant

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local tasks = require('model.tasks')
local trees = require('model.trees')
local pools = require('scheduling.pools')

local call, key, first, hash, signal, plus, digits = db.call, db.key, db.first, db.hash, db.signal, db.plus, db.digits
local refuse, quote = check.refuse, check.quote

local blocking = {}

local HOLDS = { no_worker = true, tenant_budget = true }

-- reason -> function(subject) that lets one blocked task go on, and returns false if none can. The modules in
-- lifecycle/ define them.
blocking.wakers = {}

local function name_of(reason, subject)
  return reason .. '\t' .. subject
end

local function add_to_hold(name, tenant, change)
  call('HINCRBY', key('holds', name), tenant or '', change)
  if call('HINCRBY', key('holds'), name, change) > 0 then return end
  call('HDEL', key('holds'), name)
  call('UNLINK', key('holds', name))
end

-- Blocks a task that is waiting nowhere else. Blocked tasks go on by rank, unless a `score` is given.
function blocking.block(task, reason, subject, score)
  local name = name_of(reason, subject)
  task.at, task.subject = reason, subject
  db.buffer('ZADD', key('blocked', name), digits(score or pools.rank(task)), task.id)
  if HOLDS[reason] then add_to_hold(name, task.tenant, 1) end
end

-- Returns the argument of a task's step in the timer. Redis orders equal scores by their text, so a leading sequence
-- number admits tasks that are due together in their order of submission.
local function sortable(task)
  return string.format('%015.0f ', task.seq) .. task.id
end

-- Blocks a task that is waiting nowhere else until `time`, when it is admitted again.
function blocking.block_until(task, reason, time)
  task.at, task.due_at = reason, time
  deferred.schedule(time, task.tenant or '', 'admit_due', sortable(task))
end

-- Takes a task out of wherever it is blocked. It stays listed under its dependencies until they or it end.
function blocking.unblock(task)
  if task.due_at then deferred.unschedule(task.tenant or '', 'admit_due', sortable(task)) end
  if task.subject then
    local name = name_of(task.at, task.subject)
    db.buffer('ZREM', key('blocked', name), task.id)
    if HOLDS[task.at] then add_to_hold(name, task.tenant, -1) end
    if HOLDS[task.at] and task.model then signal('room', task.model) end
  end
  task.at, task.subject, task.due_at = nil, nil, nil
end

-- Returns the first task that is blocked for a reason and a subject, and its score.
function blocking.first(reason, subject)
  local name = name_of(reason, subject)
  while true do
    local id, score = first(key('blocked', name))
    local task = id and tasks.get(id)
    if task or not id then return task, score end
    call('ZREM', key('blocked', name), id) -- it was deleted by hand
    if HOLDS[reason] then add_to_hold(name, nil, -1) end
  end
end

-- Returns the ids of the first `count` tasks that are blocked for a reason and a subject.
function blocking.list(reason, subject, count)
  return call('ZRANGE', key('blocked', name_of(reason, subject)), 0, count - 1)
end

function blocking.count(reason, subject)
  return call('ZCARD', key('blocked', name_of(reason, subject)))
end

-- Lets the tasks that are blocked for a reason and a subject try again, in order, at the end of this call.
function blocking.wake(reason, subject)
  deferred.add('wake', name_of(reason, subject))
end

function deferred.kinds.wake(name)
  local reason, subject = name:match('^([^\t]*)\t(.*)$')
  while blocking.wakers[reason](subject) do
    if deferred.over_limit() then return blocking.wake(reason, subject) end
  end
end

-- Returns how many of a tenant's tasks a hold has.
function blocking.count_held(reason, subject, tenant)
  return tonumber(call('HGET', key('holds', name_of(reason, subject)), tenant or '')) or 0
end

-- Returns subagent -> how many tasks wait for a worker that can run it.
function blocking.without_workers()
  local counts = {}
  for name, size in pairs(hash(key('holds'))) do
    local subagent = name:match('^no_worker\t(.*)$')
    if subagent then counts[subagent] = tonumber(size) end
  end
  return counts
end

-- === Dependencies ===

-- Returns the tasks that `ids` name, without duplicates, and whether any of them has yet to complete.
function blocking.find_dependencies(ids, position)
  local found, seen, blocked = {}, {}, false
  for _, id in ipairs(ids) do
    local dependency = tasks.need(id, position)
    if trees.has_live_ancestor(position, function(ancestor) return ancestor == dependency end) then
      refuse('INVALID', 'after names the live ancestor ' .. quote(id) .. ', which could be waiting for this task')
    end
    if not seen[id] then found[#found + 1] = dependency end
    seen[id], blocked = true, blocked or dependency.state ~= 'completed'
  end
  return found, blocked
end

function blocking.add_dependant(task, id)
  call('ZADD', key('blocked', name_of('dependency', id)), pools.rank(task), task.id)
end

function blocking.remove_dependant(task, id)
  call('ZREM', key('blocked', name_of('dependency', id)), task.id)
end

-- Makes the task wait for its dependencies. Each dependency is pinned, so that its result is kept while the task lives.
function blocking.add_dependencies(task, dependencies)
  local ids = {}
  for i, dependency in ipairs(dependencies) do
    ids[i], dependency.pins = dependency.id, plus(dependency.pins, 1)
    if dependency.state ~= 'completed' then
      task.blockers = plus(task.blockers, 1)
      blocking.add_dependant(task, dependency.id)
      if not tasks.live(dependency) then blocking.wake('dependency', dependency.id) end
    end
  end
  if ids[1] then task.after = cjson.encode(ids) end
end

-- Unpins an ended task's dependencies, and wakes the tasks that depend on it.
function blocking.drop_dependencies(task)
  if task.pins then blocking.wake('dependency', task.id) end
  if not task.after then return end
  for _, id in ipairs(cjson.decode(task.after)) do
    local dependency = tasks.get(id)
    -- An erased dependency's id can be used again.
    if dependency and dependency.created_at <= task.created_at then dependency.pins = plus(dependency.pins, -1) end
    if task.blockers then blocking.remove_dependant(task, id) end
  end
  task.blockers = nil
end

return blocking
