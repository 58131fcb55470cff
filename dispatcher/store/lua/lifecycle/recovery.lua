-- Recovers from failures: takes back the tasks of dead workers, decides which task caused a crash, sets aside the
-- parked tasks that a worker has no room for, and audits the slots.
-- Every worker and sweeper looks for dead workers as part of its heartbeat, so no one process is essential.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local approvals = require('model.approvals')
local index = require('model.index')
local tasks = require('model.tasks')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local shares = require('scheduling.shares')
local calls = require('metering.calls')
local admission = require('lifecycle.admission')
local claims = require('lifecycle.claims')
local exits = require('lifecycle.exits')

local current, call, key, first, hash, next_number = db.current, db.call, db.key, db.first, db.hash, db.next_number
local plus, digits = db.plus, db.digits
local quote = check.quote
local define, define_json, ACCEPTED = entry.define, entry.define_json, entry.ACCEPTED

-- === Which of a dead worker's tasks is charged an attempt ===
-- A task that ran alone is charged, and so is one that the supervisor names as the cause. Otherwise no task is charged.
-- The running tasks become suspects, in two groups, and each group runs in a process of its own. A group whose process
-- dies is halved again, until the cause is alone.

-- Two groups need the fewest processes: eight for 100 tasks. An innocent task is interrupted once more on average.
local GROUPS = 2
local GROUP_OF_PARKED, GROUP_OF_CAUSE, NUMBERS_A_DEATH = GROUPS, GROUPS + 1, GROUPS + 2
local TASKS_EXAMINED = 300

-- Looks for the task that caused a worker's death, before any task is taken back. Returns the worker's record, which
-- stores the verdict, since taking the tasks back can need several calls.
local function find_cause(id, named)
  local worker = workers.get(id)
  if worker.first_group then return worker end
  local running, parked, claimed = {}, {}, call('SRANDMEMBER', key('held', id), TASKS_EXAMINED)
  for _, task_id in ipairs(claimed) do
    local task = tasks.get(task_id)
    if task and not tasks.is_batch(task) then table.insert(task.state == 'parked' and parked or running, task) end
  end
  worker.first_group, worker.divided = next_number() * NUMBERS_A_DEATH, 0
  worker.cause, worker.only_parked = named, nil
  if named or #claimed == TASKS_EXAMINED then return worker end
  -- A parked task is nearly always just waiting, so it is a candidate only if nothing ran.
  local candidates = running[1] and running or parked
  worker.only_parked = not running[1] and 1 or nil
  if #candidates == 1 and (candidates[1].suspect or #running + #parked == 1) then worker.cause = candidates[1].id end
  return worker
end

-- Returns the group of a task that was parked when its worker died, or nil if it is no suspect. Its own background
-- thread could be the cause, so it becomes a suspect after maxAttempts such deaths.
local function group_for_parked(task, verdict)
  if verdict.cause and verdict.cause ~= task.id then return nil end
  task.deaths_parked = (task.deaths_parked or 0) + 1
  return task.deaths_parked >= current.config.maxAttempts and verdict.first_group + GROUP_OF_PARKED or nil
end

-- Returns the group of a task that was not found to be the cause, or nil if it is no suspect.
local function group_for(task, verdict)
  if task.state == 'parked' and not verdict.only_parked then return group_for_parked(task, verdict) end
  if verdict.cause then return nil end
  verdict.divided = verdict.divided + 1
  return verdict.first_group + verdict.divided % GROUPS
end

-- Takes a task back from a worker that died. `death` is its supervisor's report, {how, cause?}, and is empty if the
-- worker's lease ran out.
local function take_back_from_dead(task, death)
  local verdict = find_cause(task.worker, death.cause)
  if death.how then calls.close_all(task, true) end -- the process is gone, so its connections are closed
  -- A person may take a day to answer, so a task that waits for an answer is charged only if it is named or a suspect.
  if approvals.waits_for_answer(task) and not task.suspect and task.id ~= death.cause then
    task.suspect = group_for_parked(task, verdict)
    return claims.take_back(task, false)
  end
  -- A task seldom causes the loss of a machine, so such tasks become suspects only to save them from their last
  -- attempt.
  local has_attempts_left = tasks.attempts_lost(task) < current.config.maxAttempts
  local lost_machine = not death.how and not task.suspect and has_attempts_left
  local is_blameless = tasks.is_batch(task) or not tasks.live(task) or approvals.waits_for_approval(task)
  if lost_machine or is_blameless then return claims.take_back(task, true) end
  local is_cause = task.id == verdict.cause
  task.suspect = is_cause and verdict.first_group + GROUP_OF_CAUSE or group_for(task, verdict)
  claims.take_back(task, is_cause, death.how)
end

-- === Leases ===

local FIRST_GRACE_MS = 3000

-- Takes back some of a worker's tasks, and returns whether all are done. `death` is as for `take_back_from_dead`, or
-- nil for a worker that stops in good order.
local function take_back_all(worker, death)
  while not deferred.over_limit() do
    local id = call('SRANDMEMBER', key('held', worker))
    if not id then return true end
    local task = tasks.get(id)
    if not task or task.worker ~= worker then
      call('SREM', key('held', worker), id)
    elseif death then
      take_back_from_dead(task, death)
    else
      claims.take_back(task, false)
    end
  end
  return false
end

-- Takes back a worker's tasks like `take_back_all`, and once all are done, forgets the worker.
local function evict(worker, death)
  local done = take_back_all(worker, death)
  if done then workers.forget(worker) end
  return done
end

-- Moves the leases back if Redis's clock has been set back. Otherwise a dead worker would keep its tasks for as long as
-- the clock takes to catch up.
local function follow_clock()
  local beats = workers.heartbeats()
  local jump = (beats.active_at or 0) - current.now
  if jump <= 0 then return end
  for _, worker in ipairs(call('ZRANGE', key('workers'), 0, -1)) do call('ZINCRBY', key('workers'), -jump, worker) end
  beats.active_at, beats.back_at, beats.next_at = current.now, nil, nil
end

-- Returns how long to wait before evicting any worker. After a long silence of the whole fleet, it may be Redis that
-- was down. Live workers then get a moment to reconnect, so that an outage uses up no attempts. Once one silent worker
-- has reconnected, the others get a whole lease, since a dead connection takes seconds to give up.
local function grace_ms(last_heard)
  local beats, silence = workers.heartbeats(), current.config.leaseMs / 2
  if current.now - (beats.active_at or current.now) > silence then
    beats.back_at, beats.next_at = current.now, current.now + math.min(current.config.leaseMs, FIRST_GRACE_MS)
  end
  beats.active_at = current.now
  local back_at = beats.back_at
  if back_at and last_heard and last_heard < back_at - silence then beats.next_at = back_at + current.config.leaseMs end
  return (beats.next_at or 0) - current.now
end

-- Evicts workers whose lease has run out. Returns the milliseconds until there could be another to evict.
local function recover(last_heard)
  local grace = grace_ms(last_heard)
  if grace > 0 then return grace end
  for _, worker in ipairs(db.due(key('workers'), current.now, 20)) do
    if not evict(worker, {}) then return 0 end
  end
  local _, expires_at = first(key('workers'))
  return expires_at and math.max(expires_at - current.now, 0) or current.config.leaseMs
end

-- Renews a worker's lease, and recovers the tasks of dead workers. `progress` lists {id, token, activity} for the tasks
-- that have made progress, and `serves` the subagents that the worker can run. Without `worker`, the caller is a
-- sweeper, and `about` is its host. While no sweeper is alive, one worker that `can_sweep` is told that it `sweeps`.
--   in:      {worker?, about?, serves?, can_sweep?, progress}
--   reply:   {known, next_check_ms, lease_ms, sweeps?}
--   refuses: nothing
define_json('heartbeat', ACCEPTED, function(a)
  follow_clock()
  local expires_at
  if a.worker then
    expires_at = tonumber(call('ZSCORE', key('workers'), a.worker))
    workers.renew(a.worker)
    workers.serve(a.worker, a.serves)
    local worker = workers.get(a.worker)
    worker.about, worker.first_group = a.about, nil -- drop any verdict: it was judged dead too soon
  else
    workers.note_sweeper(a.about or '')
  end
  for _, each in ipairs(a.progress or {}) do
    local task = tasks.claimed(each.id, each.token)
    if task then task.progress_at, task.activity = current.now, each.activity or task.activity end
    if task and task.slot_at then pools.note_progress(task.model) end
  end
  jobs.restore_wake_tokens() -- in case a worker died with the wake token
  deferred.reset_limit()
  local next_check_ms = recover(expires_at and expires_at - current.config.leaseMs)
  return {
    known = not a.worker or expires_at ~= nil, next_check_ms = next_check_ms, lease_ms = current.config.leaseMs,
    sweeps = a.worker and workers.assign_sweeps(a.worker, a.can_sweep) or nil,
  }
end)

-- Hands back the tasks of a worker that shuts down, and forgets the worker.
--   in:      worker
--   reply:   whether it is done
--   refuses: nothing
define('retire', ACCEPTED, function(worker)
  return evict(worker)
end)

-- Takes back the tasks of a worker whose supervisor saw it die, without waiting for its lease to end. The worker stays
-- listed until `retire`, so that its subagents do not lack a worker while its replacement starts. The supervisor gets
-- the first turn to start processes for suspects.
--   in:      {worker, how, cause?}
--   reply:   whether it is done
--   refuses: nothing
define_json('crashed', ACCEPTED, function(a)
  jobs.take_suspects_turn()
  return take_back_all(a.worker, { how = a.how, cause = a.cause })
end)

-- === Parked tasks that a worker has no room for ===
-- The worker hands such a task back. Starting it again at once would only park it again, so it is blocked until there
-- is news for it (`tasks.wake`), a pause ends, or a hold lets it go. Some waits end with no news, such as one for a
-- task that is not its child. So it also starts again after as long as it has lived so far, within these bounds.

local LEAST_ASIDE_MS, MOST_ASIDE_MS = 10000, 3600000
local LONG_WAITS = { children = true, approval = true, paused = true, tenant_budget = true }

-- Notes what a parked task or a batch waits on, just before its worker hands it back, which ends its waits.
--   in:      {id, token}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('set_aside', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local reason = tasks.is_batch(task) and 'children' or index.waiting_on(task)
  task.aside = LONG_WAITS[reason or ''] and reason or nil
end)

-- Blocks a task that has been handed back while it was parked for `reason`, unless a hold or a paused queue keeps it.
-- It starts again by `wake_at` at the latest, if that is given.
function claims.set_aside(task, reason, wake_at)
  if admission.hold_for(task) or (task.model and pools.is_paused(task.model)) then return admission.admit({ task }) end
  local ask = reason == 'approval' and approvals.open_ask(task)
  local wait_ms = math.min(math.max(current.now - task.started_at, LEAST_ASIDE_MS), MOST_ASIDE_MS)
  if reason == 'paused' then blocking.block(task, reason, '') end
  local time = ask and ask.expires_at or current.now + wait_ms
  blocking.block_until(task, reason, math.min(time, wake_at or time))
end

function deferred.kinds.end_aside(id)
  local task = tasks.get(id)
  if task and (task.at == 'children' or task.at == 'approval') then admission.readmit(task) end
end

function deferred.kinds.wake_paused()
  blocking.wake('paused', '')
end

function blocking.wakers.paused()
  local task = blocking.first('paused', '')
  if task then admission.readmit(task) end
  return task ~= nil
end

-- === The audit ===
-- The sweep checks each slot's holder against its task. A finding is a line of text, and with `repair` it is put right.

local HOLDERS_A_CALL, HOLDERS_RECOUNTED = 50, 2000

-- Returns whether a task is far past its time-out on a live worker, and that time-out. A worker times its own tasks
-- out, but cannot if its event loop is stuck. Until the worker has reported a task, the reply with its claim may still
-- be on its way, so a short time-out of the task's own does not run yet.
local function check_stuck(task)
  local default = current.config.backgroundStaleTimeoutMs
  local limit = math.max(task.timeout_ms or default, task.progress_at and 0 or default)
  local quiet_ms = current.now - (task.progress_at or task.claimed_at or task.started_at)
  return quiet_ms > limit + current.config.leaseMs and workers.has_lease(task.worker), limit
end

-- Returns what is wrong with one holder of a slot, and a function that repairs it. Returns nil if nothing is wrong.
local function examine_holder(model, id)
  local task = tasks.get(id)
  if not task or not task.slot_at or task.model ~= model then
    return 'holds a slot that it has no right to', function()
      call('SREM', key('slots', model), id)
      call('SREM', key('sync-slots', model), id)
      queues.save()
      current.memo.pools[model] = nil
    end
  elseif not task.token and not tasks.live(task) then
    return 'has ended and still holds its slot', function() exits.release({ task }) end
  elseif not task.token then
    if jobs.is_offered(task) then return nil end
    return 'has a slot but no job', function() jobs.offer({ task }) end
  elseif not call('ZSCORE', key('workers'), task.worker) then
    return 'belongs to a worker that is gone', function() claims.take_back(task, true) end
  end
  local is_stuck, limit = check_stuck(task)
  if not is_stuck then return nil end
  return 'has made no progress, and its worker has not stopped it', function()
    if tasks.live(task) then
      exits.finish({ task }, 'timeout', 'stale', 'it made no progress for ' .. digits(limit) .. ' ms')
    end
    claims.take_back(task, true)
  end
end

-- Counts a model's slots from their holders. Returns parent -> its background slots, and tenant -> all its slots.
local function count_holders(model)
  local by_parent, by_tenant = {}, { [''] = 0 }
  for _, id in ipairs(call('SMEMBERS', key('slots', model))) do
    local spec = tasks.peek(id).spec
    local holder = spec and tasks.read_spec(spec)
    if holder then by_tenant[holder.tenant or ''] = plus(by_tenant[holder.tenant or ''], 1) end
    local parent = holder and not holder.lane and queues.parent_of(holder)
    if parent then by_parent[parent] = plus(by_parent[parent], 1) end
  end
  return by_parent, by_tenant
end

-- Checks the stored counts of slots against the holders. This must be one atomic step, so a very large pool is skipped.
local function recount(model, repair, findings)
  local pool = pools.get(model)
  if pool.used > HOLDERS_RECOUNTED then return end
  queues.save()
  local stored, by_parent, by_tenant = hash(key('parents', model)), count_holders(model)
  for parent in pairs(by_parent) do stored[parent] = stored[parent] or 0 end
  for parent, count in pairs(stored) do
    local slots, tenant = by_parent[parent], queues.tenant_of(parent)
    by_tenant[tenant] = by_tenant[tenant] or 0
    if tonumber(count) ~= slots then
      findings[#findings + 1] = 'parent ' .. quote(parent) .. ' is counted ' .. count .. ' times on ' .. model
        .. ', and holds ' .. (slots or 0) .. ' slots'
      if repair then queues.correct_parent(pool, parent, slots) end
    end
  end
  for tenant, slots in pairs(repair and by_tenant or {}) do shares.correct(pool, tenant, plus(slots, 0)) end
end

local function holders_page(a)
  local page = call('SSCAN', key('slots', a.model), a.cursor, 'COUNT', HOLDERS_A_CALL)
  return page[2], tostring(page[1])
end

-- Checks one page of a model's slot holders. The cursor starts and ends as "0".
--   in:      {model, cursor, repair}
--   reply:   {cursor, findings}
--   refuses: nothing
define_json('audit', ACCEPTED, function(a)
  local findings, ids, cursor = {}, holders_page(a)
  for _, id in ipairs(ids) do
    local finding, repair = examine_holder(a.model, id)
    if finding then
      findings[#findings + 1] = 'task ' .. quote(id) .. ' on ' .. a.model .. ' ' .. finding
      if a.repair then repair() end
    end
  end
  if cursor == '0' then
    recount(a.model, a.repair, findings)
    for _, id in ipairs(calls.find_orphans(a.model, a.repair)) do
      findings[#findings + 1] = 'task ' .. quote(id) .. ' is gone, and has a call open on ' .. a.model
    end
    deferred.reset_limit()
    if a.repair then deferred.add('promote', a.model) end
  end
  return { cursor = cursor, findings = findings }
end)

-- Goes through one page of a model's slot holders, and cancels those whose reported usage is over a budget.
--   in:      {model, cursor}
--   reply:   {cursor, findings}, which are their ids
--   refuses: nothing
define_json('sample', ACCEPTED, function(a)
  local findings, ids, cursor = {}, holders_page(a)
  for _, id in ipairs(ids) do
    local task = tasks.get(id)
    if tasks.live(task) and exits.cancel_if_over_budget(task) then findings[#findings + 1] = id end
  end
  return { cursor = cursor, findings = findings }
end)
