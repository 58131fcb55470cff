-- A task and a request as callers see them.

local deferred = require('lib.deferred')
local records = require('lib.records')
local approvals = require('model.approvals')
local index = require('model.index')
local sessions = require('model.sessions')
local teams = require('model.teams')
local workers = require('model.workers')
local queues = require('scheduling.queues')
local budgets = require('metering.budgets')
local deadlines = require('lifecycle.deadlines')

local replies = {}

local function waiting_on(task)
  if task.at == 'queue' then return queues.reason(task) end
  if task.at == 'job' then return workers.alive() == 0 and 'no_worker' or 'worker' end
  if task.at == 'board' and teams.full(task.team) then return 'team_cap' end
  return index.waiting_on(task)
end

-- The task as callers see it: without the token, which would let them write for it.
function replies.task(task)
  local view = records.copy(task)
  view.waiting_on, view.session, view.expires_at = waiting_on(task), sessions.id(task), deadlines.of(task)
  view.token, view.fingerprint, view.reservations, view.waits, view.supervised = nil, nil, nil, nil, nil
  local request = task.asking and approvals.open_request(task)
  view.approval = request and approvals.describe(task, request)
  return view
end

-- The reply to a call that made a task: the task as it stands once free slots have been handed out.
function replies.accepted(task)
  deferred.run()
  return replies.task(task)
end

function replies.request(request)
  local view = budgets.describe(request)
  view.failed = index.count_failed(request)
  return view
end

return replies
