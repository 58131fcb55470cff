-- Ends tasks, and hands what they free to the tasks that wait for it.
-- There is one way out: completion, error, cancel, timeout, expiry and a lost worker all end in `exits.finish`.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local telemetry = require('lib.telemetry')
local approvals = require('model.approvals')
local index = require('model.index')
local journal = require('model.journal')
local mail = require('model.mail')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local keys = require('scheduling.keys')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local replies = require('scheduling.replies')
local budgets = require('metering.budgets')
local calls = require('metering.calls')
local admission = require('lifecycle.admission')
local messages = require('lifecycle.messages')
local retries = require('lifecycle.retries')

local current, call, key, next_number, signal = db.current, db.call, db.key, db.next_number, db.signal
local plus, digits = db.plus, db.digits
local quote, clip = check.quote, check.clip
local define, ACCEPTED = entry.define, entry.ACCEPTED

local exits = {}

-- Frees an ended task's team seat, and passes its session's turn on. The next task of the session is admitted at once,
-- so that it can compete for the slot that this one frees.
local function end_turn(task)
  sessions.free_seat(task)
  local session = sessions.get(task.session)
  if not session or session.active ~= task.id then return end
  session.active, session.turn_at = nil, current.now
  blocking.wakers.session(session.id)
end

-- Leaves in an ended task's journal only what a manual retry should find.
local function close_journal(task)
  if task.state == 'completed' then return journal.delete(task) end
  local is_own_failure = task.started_at and task.state ~= 'cancelled' and task.error_code ~= 'worker_lost'
  if is_own_failure then journal.drop_answers(task) end
end

-- Frees what ended tasks hold: their slots, reservations, team seats, sessions' turns and keys. They share a spec.
function exits.release(list)
  local has_run, has_key = false, list[1].key
  for i = 1, #list do has_run = has_run or (list[i].slot_at and list[i].started_at) end
  if has_run then pools.note_progress(list[1].model) end
  queues.free_slots(list)
  for i = 1, #list do
    local task = list[i]
    if task.reservations or task.waits then calls.close_all(task) end
    if task.has_mail or task.has_notices or task.is_message then messages.close(task) end
    if task.journal then close_journal(task) end
    if has_key then keys.release(task) end
    if task.session then end_turn(task) end
    signal('task', task.id)
  end
  if list[1].item then keys.note_stopped(list) end
end

-- Submits the task that tells the role's onEnd of a task's end.
local function report_end(task)
  local report = admission.create_for_fleet({
    task_id = 'end-' .. admission.new_id(), subagent = current.config.onEnd, tenant = task.tenant,
    prompt = 'The end of ' .. task.id, ended = cjson.encode(replies.task(task)), waiter_ttl_ms = constants.MAX_MS,
  })
  report.on_end, task.on_end = task.on_end, report.id
end

-- Ends tasks that share a spec, and tells their parent. A task that a worker still runs keeps its slot until that
-- worker lets go or loses its lease. Otherwise the provider would see more calls than the limit.
function exits.finish(list, state, code, message)
  local now, let_go, has_key = current.now, {}, list[1].key
  message = message and clip(message, constants.MAX_DESCRIPTION_BYTES)
  for i = 1, #list do
    local task = list[i]
    if task.at then admission.withdraw(task) end
    if task.expires_at or task.queued_at then queues.stop_expiry(task) end
    task.state, task.ended_at = state, now
    if code then task.error_code, task.error_message = code, message end
    if code == 'exception' then task.exception = ((message or ''):sub(1, 100) .. ':'):match('^([%w_]+) ?[:(]') end
    if task.asking then approvals.close(task, 'withdrawn') end
    if task.pins or task.after then blocking.drop_dependencies(task) end
    if task.is_awaited then
      call('UNLINK', key('waited-by', task.id))
      task.is_awaited = nil
    end
    if task.team then sessions.leave_team(task) end
    if has_key then keys.remove(task) end
    if task.has_children and state ~= 'completed' then deferred.add('cancel_children', task.id) end
    if task.lines then deferred.add('review_provider_batches', task.id) end
    if task.nested or task.has_children then retries.note_end(task) end
    if task.token then
      task.waiting = nil
      if task.item then keys.note_stopping(task) end
      signal('worker', task.worker)
      signal('task', task.id)
    else
      let_go[#let_go + 1] = task
    end
  end
  trees.close(list)
  mail.notify_end(list)
  tasks.start_retention(list)
  telemetry.event(state, list)
  telemetry.count('ended', list[1].model, state, #list)
  telemetry.observe('run_ms', list, 'started_at')
  if let_go[1] then exits.release(let_go) end
  if not current.config.onEnd or list[1].nested then return end
  for i = 1, #list do
    if list[i].reports_end then
      tasks.mark_read(list[i]) -- nobody waits for its result
    elseif not (list[i].is_page or tasks.is_erased(list[i])) then -- a page is only a part of a `map`
      entry.isolate(report_end, list[i])
    end
  end
end

-- === Cancels, deadlines and spent budgets ===

local function expire(task)
  local why = 'it did not start on ' .. task.model .. ' within ' .. digits(current.now - task.created_at) .. ' ms'
  if not task.expires_at then why = why .. ', and nothing there has moved for waiterTtlMs' end
  exits.finish({ task }, 'timeout', 'waiter_timeout', why)
end

local function cancel_with_parent(task)
  exits.finish({ task }, 'cancelled', 'parent_ended', 'a task above it was stopped or failed')
end

local function cancel_with_request(task)
  exits.finish({ task }, 'cancelled', 'cancelled', 'its request was cancelled')
end

local function cancel_as_replaced(task)
  exits.finish({ task }, 'cancelled', 'replaced', 'a later task with its key has replaced it')
end

function exits.cancel_with_batch(step)
  exits.finish({ step }, 'cancelled', 'parent_ended', 'its batch was stopped')
end

function exits.cancel_as_erased(task)
  exits.finish({ task }, 'cancelled', 'cancelled', 'it was erased')
end

-- Cancels a task that has never started, if its request's budget is spent. Returns whether it did.
local function cancel_if_spent(task)
  local why = not task.started_at and not tasks.is_batch(task) and budgets.spent(task.request)
  if why then exits.finish({ task }, 'cancelled', 'budget_exceeded', why) end
  return why and true or false
end

function exits.cancel_if_over_budget(task)
  local why = budgets.exceeded(task)
  if why then exits.finish({ task }, 'cancelled', 'budget_exceeded', why) end
  return why ~= nil
end

-- A task is doomed if it has expired or been cancelled, but no sweep or deferred step has reached it yet. It must not
-- start. Returns the function that should end such a task, and a false value for any other.
local function ending_for(task)
  if tasks.is_erased(task) then return exits.cancel_as_erased end
  if task.expires_at and task.expires_at <= current.now then return expire end
  if task.seq <= (trees.request(task.request).cancelled_upto or 0) then return cancel_with_request end
  if task.nested and trees.has_stopped_ancestor(task) then return cancel_with_parent end
  if task.key and keys.is_replaced(task) then return cancel_as_replaced end
  return not task.started_at and not tasks.is_batch(task) and budgets.spent(task.request) and cancel_if_spent
end

-- Returns a function that says whether a task may start: it is not doomed, and `must_wait(task)` is false. Once a new
-- task has passed, so do the later ones that share its spec. Use the function for one list of tasks only.
function exits.screen(must_wait)
  local passed = {} -- spec -> the sequence number of a task that passed
  return function(task)
    local earlier = passed[task.spec]
    if earlier and earlier <= task.seq and not task.expires_at then return true end
    if ending_for(task) or must_wait(task) then return false end
    if not task.started_at then passed[task.spec] = task.seq end
    return true
  end
end

-- Ends a task if it is doomed, and returns whether it did.
function exits.end_if_doomed(task)
  local doom = ending_for(task)
  if doom then doom(task) end
  return doom
end

-- Returns the child that a submission under `parent` gave. If `parent` is a manual retry, that can be a live child of
-- the stopped task that it retries. Such a child is ended first: it is about to be cancelled anyway.
function exits.end_if_orphaned(child, parent)
  if child.parent ~= parent and tasks.live(child) and trees.has_stopped_ancestor(child) then
    cancel_with_parent(child)
  end
  return child
end

-- Ends a task whose fixed deadline to start has passed.
function deferred.kinds.expire_task(id)
  local task = tasks.get(id)
  if task and task.expires_at and task.expires_at <= current.now then expire(task) end
end

-- Ends the model's waiters and jobs that have been stuck for waiterTtlMs.
function deferred.kinds.expire(model, after)
  local pool, oldest_kept = pools.get(model), current.now - current.config.waiterTtlMs + 1
  if not (pool.state.waiting or pool.used > 0) or queues.stuck_since(model) >= oldest_kept then return end
  -- The index cannot skip waiters that have their own deadline, so a long search is not begun again for each refusal.
  local since_long_search = math.abs(current.now - (pool.state.long_expiry_at or 0))
  if not after and since_long_search < current.config.waiterSweepIntervalMs / 2 then return end
  local stuck = {}
  for _, group in ipairs(index.all_groups({ state = 'pending', model = model })) do
    local is_stuck = not group.waiting_on and queues.stuck_since(model, group.subagent) < oldest_kept
    if is_stuck then stuck[#stuck + 1] = group end
  end
  after = index.visit(stuck, after, function(task)
    if task.created_at >= oldest_kept then return true end
    if not task.started_at and (queues.deadline(task) or math.huge) <= current.now then expire(task) end
  end)
  if after then
    pool.state.long_expiry_at = current.now
    deferred.add('expire', model, after)
  end
end

-- Fails a task that no worker can run, and that a caller is waiting for (`admission.hold`).
function deferred.kinds.fail_held(id)
  local task = tasks.get(id)
  if not task or task.at ~= 'no_worker' then return end
  local why = workers.why_lacking(task.subagent)
  exits.finish({ task }, 'error', 'config', 'no live worker can run subagent ' .. quote(task.subagent) .. ': ' .. why)
end

-- Cancels a task and everything below it. A task that has ended stays as it is, but its live descendants are cancelled.
local function stop(id, code, message)
  local task = tasks.need(id)
  if tasks.live(task) then
    exits.finish({ task }, 'cancelled', code, message)
  elseif task.has_children then
    deferred.add('cancel_children', id)
  end
  return task
end

function deferred.kinds.cancel_children(id)
  while not deferred.over_limit() do
    local child_id = call('SPOP', key('open', id))
    if not child_id then return end
    local child = tasks.get(child_id)
    if tasks.live(child) then cancel_with_parent(child) else deferred.add('cancel_children', child_id) end
  end
  deferred.add('cancel_children', id)
end

function deferred.kinds.cancel_request(request, after)
  local upto = trees.request(request).cancelled_upto or 0
  after = index.visit(index.all_groups({ state = 'live', request = request }), after, function(task)
    if task.seq > upto then return true end
    if tasks.live(task) then cancel_with_request(task) end
  end)
  if after then deferred.add('cancel_request', request, after) end
end

function deferred.kinds.cancel_replaced(subject)
  while not deferred.over_limit() do
    local task = keys.next_replaced(subject)
    if not task then return end
    cancel_as_replaced(task)
  end
  deferred.add('cancel_replaced', subject)
end

-- Cancels a request's tasks that have never started, if its budget is spent.
function deferred.kinds.cancel_unstarted(request, after)
  if not budgets.spent(request) then return end
  after = index.visit(index.all_groups({ state = 'pending', request = request }), after, function(task)
    if tasks.live(task) then cancel_if_spent(task) end
  end)
  if after then deferred.add('cancel_unstarted', request, after) end
end

-- Stops a task and everything below it.
--   in:      id
--   reply:   the task
--   refuses: NOT_FOUND
define('cancel', ACCEPTED, function(id)
  return replies.task(stop(id, 'cancelled', 'it was cancelled'))
end)

-- Stops a task like `cancel`, with an error code that tells the parent that the conversation can go on.
--   in:      id
--   reply:   the task
--   refuses: NOT_FOUND
define('interrupt', ACCEPTED, function(id)
  return replies.task(stop(id, 'interrupted', 'it was interrupted; a message wakes its session'))
end)

-- Cancels the tasks that a request has now. Unless it is closed (`set_budget`), it can be given new tasks afterwards.
--   in:      request
--   reply:   how many tasks were live
--   refuses: nothing
define('cancel_request', ACCEPTED, function(request)
  check.id('parent', request)
  local live = index.count_live_in(request)
  if live > 0 then
    trees.request(request).cancelled_upto = next_number()
    deferred.add('cancel_request', request)
  end
  return live
end)

-- Ends some expired waiters. A caller that waits for a task gives its id, and that task is then checked against
-- syncPromptTimeoutMs too: once every worker is gone, nobody else would end it.
--   in:      id?
--   reply:   whether there may be more deadlines to see to. What is left of stuck queues is a deferred step
--   refuses: nothing
define('expire', ACCEPTED, function(id)
  local task = id and tasks.get(id)
  if task and task.started_at and (queues.deadline(task) or math.huge) <= current.now then
    local why = 'it did not finish within syncPromptTimeoutMs, ' .. digits(current.config.syncPromptTimeoutMs) .. ' ms'
    exits.finish({ task }, 'timeout', 'sync_timeout', why)
  end
  if deferred.run_due() == 0 then return true end
  deferred.reset_limit()
  for _, model in ipairs(pools.models()) do deferred.add('expire', model) end
  return false
end)

-- === Letting the next tasks go on ===

local function belongs_elsewhere(task)
  return admission.new_model(task) or admission.hold_for(task)
end

-- Hands a model's free slots to its waiters. A waiter that should end, move or be held instead gets none.
function deferred.kinds.promote(model)
  while not deferred.over_limit() do
    local granted, stopped = queues.hand_out(model, exits.screen(belongs_elsewhere))
    if not granted then
      -- Wake the producers that wait at a full queue: one of them may have a task that can start.
      return pools.free_slots(pools.get(model)) > 0 and signal('room', model)
    end
    admission.proceed(granted)
    for _, task in ipairs(stopped) do
      if not exits.end_if_doomed(task) then admission.admit({ task }) end
    end
  end
  deferred.add('promote', model)
end

-- Admits or cancels the first task that depends on an ended task. It goes by rank, since the first task to be admitted
-- takes a free slot or its session's turn.
function blocking.wakers.dependency(id)
  local dependency = tasks.get(id)
  local task = dependency and not tasks.live(dependency) and blocking.first('dependency', id)
  if not task then return false end
  blocking.remove_dependant(task, id)
  if dependency.state == 'completed' then
    task.blockers = plus(task.blockers, -1)
    if task.at == 'dependency' then admission.readmit(task) end
  else
    local why = 'its dependency ' .. quote(dependency.id) .. ' ended as ' .. dependency.state
    exits.finish({ task }, 'cancelled', 'dependency_failed', why)
  end
  return true
end

return exits
