-- Accepts tasks (`admission.create`), and moves them towards running (`admission.admit`).
--
-- `task.at` says where a task is on that way:
--   a reason   blocked (scheduling/blocking.lua lists the reasons)
--   queue      waiting for a slot (scheduling/queues.lua)
--   job        with its slot, waiting for a worker (scheduling/jobs.lua)
--   worker     running (lifecycle/claims.lua)
-- A task that is parked or has ended is nowhere.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local telemetry = require('lib.telemetry')
local approvals = require('model.approvals')
local content = require('model.content')
local journal = require('model.journal')
local mail = require('model.mail')
local sessions = require('model.sessions')
local settings = require('model.settings')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local keys = require('scheduling.keys')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local waits = require('scheduling.waits')
local budgets = require('metering.budgets')
local periods = require('metering.periods')
local retention = require('lifecycle.retention')

local current, call, key, next_number, signal = db.current, db.call, db.key, db.next_number, db.signal
local plus, digits = db.plus, db.digits
local refuse, quote = check.refuse, check.quote

local admission = {}

-- === Moving tasks ===

-- Returns the reason and the subject of the hold that a task belongs in, if it could not use a slot now. A parked task
-- has its worker already.
function admission.hold_for(task)
  if task.token then return nil end
  if task.line then return 'provider_batch' end
  local wants_line = task.ways and task.ways:find('batch') and not task.has_answer
  if wants_line and trees.request(task.request).lines_full then return 'provider_batch', task.parent end
  if workers.all_lack(task.subagent) then return 'no_worker', task.subagent end
  local is_exempt = task.lane or task.reports_end or task.has_answer
  local holder = task.model and not is_exempt and periods.spent_holder(task.tenant)
  if holder and not trees.fails_fast(task) then return 'tenant_budget', holder end
end

-- Puts a task in a hold. It must have no slot, and be waiting nowhere else. A new task that a caller is waiting for
-- fails instead. One that has started waits until syncPromptTimeoutMs, since its worker may only be restarting.
function admission.hold(task, reason, subject)
  if reason == 'provider_batch' then mail.signal_steps(trees.parent(task)) end -- its batch may take up another item
  if subject then blocking.block(task, reason, subject) else task.at = reason end
  if not task.started_at and trees.fails_fast(task) then deferred.add('fail_held', task.id) end
end

-- Returns the model that a task must move to, since its subagent has moved there. A task that has started stays where
-- it is, unless that model is down.
function admission.new_model(task)
  local model = task.model and not task.token and settings.moved_to(task.subagent, task.model)
  return model and (not task.started_at or pools.is_down(task.model)) and model or nil
end

-- Moves on tasks that have just got their slots. They become jobs, but a parked task resumes on the worker that has it.
function admission.proceed(list)
  local unclaimed = {}
  for i = 1, #list do
    local task = list[i]
    if task.token then
      task.state, task.at, task.progress_at = 'running', 'worker', current.now
      pools.note_progress(task.model)
      telemetry.event('resumed', { task })
      signal('task', task.id)
    else
      unclaimed[#unclaimed + 1] = task
    end
  end
  jobs.offer(unclaimed)
end

-- Gives the task its session's turn if that is free. Returns whether the task has the turn.
local function take_session_turn(task)
  local session = sessions.get(task.session)
  session.active = session.active or task.id
  sessions.set_idle(session, false)
  return session.active == task.id
end

-- Blocks a task if it has to wait for its dependencies, its session, its key or its team. Returns whether it did. All
-- tasks take these in one order, so they cannot deadlock. A task on a team's board has yet to get its session.
local function block_for_others(task)
  if task.blockers then
    task.at = 'dependency'
  elseif task.session and not take_session_turn(task) then
    blocking.block(task, 'session', task.session, task.seq)
  elseif task.key and task.subagent and not keys.take(task) then
    sessions.free_seat(task)
    blocking.block(task, 'key', keys.subject(task), task.seq)
  elseif task.team and not task.seat then
    blocking.block(task, task.member and 'team_cap' or 'member', task.team)
    sessions.wake_team(task.team)
  else
    return false
  end
  return true
end

-- Moves tasks as far as they can go: they end up blocked, in the queue or among the jobs. They share a spec, and are
-- nowhere. Give a parked task in a list of its own. A batch needs no slot.
function admission.admit(list)
  local ready, first, new_model, has_key = {}, list[1], admission.new_model(list[1]), list[1].key
  for i = 1, #list do
    local task = list[i]
    if new_model then tasks.change_spec(task, { model = new_model }) end
    if not ((task.blockers or task.session or task.team or has_key) and block_for_others(task)) then
      if first.model and not task.started_at then queues.start_expiry(task) end
      ready[#ready + 1] = task
    end
  end
  if not ready[1] then return end
  local reason, subject = admission.hold_for(first)
  if reason then
    for _, task in ipairs(ready) do admission.hold(task, reason, subject) end
  else
    admission.proceed(first.model and queues.enter(ready) or ready)
  end
end

-- Takes a task out of wherever it is.
function admission.withdraw(task)
  local at = task.at
  if at == 'queue' then
    queues.leave(task)
  elseif at == 'job' then
    jobs.withdraw(task)
  elseif at and at ~= 'worker' then
    blocking.unblock(task)
  end
  task.at = nil
end

-- Withdraws a task, and admits it anew.
function admission.readmit(task)
  admission.withdraw(task)
  admission.admit({ task })
end

-- Sends a task that has a slot and is nowhere back to the queue, at its old rank, since its model has been paused.
function admission.requeue(task)
  queues.free_slots({ task })
  queues.enter({ task })
end

-- === Waking blocked tasks ===

-- Admits a task whose delay, or wait for its next attempt, is over.
function deferred.kinds.admit_due(argument)
  local task = tasks.get(argument:match(' (.*)$'))
  if task and task.due_at and task.due_at <= current.now then admission.readmit(task) end
end

-- Gives a session's turn, if that is free, to the next task that waits for it.
function blocking.wakers.session(id)
  local session = sessions.get(id)
  if not session or session.active then return false end
  local task = blocking.first('session', id)
  if task then admission.readmit(task) else sessions.set_idle(session, true) end
  return false
end

-- Gives a key, if that is free, to the next task that waits for it.
function blocking.wakers.key(subject)
  local task = not keys.holder(subject) and blocking.first('key', subject)
  if task then admission.readmit(task) end
  return false
end

-- Admits the first task of a hold again, unless it would only come back to the same hold.
local function release_from(reason, subject)
  local task = blocking.first(reason, subject)
  if not task then return false end
  local next_reason, next_subject = admission.hold_for(task)
  if next_reason == reason and next_subject == subject then return false end
  admission.readmit(task)
  return true
end

function blocking.wakers.no_worker(subagent)
  return release_from('no_worker', subagent)
end

function blocking.wakers.tenant_budget(holder)
  return release_from('tenant_budget', holder)
end

-- Ends the wait for a worker, a new day or a provider of a task that has just begun to fail fast (`trees.fails_fast`).
-- Then does the same for its children.
function deferred.kinds.stop_waiting(id, after)
  local task = tasks.get(id)
  if not (tasks.live(task) and trees.fails_fast(task)) then return end
  local at = not after and task.at
  if at == 'no_worker' or at == 'tenant_budget' or (at == 'queue' and pools.is_down(task.model)) then
    admission.readmit(task)
  elseif task.waiting then
    signal('task', id)
  end
  if not task.open then return end
  local child_id, seq = deferred.next_after(key('children', id), after)
  if not child_id then return end
  deferred.add('stop_waiting', child_id)
  deferred.add('stop_waiting', id, seq)
end

-- === Following changes of workers and limits ===

-- Takes the slots back from the jobs of a subagent that no worker can run.
function deferred.kinds.set_jobs_aside(line)
  local subagent = jobs.parse_line(line)
  local function set_aside(task)
    queues.free_slots({ task })
    if task.signature == subagent then -- the workers of that version have gone, so any other may try
      task.signature = nil
      admission.admit({ task })
    else
      admission.hold(task, 'no_worker', subagent)
    end
    return true
  end
  if workers.all_lack(subagent) and jobs.take({ line }, 20, set_aside) then deferred.add('set_jobs_aside', line) end
end

-- Takes the slots back from the jobs of a model that has been paused.
function deferred.kinds.requeue_jobs(model, cursor)
  local page = call('SSCAN', key('slots', model), digits(cursor or 0), 'COUNT', 20)
  for _, id in ipairs(page[2]) do
    local task = tasks.get(id)
    if task and task.at == 'job' and pools.is_paused(model) then
      admission.withdraw(task)
      admission.requeue(task)
    end
  end
  if tonumber(page[1]) ~= 0 then deferred.add('requeue_jobs', model, tonumber(page[1])) end
end

-- Moves a model's jobs whose subagent now has another model, and then reviews the model's waiters.
function deferred.kinds.review_jobs(model, cursor)
  local page, moving = call('SSCAN', key('slots', model), digits(cursor or 0), 'COUNT', 20), {}
  for _, id in ipairs(page[2]) do
    local task = tasks.get(id)
    if task and task.at == 'job' and admission.new_model(task) then moving[#moving + 1] = task end
  end
  table.sort(moving, function(a, b) return pools.rank(a) < pools.rank(b) end)
  for _, task in ipairs(moving) do
    queues.free_slots({ task })
    admission.readmit(task)
  end
  if tonumber(page[1]) ~= 0 then return deferred.add('review_jobs', model, tonumber(page[1])) end
  deferred.kinds.review_waiters(model, -2 ^ 53)
end

-- Admits a model's waiters anew, in order, if their subagent has moved or an outage has changed their rank.
function deferred.kinds.review_waiters(model, after)
  local waiters = key('waiters', model)
  while not deferred.over_limit() do
    local _, rank = deferred.next_after(waiters, after)
    if not rank then return end
    for _, id in ipairs(call('ZRANGEBYSCORE', waiters, digits(rank), digits(rank))) do -- steps can share a rank
      local task = tasks.get(id)
      if task and (admission.new_model(task) or pools.rank(task) < rank) then admission.readmit(task) end
    end
    after = rank
  end
  deferred.add('review_waiters', model, after)
end

-- After a worker has come or gone, sets aside the jobs that no worker can run, and wakes the tasks that one now can.
function deferred.kinds.match_workers()
  for line in pairs(jobs.sizes()) do
    if workers.all_lack((jobs.parse_line(line))) then deferred.add('set_jobs_aside', line) end
  end
  for subagent in pairs(blocking.without_workers()) do
    if workers.serving(subagent) > 0 then blocking.wake('no_worker', subagent) end
  end
end

-- === Accepting tasks ===

local TASKS_A_LIST, PAYLOAD_BYTES_A_LIST = 500, 1048576

-- Returns a hash of the options `a` and a prompt. If the parent is a manual retry, its origin stands in for it, so that
-- its children match those of the task that it retries.
local function fingerprint_of(a, subagent, position, prompt)
  local parent = position.caller and trees.origin_id(position.caller) or a.parent or ''
  local parts = { subagent or '', parent, a.session or '', a.cwd or '', table.concat(a.after or {}, '\t') }
  for _, input in ipairs(a.inputs or {}) do parts[#parts + 1] = input.name .. '\t' .. input.digest end
  return redis.sha1hex(cjson.encode(parts) .. #prompt .. ':' .. prompt .. (a.schema or '')):sub(1, 16)
end

-- Returns whether there is more to compare in a repeated submission than its subagent, its parent and its prompt.
local function needs_fingerprint(a, position, team)
  return position.nested or team or a.session or a.cwd or a.schema or (a.after or {})[1] or (a.inputs or {})[1]
end

-- Refuses a submission unless it repeats the one that made `task`. A fingerprint leaves the prompt out, so that tasks
-- can share a spec, but one that was stored before format 3 covers it.
local function check_repeat(task, a, subagent, position, team, prompt)
  local is_same
  if task.fingerprint then
    is_same = task.fingerprint == fingerprint_of(a, subagent, position, '')
      or task.fingerprint == fingerprint_of(a, subagent, position, prompt)
  else
    is_same = not needs_fingerprint(a, position, team) and task.subagent == subagent and task.parent == position.parent
  end
  if is_same and tasks.prompt(task) == prompt and task.tenant == position.tenant and task.key == a.key then return end
  refuse('CONFLICT', 'task ' .. quote(task.id) .. ' already exists with other content')
end

-- Returns the failed child that `a.redoes` names, which the new child replaces. If that child has a manual retry under
-- another parent, returns nil and that retry, which then serves as the child.
local function find_child_to_redo(a, position, subagent)
  local failed = a.redoes and position.caller and tasks.get(a.redoes)
  -- A step names one from an earlier run of `map`. A run in between may have redone that, and left no note of it.
  while position.batch and failed and failed.retried_as do failed = tasks.get(failed.retried_as) end
  if not (failed and failed.error_code) or failed.tenant ~= position.tenant or failed.subagent ~= subagent then
    return nil
  end
  local retry = failed.retried_as and tasks.get(failed.retried_as)
  if not (retry and retry.retry_of == failed.id) then return failed end
  return nil, retry.parent ~= position.parent and retry or nil
end

-- Checks the key of a submission. Returns the task that it joins, or else nil and whether the key is held.
local function check_key(a, position, id)
  local subject, caller = keys.subject({ tenant = position.tenant, key = a.key }), position.caller
  keys.check_ancestors(a.key, position)
  local joined = a.on_conflict == 'join' and keys.join(subject, id, caller)
  if joined then return joined end
  local holder = keys.holder(subject)
  -- An agent waits for each of its children, without saying so.
  local will_wait = caller and tasks.is_agent(caller) and tasks.live(holder) and a.on_conflict ~= 'replace'
  if will_wait then waits.refuse_circle(caller, holder) end
  return nil, holder ~= nil
end

-- Returns how many of the ids from index `from` on are new, up to `most`. The first is known to be new. An id also
-- counts as used while a session has it.
local function count_new(ids, from, most)
  local names, seen, count = {}, { [ids[from] or ''] = true }, 1
  for i = from + 1, from + most - 1 do
    local id = ids[i]
    if seen[id] or tasks.record.loaded[id] then break end
    names[2 * count - 1], names[2 * count], seen[id], count = key('task', id), key('session', id), true, count + 1
  end
  current.work = current.work + count / 4
  return count > 1 and redis.call('EXISTS', unpack(names)) == 0 and count or 1
end

-- Returns what a submission stores beside each task's record, as names and values in turn, and the size of all that.
local function payload_of(a, position)
  local payload, bytes = {}, 1
  local trace = a.trace or (position.batch and tasks.payload(position.batch, 'trace'))
  for field, text in pairs({
    schema = a.schema, cwd = a.cwd, trace = trace,
    exact = a.exact, decimal_commas = a.decimal_commas, ended = a.ended, shared_chars = a.shared_chars,
  }) do
    payload[#payload + 1], payload[#payload + 2], bytes = field, text, bytes + #text
  end
  return payload, bytes
end

function admission.new_id()
  return redis.sha1hex(current.ns .. ':' .. next_number() .. ':' .. current.now):sub(1, 32)
end

-- Checks new tasks against the limits, stores them and admits them. They have the options `a`, which are the checked
-- fields of `submit`, and go to `position` in a tree (model/trees.lua). `team` is set if they are assigned to a team.
-- `ids` and `prompts` are parallel lists. Without an id, a task gets a new one.
--
-- It accepts as many of the entries `from` to `to` as it can treat alike, and returns those tasks. There is at least
-- one, unless the first is refused. A repeated submission gives the earlier task, in a list of one,
-- and so does one that joins a task.
function admission.create_list(a, position, team, ids, prompts, from, to)
  local route = a.subagent == tasks.BATCH and { id = tasks.BATCH } or a.subagent and settings.route(a.subagent) or {}
  position.tenant = trees.resolve_tenant(position, a.tenant)
  local earlier = ids[from] and tasks.get(ids[from])
  if earlier then
    check_repeat(earlier, a, route.id, position, team, prompts[from])
    local failed_in_earlier_run = position.batch and earlier.state ~= 'completed' and earlier.run ~= position.batch.run
    if not failed_in_earlier_run then return { earlier } end
    if earlier.token or earlier.line then
      refuse('STILL_RUNNING', 'task ' .. quote(earlier.id) .. ' has not stopped yet')
    end
  end
  local failed, retry
  if not earlier then failed, retry = find_child_to_redo(a, position, route.id) end
  if retry then return { retry } end
  -- The name of a disbanded team can be taken by another request, and so by another tenant.
  if team and (team.request ~= position.request or team.tenant ~= position.tenant or team.disbanding) then
    refuse('NOT_FOUND', 'team ' .. quote(team.id) .. ' is gone')
  end

  local joined, key_is_held
  if a.key then joined, key_is_held = check_key(a, position, ids[from]) end
  if joined then return { joined } end
  local source = a.session and sessions.source(a.session, route.id, position)
  if source and not position.accepted_before then sessions.need_conversation(source) end
  local dependencies, blocked
  if a.after then dependencies, blocked = blocking.find_dependencies(a.after, position) end
  local starts_session = not (source or team or route.id == tasks.BATCH)
  local payload, payload_bytes = payload_of(a, position)
  local most = math.min(to - from + 1, TASKS_A_LIST, math.ceil(PAYLOAD_BYTES_A_LIST / payload_bytes))
  local redone = failed or earlier -- a failed child, or a step that failed in an earlier run of its batch
  if not starts_session or redone or a.after or a.inputs or (a.on_conflict or 'queue') ~= 'queue' then most = 1 end
  budgets.check_request(position.request, starts_session and 1 or 0)
  if not (position.nested or position.for_fleet) then budgets.check_periods(position.tenant) end
  local sync, delay_ms = a.sync and not position.nested, plus(a.delay_ms, 0)
  blocked = blocked or delay_ms or team or key_is_held or (source and (source.team or sessions.busy(source)))
  if route.model and not blocked and not sync then most = math.min(most, queues.check_room(route, position)) end
  if a.inputs then content.need_inputs(a.inputs) end
  if most > 1 then most = count_new(ids, from, math.min(most, budgets.sessions_left(position.request))) end

  -- A program's work is long, so it goes on where it was, unless a later task has added to its conversation.
  local resumes = redone and route.kind == 'program' and starts_session and not redone.followed_by
  local give_session = resumes and sessions.hand_over(redone)
  local give_journal = redone and journal.hand_over(redone, resumes)
  local give_asks = redone and approvals.hand_over(redone)
  if earlier then retention.purge(earlier) end

  local list, spec = {}, tasks.encode_spec({
    subagent = route.id, model = route.model, tenant = position.tenant, priority = plus(a.priority, 0),
    lane = sync and 'sync' or nil, timeout_ms = a.timeout_ms, delay_ms = delay_ms, key = a.key, keep_ms = a.keep_ms,
    ttl_ms = position.batch and constants.MAX_MS or a.waiter_ttl_ms,
    fingerprint = needs_fingerprint(a, position, team) and fingerprint_of(a, route.id, position, '') or nil,
    parent = position.parent, request = position.request, depth = position.depth, nested = position.nested,
    above = trees.ancestor_ids(trees.parent(position)), owner = position.owner, reports_end = a.ended and '1',
    has_deadline = position.batch and position.batch.by and '1',
  })
  for i = 1, most do
    local id = ids[from + i - 1] or admission.new_id()
    local task = tasks.create(id, spec, prompts[from + i - 1])
    if a.description then task.description = a.description end
    if a.attended ~= nil then task.attended = a.attended and 'yes' or 'no' end
    if position.batch then
      local step = a.steps[from + i - 1]
      task.item, task.stage, task.order, task.run = step.item, step.stage, step.order, position.batch.run
      task.last, task.description = step.last and '1' or nil, step.description
    end
    if payload[1] then tasks.set_payload(task, unpack(payload)) end
    list[i] = task
  end

  -- Whatever ties a task to other tasks or to inputs is only ever given for a list of one.
  local task = list[1]
  if failed then task.retry_of, failed.retried_as = failed.id, task.id end
  if redone then
    give_journal(task)
    give_asks(task)
  end
  if a.inputs then content.attach_inputs(task, a.inputs) end
  if route.id == tasks.BATCH then task.total, task.run = a.total or 0, 1 end
  if source then sessions.join(task, budgets.open_session(source)) end
  if starts_session then
    budgets.count_sessions(task.request, #list)
    sessions.start(task)
    if give_session then give_session(task) end
  end
  if team or task.team then sessions.add_to_team(task, team and team.id or task.team) end
  if dependencies then blocking.add_dependencies(task, dependencies) end
  if a.key then keys.add(list) end
  if a.on_conflict == 'replace' then keys.replace_with(task) end

  trees.bind_tenant(task)
  trees.add(list)
  telemetry.event('submitted', list)
  telemetry.count('submitted', task.model, nil, #list)
  for i = 1, delay_ms and #list or 0 do blocking.block_until(list[i], 'delay', current.now + delay_ms) end
  if not delay_ms then admission.admit(list) end
  return list
end

-- Accepts one task, whose id and prompt are among the fields `a`.
function admission.create(a, position, team)
  return admission.create_list(a, position, team, { a.task_id }, { a.prompt }, 1, 1)[1]
end

-- Accepts a task of the fleet's own, as a new request. There is no producer to try again, so neither a full queue nor
-- a spent day or month refuses it.
function admission.create_for_fleet(a)
  a.parent = trees.own_request(a.task_id)
  local position = trees.position_under(a.parent)
  position.accepted_before, position.for_fleet = true, true
  return admission.create(a, position)
end

return admission
