-- Manual retries of work that ended without completing. A task runs again as a new task, and a batch under its own id.
-- Retry policies, which give a task another attempt, are in lifecycle/claims.lua.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local approvals = require('model.approvals')
local content = require('model.content')
local index = require('model.index')
local journal = require('model.journal')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local keys = require('scheduling.keys')
local replies = require('scheduling.replies')
local budgets = require('metering.budgets')
local admission = require('lifecycle.admission')

local call, key, next_number = db.call, db.key, db.next_number
local refuse, quote = check.refuse, check.quote
local define, define_json, NEW = entry.define, entry.define_json, entry.NEW

local retries = {}

-- === Handled failures ===
-- A failure is handled once the task's parent has seen it and then completed. A handler sees the children that it waits
-- for, and an agent is told of them all. A handled failure is neither listed as failed nor retried in bulk.

-- Notes whether the parent sees the failure of a task that has just ended. If the task completed, the failures that it
-- saw are marked as handled, in a deferred step.
function retries.note_end(task)
  if task.state == 'completed' then
    if task.has_children and not tasks.is_batch(task) then deferred.add('mark_handled', task.id) end
  elseif task.nested then
    local parent = trees.parent(task)
    task.is_seen = tasks.live(parent) and (task.is_seen or tasks.is_agent(parent)) and '1' or nil
  end
end

local function set_handled(task)
  task.is_handled = '1'
  if task.has_children then deferred.add('mark_handled', task.id) end
end

-- Marks the failed children that a completed task saw, or all the failed children of a task that is itself handled.
function deferred.kinds.mark_handled(id, after)
  local parent = tasks.get(id)
  if not (parent and (parent.state == 'completed' or parent.is_handled)) then return end
  while not deferred.over_limit() do
    local child_id, seq = deferred.next_after(key('children', id), after)
    if not child_id then return end
    local child = tasks.get(child_id)
    if child and child.error_code and (child.is_seen or parent.is_handled) then set_handled(child) end
    after = seq
  end
  deferred.add('mark_handled', id, after)
end

-- === Retrying one task ===

-- Runs a batch again. Its completed steps stay, and the others are replaced as its worker submits them.
function retries.reopen_batch(batch, new_parent)
  if batch.token or batch.open then refuse('STILL_RUNNING', 'batch ' .. quote(batch.id) .. ' has not stopped yet') end
  -- Its request may have expired, and another tenant may have reused the id.
  trees.resolve_tenant(batch, batch.tenant or '')
  budgets.check_request(batch.request, 0)
  if not batch.nested then budgets.check_periods(batch.tenant) end
  trees.bind_tenant(batch)
  tasks.stop_retention(batch)
  content.delete_output(batch)
  call('HDEL', key('payload', batch.id), 'checkpoint')
  batch.state, batch.seq, batch.run, batch.rerun_at = 'pending', next_number(), batch.run + 1, db.current.now
  batch.ended_at, batch.error_code, batch.error_message, batch.failed, batch.after = nil, nil, nil, nil, nil
  batch.chars, batch.raw_chars, batch.retried_as, batch.is_seen, batch.is_handled = nil, nil, nil, nil, nil
  -- Nothing is added below a task that has ended: a cancel from above would not reach it there.
  if new_parent or (batch.nested and not tasks.live(trees.parent(batch))) then trees.adopt(batch, new_parent) end
  if batch.key then keys.add({ batch }) end
  trees.add({ batch })
  telemetry.event('submitted', { batch })
  admission.admit({ batch })
  return batch
end

-- Returns the latest retry of `task`, or the task itself if it has none. Returns nil if that has been purged.
local function latest_retry(task)
  while task and task.retried_as do task = tasks.get(task.retried_as) end
  return task
end
retries.latest = latest_retry

-- Returns whether the task exists and was stopped on purpose, by itself or with a task above it.
local function was_cancelled(task)
  return task and task.state == 'cancelled' and not (index.has_failed(task) or task.is_handled)
end

-- Returns the ids that a retry of `task` must come after: each dependency, or that dependency's latest retry. A purged
-- dependency is left out, unless `task` was cancelled for its failure.
local function dependencies_of(task)
  local ids = {}
  for _, id in ipairs(task.after and cjson.decode(task.after) or {}) do
    local dependency = latest_retry(tasks.get(id))
    if task.error_code == 'dependency_failed' and task.error_message:find(quote(id), 1, true) and not tasks.get(id) then
      refuse('NOT_FOUND', 'task ' .. quote(task.id) .. ' comes after ' .. quote(id) .. ', which is no longer kept')
    end
    if dependency and not tasks.live(dependency) and dependency.state ~= 'completed' then
      refuse('INVALID', 'task ' .. quote(task.id) .. ' comes after ' .. quote(dependency.id) .. ', which ended as '
        .. dependency.state .. ': retry that one first')
    end
    ids[#ids + 1] = dependency and dependency.id
  end
  return ids
end

-- Makes a new task with the same prompt, options and inputs as `task`, in the same conversation.
function retries.copy(task, position, id)
  local on_board = not task.subagent
  local team = on_board and (sessions.team(task.team) or refuse('NOT_FOUND', 'team ' .. quote(task.team) .. ' is gone'))
  local resumes_conversation = not task.followed_by -- or else a later task has added to it
  position.accepted_before = true
  local again = admission.create({
    task_id = id, subagent = task.subagent, session = not on_board and task.id or nil, after = dependencies_of(task),
    prompt = tasks.prompt(task), exact = tasks.payload(task, 'exact'), description = task.description,
    schema = tasks.payload(task, 'schema'), cwd = tasks.payload(task, 'cwd'),
    inputs = cjson.decode(tasks.payload(task, 'inputs') or '[]'), key = task.key, ended = tasks.payload(task, 'ended'),
    priority = task.priority, timeout_ms = task.timeout_ms, waiter_ttl_ms = task.ttl_ms, tenant = task.tenant or '',
    keep_ms = task.keep_ms,
    delay_ms = task.delay_ms and math.max(task.created_at + task.delay_ms - db.current.now, 0), -- it keeps its time
  }, position, team or nil)
  journal.hand_over(task, resumes_conversation)(again)
  approvals.hand_over(task)(again)
  again.retry_of, task.retried_as = task.id, again.id
  if task.reports_end then again.on_end, task.on_end = task.on_end, again.id end
  return again
end

local function retry_batch(batch)
  if batch.run == 0 then refuse('NOT_FOUND', 'batch ' .. quote(batch.id) .. ' is unknown or expired') end
  if trees.has_stopped_ancestor(batch) then
    refuse('INVALID', 'a task above batch ' .. quote(batch.id) .. ' was stopped or failed: retry that one')
  end
  return retries.reopen_batch(batch)
end

-- Returns the task that redoes the work of `task`, and makes it if there is none yet.
local function retry(task)
  if task.retried_as then
    local again = tasks.get(task.retried_as) or refuse('NOT_FOUND', 'task ' .. quote(task.id) .. ' was retried as '
      .. quote(task.retried_as) .. ', which is no longer kept')
    -- If the task was left to a retry of its parent, and that was cancelled, it gets a retry of its own.
    if again.retry_of == task.id or not was_cancelled(latest_retry(again)) then return again end
  end
  local is_batch = tasks.is_batch(task)
  if is_batch and tasks.live(task) and task.run > 1 then return task end
  if tasks.live(task) or task.token then
    refuse('STILL_RUNNING', 'task ' .. quote(task.id) .. ' has not stopped yet')
  end
  if task.state == 'completed' then
    refuse('INVALID', 'task ' .. quote(task.id) .. ' completed, and only one that did not can be retried')
  end
  if is_batch then return retry_batch(task) end
  if not task.item then return retries.copy(task, trees.position_beside(task)) end

  -- A step is redone by its batch.
  local batch = tasks.need(task.parent)
  if task.run == batch.run or was_cancelled(batch) then
    if tasks.live(batch) then refuse('STILL_RUNNING', 'batch ' .. quote(batch.id) .. ' has not ended yet') end
    retry(batch)
  end
  task.retried_as = batch.id
  return batch
end

-- === Entry points ===

-- Returns the task whose retry would redo `task`, or nil if that has been purged. It is the latest retry of the highest
-- task that is reached by climbing through parents that ended without completing. If somebody cancelled the retry of a
-- failed parent, its failed children are on their own. A step never is, since only its batch can redo it.
local function task_to_retry(task)
  local top, child, parent = task, task, trees.parent(task)
  while parent and (parent.error_code or child.item) do
    local abandoned = index.has_failed(task) and index.has_failed(parent) and was_cancelled(latest_retry(parent))
    if child.item or not abandoned then top = parent end
    if not parent.error_code then break end -- a batch that is running again, or has completed
    child, parent = parent, trees.parent(parent)
  end
  return latest_retry(top)
end

-- Makes a new task that goes on from where an ended task had got to. A batch runs again under its own id, also when
-- `id` names one of its steps.
--   in:      id
--   reply:   the task that redoes the work
--   refuses: NOT_FOUND, CONFLICT, STILL_RUNNING, BUDGET_EXCEEDED
define('retry', NEW, function(id)
  return replies.accepted(retry(tasks.need(id)))
end)

-- Retries one task of a list. If its parent failed too, retries that parent instead, so that retrying a whole tree does
-- each piece of work once. Refuses if that would undo somebody's cancel, or if a live parent has seen the failure.
-- `seq` is the task's sequence number as it was listed, since a batch that runs again replaces its steps under the same
-- ids. `as_of` is the time of the list: a retry that has failed since is not retried again.
--   in:      {id, seq, as_of}
--   reply:   the task that redoes the work, or false if there is nothing to redo
--   refuses: NOT_FOUND, CONFLICT, STILL_RUNNING, BUDGET_EXCEEDED
define_json('retry_listed', NEW, function(a)
  local task = tasks.need(a.id)
  if task.seq ~= a.seq then return replies.task(task) end
  if task.retried_as or not task.error_code then return replies.accepted(retry(task)) end
  local top = task_to_retry(task)
  if task.is_handled or (top and top.is_handled) then return false end
  if not top or top.state == 'completed' then -- a retry of its parent has completed without it
    set_handled(task)
    return false
  end
  if top.error_code then
    if top.ended_at > a.as_of and top.seq > task.seq then return false end
    local parent = top.is_seen and trees.parent(top)
    if parent and not parent.error_code then
      if not tasks.live(parent) then return false end -- `mark_handled` has yet to reach it
      refuse('STILL_RUNNING', 'task ' .. quote(parent.id) .. ' has seen ' .. quote(top.id) .. ' fail, and still runs')
    end
    if index.has_failed(task) and was_cancelled(top) then
      refuse('INVALID', 'task ' .. quote(task.id) .. ' is part of ' .. quote(top.id) .. ', which was cancelled: retry '
        .. 'that one by its id to run it all again')
    end
  elseif task.item and task.run == top.run and task.parent == top.id then
    refuse('STILL_RUNNING', 'batch ' .. quote(top.id) .. ' has not ended yet')
  end
  local again = top.error_code and retry(top) or top
  if again ~= task then task.retried_as = task.retried_as or again.id end
  return replies.accepted(again)
end)

return retries
