-- A claim is one worker's hold on one task, for one attempt. Its random token fences off every other writer.

local current = require('lib.current')
local db = require('lib.db')
local telemetry = require('lib.telemetry')
local approvals = require('model.approvals')
local outputs = require('model.outputs')
local tasks = require('model.tasks')
local teams = require('model.teams')
local due = require('scheduling.due')
local expiry = require('scheduling.expiry')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local budgets = require('metering.budgets')
local reservations = require('metering.reservations')
local admission = require('lifecycle.admission')
local exits = require('lifecycle.exits')

local key = db.key

local claims = {}

function claims.start(task, worker, token)
  if not task.started_at then telemetry.observe('wait_ms', task.model, current.now - task.created_at) end
  expiry.stop(task)
  if task.model then pools.moved_again(task.model) end
  task.state, task.at, task.worker, task.token = 'running', nil, worker, token
  task.attempts = (task.attempts or 0) + 1
  task.started_at, task.progress_at = task.started_at or current.now, current.now
  db.gather('SADD', key('held', worker), task.id)
  telemetry.event('started', task)
end

-- Ends a claim: its token is refused from here on.
function claims.detach(task)
  db.gather('SREM', key('held', task.worker), task.id)
  task.token, task.worker, task.progress_at, task.waiting = nil, nil, nil, nil
  task.reported_input_tokens, task.reported_output_tokens, task.reported_cost = nil, nil, nil
end

local function requeue(task, why)
  admission.withdraw(task)
  queues.free_slot(task)
  reservations.close(task)
  task.state = 'pending'
  telemetry.event('requeued', task)
  telemetry.count('retried', task.model, why)
end

-- The task failed, and its worker asks for another try. Until then it keeps its session, but no slot and no team seat.
local function retry_later(task, outcome)
  claims.detach(task)
  outputs.delete(task)
  approvals.close(task, 'withdrawn')
  requeue(task, 'failed')
  teams.free_seat(task)
  task.retries, task.last_code, task.last_message = (task.retries or 0) + 1, outcome.code, outcome.message
  due.hold(task, 'retry', current.now + outcome.retry_ms)
end

-- Takes a task from its worker and puts it at the front of the queue. It keeps its session and its team seat.
-- `how` is how the worker's process ended, if that is known.
function claims.take_back(task, uses_attempt, how)
  claims.detach(task)
  outputs.delete(task)
  if not tasks.live(task) then return exits.release(task) end
  if not uses_attempt or approvals.waits_for_approval(task) then
    task.attempts = task.attempts - 1
  elseif tasks.attempts_lost(task) >= current.config.maxAttempts and not tasks.is_batch(task) then
    local message = 'its worker was lost on each of ' .. tasks.attempts_lost(task) .. ' attempts'
    return exits.finish(task, 'error', 'worker_lost', how and message .. '; the last process ' .. how or message)
  end
  requeue(task, uses_attempt and 'worker_lost' or 'handed_back')
  admission.admit(task)
end

function claims.report(outcome)
  local task = tasks.claimed(outcome.id, outcome.token)
  if not task then return end
  task.activity = outcome.activity or task.activity
  if outcome.retry_ms and tasks.live(task) then return retry_later(task, outcome) end
  if not outcome.state or not outputs.whole(task, outcome) then return claims.take_back(task, false) end
  claims.detach(task)
  outputs.store(task, outcome)
  task.mail_read, task.version = outcome.mail_read or task.mail_read, outcome.version
  if tasks.live(task) then exits.finish(task, outcome.state, outcome.code, outcome.message) else exits.release(task) end
  if outcome.code == 'budget_exceeded' then budgets.review(task.request) end
end

return claims
