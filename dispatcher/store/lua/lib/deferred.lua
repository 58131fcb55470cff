-- Deferred steps: follow-up work, such as filling free slots or cancelling a tree.
--   deferred     the steps that calls had no time for, each as KIND<tab>ARGUMENT<tab>CURSOR
--   timer:TENANT the tenant's steps that wait for a time, each as KIND<tab>ARGUMENT, by that time
--   due          the tenants that have such steps, by when their next turn is
--
-- A step runs at the end of the call that added it, until that call has done WORK_A_CALL. The rest is
-- stored for `run_deferred`. So no call blocks the server, nothing recurses, and a lower module can ask for work that
-- only `lifecycle` may do.

local db = require('lib.db')
local entry = require('lib.entry')

local current, call, key, first, signal, digits = db.current, db.call, db.key, db.first, db.signal, db.digits
local define, ACCEPTED, hooks = entry.define, entry.ACCEPTED, entry.hooks

local deferred = {}

local WORK_A_CALL = 1000 -- in commands, roughly

-- The code of each kind of step, as kind -> function(argument, cursor). Modules add theirs as `deferred.kinds.NAME`. A
-- step that reaches the limit before it is done adds itself again.
deferred.kinds = {}

-- Returns whether this call has done as much work as one call should. A caller that keeps its own count gives `work`.
function deferred.over_limit(work)
  return (work or current.work) > WORK_A_CALL
end

-- Resets the count of work, so that the next step gets a full allowance. Returns the work that had been done.
function deferred.reset_limit()
  local work = current.work
  current.work = 0
  return work
end

-- Adds a step to run at the end of this call, unless the same step is waiting already.
function deferred.add(kind, argument, cursor)
  local memo, step = current.memo, kind .. '\t' .. argument .. '\t' .. (cursor and digits(cursor) or '')
  if not memo.is_deferred[step] then
    memo.is_deferred[step] = true
    memo.deferred[#memo.deferred + 1] = step
  end
end

-- Returns the member of a sorted set that follows a step's cursor, and its score, which is the next cursor.
function deferred.next_after(zset, cursor)
  local found = call('ZRANGEBYSCORE', zset, digits((cursor or 0) + 1), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
  return found[1], found[1] and tonumber(found[2])
end

-- Runs the steps that this call has added, as far as the limit allows.
function deferred.run()
  local memo = current.memo
  while memo.deferred[1] and not deferred.over_limit() do
    local step = table.remove(memo.deferred, 1)
    memo.is_deferred[step] = nil
    local kind, argument, cursor = step:match('^([^\t]*)\t(.*)\t([^\t]*)$')
    entry.isolate(deferred.kinds[kind], argument, tonumber(cursor))
  end
end

-- Runs the call's steps, and stores those that are left. A signal then tells the fleet to go on with them.
function hooks.finish_deferred()
  if not current.outdated then deferred.run() end
  local memo = current.memo
  for _, step in ipairs(memo.deferred) do call('SADD', key('deferred'), step) end
  if memo.deferred[1] and not memo.caller_continues then signal('fleet') end
end

-- Runs some of the steps that earlier calls have stored.
--   in:      nothing
--   reply:   whether more remain
--   refuses: nothing
define('run_deferred', ACCEPTED, function()
  local memo = current.memo
  memo.caller_continues = true
  repeat
    local step = call('SPOP', key('deferred'))
    memo.deferred[#memo.deferred + 1] = step or nil
    deferred.run()
  until not step or deferred.over_limit()
  return memo.deferred[1] ~= nil or call('EXISTS', key('deferred')) == 1
end)

-- === The timer: steps that wait for a time ===
-- A delayed task starts this way, a failed one gets its next attempt, a deadline passes, and a budget's day or month
-- turns. Each tenant's steps are kept apart, and tenants that are due take turns, so one tenant's 50,000 tasks at
-- midnight do not delay another's. Steps of no tenant are under the name ''.

local STEPS_A_TURN = 20

-- kind -> true, for the kinds of step that may run late. Scheduling one wakes no worker, and the next sweep runs it.
deferred.may_run_late = {}

-- Sets the tenant's next turn. A tenant whose steps are overdue goes behind the others that are due.
local function set_turn(tenant)
  local _, time = first(key('timer', tenant))
  if time then call('ZADD', key('due'), math.max(time, current.now), tenant) else call('ZREM', key('due'), tenant) end
end

-- Schedules a step for `time`. Scheduling the same step again moves it.
function deferred.schedule(time, tenant, kind, argument)
  local steps, step = key('timer', tenant), kind .. '\t' .. argument
  call('ZADD', steps, time, step)
  if first(steps) == step then set_turn(tenant) end
  if deferred.may_run_late[kind] then return end
  -- The workers will wake in time if they have been told of an earlier step.
  local earliest = first(key('timer', (first(key('due'))))) or step
  if earliest == step or deferred.may_run_late[earliest:match('^[^\t]*')] then signal('due') end
end

function deferred.unschedule(tenant, kind, argument)
  if call('ZREM', key('timer', tenant), kind .. '\t' .. argument) == 1 then set_turn(tenant) end
end

-- Runs a few of the tenant's steps whose time has come.
function deferred.take_turn(tenant)
  local steps = key('timer', tenant)
  for _ = 1, STEPS_A_TURN do
    local step, time = first(steps)
    if not step or time > current.now or deferred.over_limit() then break end
    call('ZREM', steps, step)
    deferred.add(step:match('^([^\t]*)\t(.*)$'))
    deferred.run()
  end
  set_turn(tenant)
end

-- Runs some of the steps whose time has come. Returns the milliseconds until more is due, or false if nothing waits.
function deferred.run_due()
  while not deferred.over_limit() do
    local tenant, time = first(key('due'))
    if not tenant then return false end
    if time > current.now then return time - current.now end
    deferred.take_turn(tenant)
  end
  return 0
end

-- Runs what is due. Redis has no timers, so each worker sleeps for as long as the reply says, and then calls again. The
-- signal `due` tells it that an earlier step has been scheduled.
--   in:      nothing
--   reply:   the milliseconds until more is due, which is 0 if it is already; or false if nothing waits. While
--            schedules are due, it is a table of those instead (lifecycle/schedules.lua)
--   refuses: nothing
define('run_due', ACCEPTED, function()
  local wait_ms = deferred.run_due()
  return hooks.due_schedules() or wait_ms
end)

return deferred
