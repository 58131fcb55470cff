-- One attempt at a task, from its claim to its outcome, and what a worker asks for in between.
-- A claim is one worker's right to run one task. Its random token fences off every other writer.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local approvals = require('model.approvals')
local checkouts = require('model.checkouts')
local content = require('model.content')
local journal = require('model.journal')
local mail = require('model.mail')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local replies = require('scheduling.replies')
local waits = require('scheduling.waits')
local accounts = require('metering.accounts')
local budgets = require('metering.budgets')
local calls = require('metering.calls')
local admission = require('lifecycle.admission')
local exits = require('lifecycle.exits')

local current, call, key, plus, digits = db.current, db.call, db.key, db.plus, db.digits
local refuse, quote = check.refuse, check.quote
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ
local with_texts = entry.with_texts

local claims = {}

-- === Starting and ending a claim ===

-- Starts the claims of tasks that were jobs. Each task's token is the nonce and its index from 0.
local function start_claims(claimed, worker, nonce)
  local now, firsts = current.now, {} -- model -> the tasks that start for the first time
  for i = 1, #claimed do
    local task = claimed[i]
    local model = task.model or ''
    local new = firsts[model] or {}
    firsts[model] = new
    if task.started_at then task.claimed_at = now else task.started_at, new[#new + 1] = now, task end
    if task.expires_at or task.queued_at then queues.stop_expiry(task) end
    task.state, task.at, task.worker, task.token = 'running', 'worker', worker, nonce .. '-' .. digits(i - 1)
    task.attempts = (task.attempts or 0) + 1
  end
  for model, new in pairs(firsts) do
    if new[1] then telemetry.observe('wait_ms', new, 'created_at') end
    if model ~= '' then pools.note_progress(model) end
  end
  db.buffer_ids('SADD', key('held', worker), claimed)
  telemetry.event('started', claimed)
end

-- Ends a claim, so that its token is refused from here on.
local function detach(task)
  db.buffer('SREM', key('held', task.worker), task.id)
  task.token, task.worker = nil, nil
  if task.at == 'worker' then task.at = nil end
  if task.progress_at or task.claimed_at or task.waiting or task.reported or task.has_news or task.aside then
    task.progress_at, task.claimed_at = nil, nil
    task.waiting, task.reported, task.has_news, task.aside = nil, nil, nil, nil
  end
end

local function requeue(task, why)
  admission.withdraw(task)
  queues.free_slots({ task })
  calls.close_all(task)
  task.state = 'pending'
  telemetry.event('requeued', { task })
  if why then telemetry.count('retried', task.model, why) end
end

-- Applies a retry policy: the attempt failed, and the worker asks for another after `outcome.retry_ms`. Until then the
-- task keeps its session's turn, but no slot and no team seat.
local function retry_later(task, outcome)
  detach(task)
  content.delete_output(task)
  journal.drop_answers(task)
  approvals.close(task, 'withdrawn')
  requeue(task, 'failed')
  sessions.free_seat(task)
  task.retries, task.last_code, task.last_message = (task.retries or 0) + 1, outcome.code, outcome.message
  blocking.block_until(task, 'retry', current.now + outcome.retry_ms)
end

-- Blocks a task whose handler sleeps until `wake_at`. That uses no attempt. As under a retry policy, the task keeps its
-- session's turn, but no slot and no team seat.
local function sleep_until(task, wake_at)
  detach(task)
  content.delete_output(task)
  if wake_at >= (queues.deadline(task) or math.huge) then
    local limit = digits(current.config.syncPromptTimeoutMs)
    return exits.finish({ task }, 'timeout', 'sync_timeout', 'it would sleep past syncPromptTimeoutMs, ' .. limit
      .. ' ms: start it with `dispatch`')
  end
  requeue(task)
  sessions.free_seat(task)
  task.attempts, task.suspect = task.attempts - 1, nil -- it has run to an orderly end
  blocking.block_until(task, 'sleep', wake_at)
end

-- Takes a task from its worker, and puts it at the front of the queue, or fails it if that was its last attempt. The
-- task keeps its session's turn and its team seat. `how` says how the worker's process ended, if that is known.
-- `wake_at` is the end of a sleep that it was parked in. lifecycle/recovery.lua defines `claims.set_aside`.
function claims.take_back(task, uses_attempt, how, wake_at)
  local is_waiting = (task.state == 'parked' and not task.at) or tasks.is_batch(task)
  local aside = is_waiting and not (task.has_news or task.suspect) and task.aside
  detach(task)
  content.delete_output(task)
  if not tasks.live(task) then return exits.release({ task }) end
  if not uses_attempt or approvals.waits_for_approval(task) then
    task.attempts = task.attempts - 1
  elseif tasks.attempts_lost(task) >= current.config.maxAttempts and not tasks.is_batch(task) then
    local message = 'its worker was lost on each of ' .. tasks.attempts_lost(task) .. ' attempts'
    return exits.finish({ task }, 'error', 'worker_lost', how and message .. '; the last process ' .. how or message)
  end
  local is_for_line = task.ways and not uses_attempt -- nothing went wrong: a step of `map --by` waits for its batch
  if is_for_line and task.line then task.suspect = nil end
  requeue(task, uses_attempt and 'worker_lost' or not is_for_line and 'handed_back')
  if aside then claims.set_aside(task, aside, wake_at) else admission.admit({ task }) end
end

-- Takes back an agent that only waits for a model that is down, so that it can follow its subagent to another. Other
-- kinds of task stay, since their own code names the model that it calls.
function deferred.kinds.leave_model(id)
  local task = tasks.get(id)
  if not (tasks.live(task) and task.token and tasks.is_agent(task) and pools.is_down(task.model)) then return end
  db.signal('worker', task.worker)
  claims.take_back(task, false)
end

-- Ends a claim with the output of an outcome.
local function store_output(task, outcome)
  detach(task)
  content.store_output(task, outcome)
  task.version = task.has_deadline and task.version or outcome.version -- see `plan_line`
  if (outcome.mail_read or 0) <= (task.mail_read or 0) then return end
  if outcome.state ~= 'completed' or task.ended_at then journal.put(task, 'mail_saved', digits(task.mail_read or 0)) end
  task.mail_read = outcome.mail_read
end

-- Passes a task whose arguments did not fit this signature on to the workers of another version, if there are any.
-- Returns whether it did. The handler has not run, so that uses no attempt.
local function pass_on(task, signature)
  task.misfits = (task.misfits or '') .. signature .. '\n'
  task.signature, task.suspect = workers.other_signature(task.subagent, task.misfits), nil
  if not task.signature then return false end
  claims.take_back(task, false)
  return true
end

-- Returns whether Redis has all that an outcome rests on: its output, the task's `saves`, and the `items` of a batch
-- that were done and failed. A failover can lose any of those after the worker has seen them stored.
local function is_borne_out(task, outcome)
  if outcome.saves and (task.saves or 0) < outcome.saves then return false end
  local items = outcome.items
  if items and ((task.done or 0) < items[1] or (task.failed or 0) < items[2]) then return false end
  return content.output_is_whole(task, outcome)
end

-- Applies an outcome that is no plain completion: the task ends, waits for another attempt, sleeps, or is handed back.
local function apply_outcome(task, outcome)
  if outcome.misfit and tasks.live(task) and pass_on(task, outcome.misfit) then return end
  if outcome.retry_ms and tasks.live(task) then return retry_later(task, outcome) end
  if outcome.asleep and tasks.live(task) then return sleep_until(task, outcome.wake_at) end
  if not outcome.state or not is_borne_out(task, outcome) then
    return claims.take_back(task, false, nil, outcome.wake_at)
  end
  store_output(task, outcome)
  if tasks.live(task) then
    exits.finish({ task }, outcome.state, outcome.code, outcome.message)
  else
    exits.release({ task })
  end
  if outcome.code == 'budget_exceeded' then budgets.review_after_refusal(task.request) end
end

-- Ends a task whose outcome met a fault, so that it does not stay claimed for ever.
local function end_after_fault(task)
  if task.token then detach(task) end
  if not tasks.live(task) then return exits.release({ task }) end
  exits.finish({ task }, 'error', 'internal', 'its outcome could not be stored: see the logs of the fleet')
end

local function complete(completed)
  for _, list in ipairs(tasks.by_spec(completed)) do
    if not entry.isolate(exits.finish, list, 'completed') then
      for _, task in ipairs(list) do entry.isolate(end_after_fault, task) end
    end
  end
end

-- Applies a worker's outcomes. Tasks that completed one after another end together. A fault in one outcome does not
-- harm the others.
local function apply_outcomes(outcomes)
  local completed = {}
  for i = 1, #outcomes do
    local outcome = outcomes[i]
    local task = tasks.claimed(outcome.id, outcome.token)
    if task then
      if outcome.activity then task.activity = outcome.activity end
      local has_completed = outcome.state == 'completed' and not (outcome.retry_ms or task.ended_at)
        and is_borne_out(task, outcome)
      if has_completed and entry.isolate(store_output, task, outcome) then
        completed[#completed + 1] = task
      else
        complete(completed)
        completed = {}
        local is_applied = not has_completed and entry.isolate(apply_outcome, task, outcome)
        if not is_applied then entry.isolate(end_after_fault, task) end
      end
    end
  end
  complete(completed)
end

-- === The worker's loop: report outcomes, and claim tasks ===

-- A call claims half of a worker's usual capacity, so that a busy worker runs one half while Redis refills the other.
local CLAIMS_A_CALL, CLAIM_BYTES_A_CALL = 50, constants.MAX_PROMPT_BYTES / 4

local NO_PAYLOAD = {}

local function new_reply()
  return { tasks = {}, ids = {}, payloads = {} }
end

-- Adds a claimed task to the reply of `exchange`, and returns the size of its payload.
local function add_claim(reply, task)
  local payload, bytes = task.has_payload and call('HGETALL', key('payload', task.id)) or NO_PAYLOAD, 0
  reply.tasks[#reply.tasks + 1], reply.ids[#reply.ids + 1], reply.payloads[#reply.payloads + 1] = task, task.id, payload
  for at = 2, #payload, 2 do bytes = bytes + #payload[at] end
  return bytes
end

-- Returns the reply as a function, so that each claimed task is sent as the very JSON that is saved.
local function encode_claims(reply)
  return function()
    for i, task in ipairs(reply.tasks) do reply.tasks[i] = db.saved(task) end
    local texts = { reply.ids, reply.tasks, reply.payloads }
    return with_texts({ now = current.now, revision = current.config.revision }, texts)
  end
end

-- Returns how many of a line's jobs one worker may take, so that a burst spreads over the fleet.
local function share_of(line)
  return math.ceil(jobs.size(line) / math.max(math.min(workers.alive(), workers.serving(line)), 1))
end

-- Returns the lines that the worker can take jobs from, and how many jobs it may take.
local function lines_for(worker, capacity)
  local can_run, lines, share = workers.runnable_by(worker), {}, 0
  for line in pairs(jobs.lines()) do
    local subagent, of_suspects = jobs.parse_line(line)
    if not of_suspects and can_run(subagent) then
      local count = capacity > 1 and share_of(line) or 1 -- a worker that takes only one job need not count the line
      if count > 0 then lines[#lines + 1], share = line, share + count end
    end
  end
  return lines, share
end

local function is_paused(task)
  return task.model and pools.is_paused(task.model)
end

local function claim(a, reply)
  local find_lines = a.suspects and jobs.next_suspects or lines_for
  local claimed, bytes, lines, share = reply.tasks, 0, find_lines(a.worker, a.capacity)
  local most, may_start = math.min(a.capacity, CLAIMS_A_CALL, share), exits.screen(is_paused)
  local function has_room() return #claimed < most and bytes < CLAIM_BYTES_A_CALL and not deferred.over_limit() end
  local function take(task)
    if may_start(task) then
      bytes = bytes + add_claim(reply, task)
    elseif not exits.end_if_doomed(task) then
      admission.requeue(task)
    end
    return has_room()
  end
  while has_room() and jobs.take(lines, most - #claimed, take) do end -- luacheck: ignore 542 563
  if claimed[1] then start_claims(claimed, a.worker, a.nonce) end
end

-- Answers a resend with the claims that the first call made, which are those with its nonce in their tokens.
local function repeat_claims(a, reply)
  local by_token = {}
  for _, id in ipairs(call('SMEMBERS', key('held', a.worker))) do
    by_token[tasks.peek(id).token or ''] = id
  end
  for i = 0, CLAIMS_A_CALL - 1 do
    local id = by_token[a.nonce .. '-' .. i]
    if id then add_claim(reply, tasks.get(id)) end
  end
end

-- Takes a worker's `outcomes`, and claims up to `capacity` tasks for it. An outcome with no state hands its task back.
-- Calls are numbered, so that a resend gets the same claims. With `suspects`, it claims one group of suspects instead.
--   in:      {worker, call, nonce, capacity, outcomes, suspects?}
--   reply:   {texts, now, revision}. `texts` is three lists: the tasks' ids, their records as JSON, and their payloads,
--            each as names and values in turn. `revision` is that of the settings
--   refuses: nothing
define_json('exchange', ACCEPTED, function(a)
  apply_outcomes(a.outcomes)
  deferred.reset_limit()
  deferred.run()
  deferred.reset_limit()
  -- A worker with no lease would claim tasks that nobody recovers. Its next heartbeat puts the wake token back.
  local reply, leased = new_reply(), workers.has_lease(a.worker)
  if leased then jobs.restore_wake_tokens() end
  if a.capacity > 0 and leased then
    local worker = workers.get(a.worker)
    if a.call > (worker.call or 0) then
      claim(a, reply)
      if reply.tasks[1] then worker.call = a.call end
    else
      repeat_claims(a, reply)
    end
  end
  return encode_claims(reply)
end)

-- Claims one task for a worker that has none. A worker sends this right behind its blocking pop, so that a task arrives
-- with the wake-up. A worker that has tasks gets nothing, since it may by now be full, or have a blocked event loop.
--   in:      worker, nonce
--   reply:   as `exchange`
--   refuses: nothing
define('claim_if_idle', ACCEPTED, function(worker, nonce)
  local reply, claimed_id = new_reply(), call('SRANDMEMBER', key('held', worker))
  local repeated = claimed_id and tasks.claimed(claimed_id, nonce .. '-0')
  if repeated then
    add_claim(reply, repeated)
  elseif not claimed_id and workers.has_lease(worker) then
    jobs.restore_wake_tokens()
    claim({ worker = worker, nonce = nonce, capacity = 1 }, reply)
  end
  return encode_claims(reply)
end)

-- === Entry points for a claimed task ===

-- Parks a task: it gives up its slot and its team seat while it waits, and stays with its worker.
--   in:      {id, token}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('park', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  admission.withdraw(task)
  if task.slot_at then pools.note_progress(task.model) end
  queues.free_slots({ task })
  sessions.free_seat(task)
  if task.state ~= 'parked' then telemetry.event('parked', { task }) end
  task.state = 'parked'
end)

-- Asks for a slot again for a parked task.
--   in:      {id, token}
--   reply:   whether it has one
--   refuses: CLAIM_LOST
define_json('resume', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  if task.state == 'parked' and not task.at then admission.admit({ task }) end
  task.has_news = nil
  deferred.run()
  return task.state == 'running'
end)

-- Saves a task's progress in one step: its `checkpoint`, its conversation from entry `start` on or its position in the
-- journal (`parts` and `new_part`), its checkout's `patch`, how many messages and notices it has read, and the exact
-- form of a handler's result (dispatcher/support/values.py), for which an empty text stands for none.
--   in:      {id, token, checkpoint?, start?, entries?, parts?, new_part?, patch?, changes?, mail_read?, inbox_read?,
--             activity?, exact_result?, saves?}, where `saves` is from the last reply
--   reply:   {saves, is_idle}. An idle task has no unread message or notice and no live child, and need not call `mail`
--   refuses: CLAIM_LOST
define_json('checkpoint', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token, true)
  local history = key('history', sessions.id(task))
  -- A failover can lose an earlier checkpoint. The count alone misses that if another one, sent meanwhile, has arrived.
  local has_gap = (task.saves or 0) < (a.saves or 0) or a.start and a.start > call('LLEN', history)
    or a.parts and not journal.save_position(task, a.parts, a.new_part)
  if has_gap then -- restart the task from what is left
    claims.take_back(task, false)
    refuse('CLAIM_LOST', 'task ' .. quote(task.id) .. ' starts again, since Redis has lost a part of its progress')
  end
  if a.checkpoint then tasks.set_payload(task, 'checkpoint', a.checkpoint) end
  if a.patch then checkouts.save(task, a) end
  if a.exact_result then
    tasks.set_payload(task, 'exact_result', a.exact_result)
    task.has_exact = a.exact_result ~= '' and '1' or nil
  end
  if a.start then
    if a.start == 0 then call('UNLINK', history) else call('LTRIM', history, 0, a.start - 1) end
    for _, each in ipairs(a.entries or {}) do call('RPUSH', history, each) end
  end
  task.mail_read, task.inbox_read = a.mail_read or task.mail_read, a.inbox_read or task.inbox_read
  task.activity, task.saves = a.activity or task.activity, plus(task.saves, 1)
  local is_idle = (task.open or 0) == 0 and mail.unread(task) == 0
    and call('LLEN', key('task-inbox', task.id)) == (task.inbox_read or 0)
  return { saves = task.saves, is_idle = is_idle }
end)

-- Ends a task as timed out. A worker's watchdog calls this, since the task's own code may never return.
--   in:      {id, token, code, message}
--   reply:   true
--   refuses: nothing
define_json('time_out', ACCEPTED, function(a)
  local task = tasks.claimed(a.id, a.token)
  if tasks.live(task) then exits.finish({ task }, 'timeout', a.code, a.message) end
end)

-- Checks that a running task may read or stop the task `target`.
--   in:      {id, token, target}
--   reply:   the target
--   refuses: CLAIM_LOST, NOT_FOUND
define_json('reach', READ, function(a)
  return replies.task(tasks.need(a.target, tasks.need_claim(a.id, a.token)))
end)

-- Notes that a running task is about to wait for the task `target`. A wait that would deadlock is refused as INVALID.
--   in:      {id, token, target}
--   reply:   the target
--   refuses: CLAIM_LOST, NOT_FOUND
define_json('begin_wait', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local target = tasks.need(a.target, task)
  if tasks.live(target) then waits.begin(task, target) end
  if trees.parent(target) == task then
    target.is_seen = '1'
    deferred.add('stop_waiting', target.id)
  end
  return replies.task(target)
end)

-- Notes that a running task has stopped waiting for `target`, although that task has not ended.
--   in:      {id, token, target}
--   reply:   true
--   refuses: nothing
define_json('give_up_wait', ACCEPTED, function(a)
  local task, target = tasks.claimed(a.id, a.token), tasks.get(a.target)
  if not (task and target) then return end
  call('HDEL', key('waited-by', target.id), task.id)
  -- An agent is told of an ended child whether it waits or not.
  if trees.parent(target) == task and not tasks.is_agent(task) then target.is_seen = nil end
end)

-- Charges usage that was not reserved. `totals` is all that this attempt has reported, so a resend charges nothing.
--   in:      {id, token, totals}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('report', ACCEPTED, function(a)
  local task, used = tasks.need_claim(a.id, a.token, true), {}
  local total = task.reported and accounts.unpack(task.reported) or accounts.nothing()
  for _, amount in ipairs(accounts.AMOUNTS) do used[amount] = math.max(a.totals[amount] - total[amount], 0) end
  accounts.add_up(total, used)
  task.reported = accounts.pack(total)
  local bill = budgets.new_bill(task, task.model, current.now, '')
  budgets.add_to_bill(bill, task, used)
  budgets.charge(bill)
  -- Check the budget here as well as in the sweep, which misses a parked task and may not be running.
  local since_sample = current.now - (task.sampled_at or task.started_at)
  if tasks.live(task) and since_sample >= current.config.budgetSampleIntervalMs then
    task.sampled_at = current.now
    exits.cancel_if_over_budget(task)
  end
end)

-- === Supervision: notices to parents about their long-running children ===

-- Returns the task whose parent is told about `task`. For a step that is its batch, and otherwise the task itself.
local function supervised(task)
  return task.item and trees.parent(task) or task
end

local function is_due(task, interval)
  if not tasks.live(task) or not task.token or tasks.is_batch(task) or current.now - task.started_at < interval then
    return false
  end
  local most = current.config.superviseMaxNoticesPerChild
  return (most == 0 or (task.reports or 0) < most)
    and (current.config.superviseNotifyOnNoProgress or task.activity ~= task.supervised)
end

-- Picks out the running tasks that are due a report, grouped by the parent that is to be told.
--   in:      {ids}
--   reply:   supervisor -> ids
--   refuses: nothing
define_json('supervision_due', READ, function(a)
  local groups = {}
  for _, id in ipairs(current.config.superviseEnabled and a.ids or {}) do
    local task = tasks.get(id)
    if is_due(task, current.config.superviseIntervalSeconds * 1000) then
      local child = supervised(task)
      local supervisor = (child.nested and 'task ' or 'request ') .. child.parent
      groups[supervisor] = groups[supervisor] or {}
      table.insert(groups[supervisor], id)
    end
  end
  return groups
end)

-- Posts one notice about the tasks of one parent, unless that parent has had one within the interval.
--   in:      {ids}
--   reply:   whether it did
--   refuses: nothing
define_json('supervise', ACCEPTED, function(a)
  local interval, children, named, about = current.config.superviseIntervalSeconds * 1000, {}, {}, nil
  for _, id in ipairs(a.ids) do
    local task = tasks.get(id)
    if is_due(task, interval) then
      about = supervised(task)
      if about ~= named[#named] then named[#named + 1] = about end
      local counter = trees.parent_record(about) or {}
      if current.now - (counter.supervised_at or 0) < interval then return false end
      children[#children + 1] = {
        task_id = id, description = task.description, subagent = task.subagent,
        running_ms = current.now - task.started_at, activity = task.activity, before = task.supervised,
        report = (task.reports or 0) + 1,
      }
      task.supervised, task.reports = task.activity, plus(task.reports, 1)
    end
  end
  if not about then return false end
  local counter = trees.parent_record(about) or {}
  counter.supervised_at = current.now
  local notices_before = about.notice
  mail.notify(about, { kind = 'supervision', task_id = children[1].task_id, children = cjson.encode(children) })
  if about.notice ~= notices_before then mail.share_notice(about, named) end
  return true
end)

return claims
