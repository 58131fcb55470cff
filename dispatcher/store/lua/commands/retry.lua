-- Running a task again.

local errors = require('lib.errors')
local values = require('lib.values')
local index = require('model.index')
local tasks = require('model.tasks')
local trees = require('model.trees')
local rerunning = require('lifecycle.rerunning')
local entry = require('commands.entry')
local replies = require('commands.replies')

local quote = values.quote
local refuse = errors.refuse
local define, define_json, NEW = entry.define, entry.define_json, entry.NEW

-- The highest of the tasks that stand in an unbroken line above `task` and did not complete, or `task` itself. A batch
-- that has run again since one of its steps ended has already redone that step.
local function highest_unfinished(task)
  local parent = trees.parent(task)
  while parent and parent.error_code and not (task.item and task.run ~= parent.run) do
    task, parent = parent, trees.parent(parent)
  end
  return task
end

-- Makes a new task that goes on from where an ended one had got to. A batch runs again in place, also when `id` is one
-- of its steps.
--   in:      id
--   reply:   the task that redoes the work
--   refuses: NOT_FOUND, CONFLICT, STILL_RUNNING, BUDGET_EXCEEDED
define('retry', NEW, function(id)
  return replies.accepted(rerunning.retry(tasks.need(id)))
end)

-- As `retry`, for one task of a list. One whose parent failed too is redone by retrying that parent, so that retrying a
-- whole tree does each piece of work once. But retrying failures must not undo somebody's cancel.
-- `seq` is the task's as it was listed, since a batch that runs again replaces its steps under the same ids.
--   in:      {id, seq}
--   reply:   the task that redoes the work
--   refuses: NOT_FOUND, CONFLICT, STILL_RUNNING, BUDGET_EXCEEDED
define_json('retry_listed', NEW, function(a)
  local task = tasks.need(a.id)
  if task.seq ~= a.seq then return replies.task(task) end
  local top = not task.retried_as and highest_unfinished(task) or task
  if index.has_failed(task) and not (index.has_failed(top) or top.retried_as) then
    refuse('INVALID', 'task ' .. quote(task.id) .. ' is part of ' .. quote(top.id) .. ', which was cancelled: retry '
      .. 'that one by its id to run it all again')
  end
  local again = rerunning.retry(top)
  if top ~= task then task.retried_as = again.id end
  return replies.accepted(again)
end)
