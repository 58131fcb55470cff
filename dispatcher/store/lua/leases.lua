-- Workers and their claims.
--   workers        worker -> when its lease runs out
--   worker:ID      what it says of itself, and its last claim call
--   held:WORKER    the tasks that it has claimed

-- Half of a worker's usual room, so that a busy one runs one half while Redis is finishing and refilling the other.
local CLAIMS_A_CALL, CLAIM_BYTES_A_CALL = 50, MAX_PROMPT_BYTES / 4

function leases.alive()
  memo.alive = memo.alive or call('ZCOUNT', key('workers'), now + 1, '+inf')
  return memo.alive
end

function leases.holds(worker)
  return (tonumber(call('ZSCORE', key('workers'), worker)) or 0) > now
end

function leases.renew(worker)
  call('ZADD', key('workers'), now + config.leaseMs, worker)
end

-- Ends a claim: its token is refused from here on.
function leases.detach(task)
  call('SREM', key('held', task.worker), task.id)
  jobs.delete(task)
  task.token, task.worker, task.progress_at, task.waiting = nil, nil, nil, nil
  task.reported_input_tokens, task.reported_output_tokens, task.reported_cost = nil, nil, nil
end

-- Takes a task from its worker and puts it at the front of the queue. It keeps its session and its team seat.
function leases.take_back(task, uses_attempt)
  leases.detach(task)
  outputs.delete(task)
  if not tasks.live(task) then return exits.release(task) end
  if not uses_attempt then
    task.attempts = task.attempts - 1
  elseif task.attempts >= config.maxAttempts and not tasks.is_batch(task) then
    return exits.finish(task, 'error', 'worker_lost', 'its worker was lost on each of ' .. task.attempts .. ' attempts')
  end
  gates.withdraw(task)
  pools.free(task)
  budgets.close(task)
  task.state = 'pending'
  telemetry.event('requeued', task)
  telemetry.count('retried', task.model, uses_attempt and 'worker_lost' or 'handed_back')
  gates.admit(task)
end

local function report(outcome)
  local task = tasks.claimed(outcome.id, outcome.token)
  if not task then return end
  task.activity = outcome.activity or task.activity
  if not outcome.state or not outputs.whole(task, outcome) then return leases.take_back(task, false) end
  leases.detach(task)
  outputs.store(task, outcome)
  task.mail_read = outcome.mail_read or task.mail_read
  if tasks.live(task) then exits.finish(task, outcome.state, outcome.code, outcome.message) else exits.release(task) end
  if outcome.code == 'budget_exceeded' then budgets.review(task.request) end
end

local function claim_of(task, job_text)
  return { task = task, job = job_text, payload = task.has_payload and hash(key('payload', task.id)) or nil }
end

local function start(task, worker, token)
  if not task.started_at then telemetry.observe('wait_ms', task.model, now - task.created_at) end
  pools.stop_expiry(task)
  task.state, task.at, task.worker, task.token = 'running', nil, worker, token
  task.attempts, task.started_at, task.progress_at = (task.attempts or 0) + 1, task.started_at or now, now
  call('SADD', key('held', worker), task.id)
  telemetry.event('started', task)
end

local function claim(a)
  local claims, bytes = {}, 0
  -- Each live worker takes its share, so that a burst spreads over the fleet.
  local most = math.min(a.room, CLAIMS_A_CALL, math.ceil(jobs.count() / math.max(leases.alive(), 1)))
  while #claims < most and bytes < CLAIM_BYTES_A_CALL and not chores.tired() do
    local task, text = jobs.pop()
    if not text then break end
    if task and not exits.end_if_doomed(task) then
      start(task, a.worker, a.nonce .. '-' .. #claims)
      claims[#claims + 1] = claim_of(task, text)
      for _, value in pairs(claims[#claims].payload or {}) do bytes = bytes + #value end
    end
  end
  return claims
end

-- A worker reports `outcomes` and claims up to `room` tasks, in one call. An outcome with no state hands its task
-- back. Calls are numbered: one that is sent again gets the same claims.
define_json('exchange', ACCEPTED, function(a)
  for _, outcome in ipairs(a.outcomes) do report(outcome) end
  chores.rest()
  chores.run()
  chores.rest()
  -- A worker with no lease would claim tasks that nobody recovers. Its next heartbeat puts the wake token back.
  local claims, leased = {}, leases.holds(a.worker)
  memo.jobs_changed = memo.jobs_changed or leased
  if a.room > 0 and leased then
    local worker = records.get('worker', a.worker)
    if a.call > (worker.call or 0) then
      claims = claim(a)
      local ids = {}
      for i, claimed in ipairs(claims) do ids[i] = claimed.task.id end
      if ids[1] then worker.call, worker.claimed = a.call, cjson.encode(ids) end
    elseif a.call == worker.call then
      for i, id in ipairs(cjson.decode(worker.claimed)) do
        local task = tasks.claimed(id, a.nonce .. '-' .. (i - 1))
        if task then claims[#claims + 1] = claim_of(task, jobs.text(task.job)) end
      end
    end
  end
  return { claims = claims, now = now }
end)

-- The worker's claims, as id -> {token, live}: what it reconciles its own tasks with.
define('held', READ, function(worker)
  local claims = {}
  for _, id in ipairs(call('SMEMBERS', key('held', worker))) do
    local fields = call('HMGET', key('task', id), 'token', 'ended_at')
    if fields[1] then claims[id] = { fields[1], not fields[2] } end
  end
  return claims
end)

-- A task that waits for others gives up its slot and its team seat, and stays with its worker.
define_json('park', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  gates.withdraw(task)
  pools.free(task)
  teams.free_seat(task)
  if task.state ~= 'parked' then telemetry.event('parked', task) end
  task.state = 'parked'
end)

function leases.resume(task)
  task.state, task.progress_at = 'running', now
  telemetry.event('resumed', task)
  signal('task', task.id)
end

-- Asks for a slot again, and says whether the task has one.
define_json('resume', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  if task.state == 'parked' and not task.at then gates.admit(task) end
  chores.run()
  return task.state == 'running'
end)
