-- Deletes the tasks, requests and budgets that are past their retention. The sets that it reads are in model/tasks.lua.

local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local content = require('model.content')
local index = require('model.index')
local journal = require('model.journal')
local mail = require('model.mail')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local budgets = require('metering.budgets')
local periods = require('metering.periods')

local current, call, key, first = db.current, db.call, db.key, db.first
local define, ACCEPTED = entry.define, entry.ACCEPTED

local retention = {}

local LOOK_AGAIN_MS, LONGEST_PASS_MS = 300000, 30000

-- Drops a reference to a session, and with the last reference also its account.
function retention.release_session(id, request, has_record)
  if sessions.unref(id, has_record) then budgets.forget_session(id, request) end
end

-- Puts a request back in the list, as due, if `purge_requests` found it idle and kept it only for its stored tasks.
local function review_request(request)
  local reviewed = current.memo.reviewed or {}
  current.memo.reviewed = reviewed
  if reviewed[request] then return end
  reviewed[request] = true
  call('ZADD', key('requests'), 'NX', current.now - current.config.unreadRetentionMs, request)
end

-- Deletes a task, and everything that is stored for it.
function retention.purge(task)
  local id = task.id
  tasks.stop_retention(task)
  mail.withdraw_notices(task)
  content.detach_inputs(task)
  content.delete_output(task)
  if task.session then db.buffer('SREM', key('turns', task.session), id) end
  retention.release_session(sessions.id(task), task.request, task.session)
  review_request(task.request)
  if task.file then call('SREM', key('sidecars'), task.file:match('[^/]*$')) end
  if task.nested then call('ZREM', key('children', task.parent), id) end
  call('UNLINK', key('payload', id), key('children', id), key('steps', id), key('mailbox', id), key('record', id))
  if task.has_asked then call('UNLINK', key('asked', id)) end
  if task.changes then call('UNLINK', key('patch', id)) end
  journal.delete(task)
  tasks.drop(task)
end

-- Returns whether a task must be kept past its retention. A parent that is live or has failed needs its children, since
-- another attempt or a manual retry reuses them instead of paying again. A manual retry finds those children through
-- the tasks that it retries, so those tasks are needed too.
local function needed(task)
  local team = task.team and sessions.team(task.team)
  return task.token or task.pins or task.lines or trees.is_open(task) or trees.may_be_retried(trees.parent(task))
    or (task.retried_as and (task.has_children or trees.origin_id(task)) and trees.may_be_retried(task))
    or (team and call('ZSCORE', key('team-tasks', task.team), task.id))
    -- The report of its end reads its result. An erasure finds that report, and all that it started, through the task.
    or (task.on_end and (tasks.get(task.on_end) or index.count_stored_in(trees.own_request(task.on_end)) > 0))
end

-- Returns whether a task has called a model. A program with a login of its own reports nothing, but has a history.
local function has_conversation(task)
  return task.answered_by or task.input_tokens or call('EXISTS', key('history', sessions.id(task))) == 1
end

-- Moves a task to another retention set.
local function move_to(set, time, task)
  local read_at = task.read_at
  tasks.stop_retention(task)
  task.read_at = read_at
  call('ZADD', key(set), time, task.id)
end

-- Purges a task that is due, or one step of it if it is a batch. A task that must stay longer is checked again later.
local function purge_or_keep(task)
  if task.keep_ms and task.ended_at + task.keep_ms > current.now then
    return move_to('kept', task.ended_at + task.keep_ms, task)
  end
  local turn_at = not (task.keep_ms or tasks.is_batch(task)) and has_conversation(task) and sessions.last_turn_at(task)
  if turn_at and turn_at + current.config.sessionRetentionMs > current.now then
    return move_to('talked', turn_at, task)
  end
  local step_id = tasks.is_batch(task) and first(key('children', task.id))
  local step = step_id and tasks.get(step_id)
  if needed(task) or (step and (step.token or step.pins)) then
    move_to('kept', current.now + math.max(math.min(current.config.resultRetentionMs, LOOK_AGAIN_MS), 1), task)
  elseif step_id then
    task.run = 0 -- a batch that has lost a step reads as expired
    if step then retention.purge(step) else call('ZREM', key('children', task.id), step_id) end
  else
    retention.purge(task)
  end
end

-- Purges a batch before its time, unless it is still needed. Returns whether there is more to do.
function retention.purge_early(batch)
  call('ZREM', key('kept'), batch.id)
  while batch.state and not call('ZSCORE', key('kept'), batch.id) do
    if deferred.over_limit() then return true end
    purge_or_keep(batch)
  end
  return false
end

-- Purges the tasks of a retention set that are older than `age`. Returns whether there may be more.
local function purge_due(set, age)
  while not deferred.over_limit() do
    local id = db.due(key(set), current.now - age, 1)[1]
    if not id then return false end
    local task = tasks.get(id)
    if task then purge_or_keep(task) else call('ZREM', key(set), id) end
  end
  return true
end

-- Deletes the requests that have been idle for unreadRetentionMs, with their teams. One that has stored tasks
-- only leaves the list, and keeps its tenant and its spend until they are gone. Returns whether there may be more.
local function purge_requests()
  while not deferred.over_limit() do
    local request = db.due(key('requests'), current.now - math.max(current.config.unreadRetentionMs, 1), 1)[1]
    if not request then return false end
    local name = call('SRANDMEMBER', key('request-teams', request))
    local account = trees.request(request)
    if index.count_live_in(request) > 0 or (account.reserved_cost or 0) > 0 or account.lines then
      -- Put the request off. If it came due again before this pass over the others had ended, the pass would never end.
      local wait_ms = math.max(LONGEST_PASS_MS - current.config.unreadRetentionMs, 0)
      call('ZADD', key('requests'), current.now + wait_ms, request)
    elseif name then
      sessions.disband(sessions.team(name))
      deferred.run()
    elseif index.count_stored_in(request) > 0 then
      for _, list in ipairs({ 'requests', 'request-costs', 'idle-budgets' }) do call('ZREM', key(list), request) end
      call('UNLINK', key('inbox', request))
    else
      budgets.retire(request)
      call('UNLINK', key('inbox', request), key('commits', request))
      call('ZREM', key('requests'), request)
    end
  end
  return true
end

-- Deletes some of what is past its retention. Requests go first, since their teams keep tasks from being purged.
-- A request that has lost tasks is looked at again in the next call, when the index has caught up.
--   in:      nothing
--   reply:   whether there may be more
--   refuses: nothing
define('forget', ACCEPTED, function()
  return purge_requests() or purge_due('read', current.config.resultRetentionMs)
    or purge_due('unread', current.config.unreadRetentionMs) or purge_due('talked', current.config.sessionRetentionMs)
    or purge_due('kept', 0) or content.sweep_blobs() or budgets.forget_idle() or periods.forget_old()
    or current.memo.reviewed ~= nil
end)

return retention
