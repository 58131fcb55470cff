-- Schedules: tasks that the fleet submits by itself, at the times that the role gives.
--   schedules       name -> its state, as JSON
--   due-schedules   the names of those whose time has come, or that have no next time yet
--
-- A state has `timing`, which only Python can read (dispatcher/config/schedules.py), and `after`: every time up to that
-- one has been dealt with. It may have `task` and `last_at`, of the latest run, a count of `skipped` times, and the
-- `problem` that the latest submission was refused for.
--
-- A schedule waits in the timer. When that is due, `run_due` asks its callers for the latest time that has come, and
-- the next. Any of them may answer with `fire_schedule`, and `after` lets only the first answer count.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local tasks = require('model.tasks')
local admission = require('lifecycle.admission')
local retries = require('lifecycle.retries')
local submitting = require('lifecycle.submitting')

local current, call, key = db.current, db.call, db.key
local define, define_json, NEW, READ, hooks = entry.define, entry.define_json, entry.NEW, entry.READ, entry.hooks

local SCHEDULES_A_CALL = 50

local function load(name)
  local text = call('HGET', key('schedules'), name)
  return text and cjson.decode(text)
end

local function save(name, state)
  call('HSET', key('schedules'), name, cjson.encode(state))
end

function deferred.kinds.schedule_due(name)
  if call('HEXISTS', key('schedules'), name) == 0 then return end
  call('SADD', key('due-schedules'), name)
  db.signal('due')
end

-- Brings a schedule in line with the settings, and returns its state, or nil if it has been removed. A new timing
-- counts from now.
local function review(name)
  local wanted, state = (current.config.schedules or {})[name], load(name)
  if wanted and state and state.timing == wanted.timing then return state end
  deferred.unschedule('', 'schedule_due', name)
  if not wanted then
    call('HDEL', key('schedules'), name)
    call('SREM', key('due-schedules'), name)
    return nil
  end
  state = state or {}
  state.timing, state.after = wanted.timing, math.max(current.now, state.after or 0)
  save(name, state)
  deferred.kinds.schedule_due(name)
  return state
end

-- Follows a change of the settings. A role has at most MAX_SCHEDULES.
function deferred.kinds.review_schedules()
  for _, name in ipairs(call('HKEYS', key('schedules'))) do review(name) end
  for name in pairs(current.config.schedules or {}) do review(name) end
end

-- Returns {now, schedules: [{name, timing, after}]} for some of the schedules that are due, or nil if none is.
function hooks.due_schedules()
  if not current.config.schedules then return nil end
  local due = {}
  for _, name in ipairs(call('SRANDMEMBER', key('due-schedules'), SCHEDULES_A_CALL)) do
    local state = review(name)
    due[#due + 1] = state and { name = name, timing = state.timing, after = state.after }
  end
  return due[1] and { now = current.now, schedules = due }
end

-- Submits a run, unless the last one, or its manual retry, has yet to stop.
local function run(name, state, time, id)
  local last = state.task and retries.latest(tasks.get(state.task))
  if last and (tasks.live(last) or last.token) then
    state.skipped = (state.skipped or 0) + 1
    return
  end
  local a = check.object(current.config.schedules[name].task)
  local ok, outcome = pcall(function()
    a.task_id = id
    submitting.check_fields(a)
    return admission.create_for_fleet(a)
  end)
  state.problem = not ok and entry.error_text(outcome) or nil
  if ok then state.task, state.last_at = outcome.id, time end
end

-- Runs a schedule for `time`, as the task `task_id`, and sets its timer to `next_at`. With no `time`, nothing runs.
-- `timing` and `after` are as `run_due` gave them. If they have changed, or a later time has come, it does nothing.
--   in:      {name, timing, after, time?, task_id?, next_at}
--   reply:   true
--   refuses: nothing
define_json('fire_schedule', NEW, function(a)
  local state = review(a.name)
  if not state or state.timing ~= a.timing or state.after ~= a.after or a.next_at <= current.now then return end
  if a.time then
    run(a.name, state, a.time, a.task_id)
    state.after = a.time
    save(a.name, state)
  end
  call('SREM', key('due-schedules'), a.name)
  deferred.schedule(a.next_at, '', 'schedule_due', a.name)
end)

-- Reads the states of the schedules.
--   in:      nothing
--   reply:   {now, states}, where `states` maps a name to JSON
--   refuses: nothing
define('schedules', READ, function()
  return { now = current.now, states = db.hash(key('schedules')) }
end)
