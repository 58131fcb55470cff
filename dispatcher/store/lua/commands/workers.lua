-- What a worker does for itself: hold its lease, report outcomes and claim tasks.

local constants = require('lib.constants')
local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local errors = require('lib.errors')
local values = require('lib.values')
local tasks = require('model.tasks')
local workers = require('model.workers')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local suspects = require('scheduling.suspects')
local admission = require('lifecycle.admission')
local claims = require('lifecycle.claims')
local exits = require('lifecycle.exits')
local recovery = require('lifecycle.recovery')
local stopping = require('lifecycle.stopping')
local entry = require('commands.entry')

local call, key = db.call, db.key
local digits = values.digits
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

-- Half of a worker's usual capacity, so that a busy one runs one half while Redis is finishing and refilling the other.
local CLAIMS_A_CALL, CLAIM_BYTES_A_CALL = 50, constants.MAX_PROMPT_BYTES / 4

local NO_PAYLOAD = {}

-- Adds a claimed task to the reply of `exchange`, and returns the size of its payload.
local function add_claim(reply, task)
  local payload, bytes = task.has_payload and call('HGETALL', key('payload', task.id)) or NO_PAYLOAD, 0
  reply.tasks[#reply.tasks + 1], reply.texts[#reply.texts + 1] = task, payload
  for at = 2, #payload, 2 do bytes = bytes + #payload[at] end
  return bytes
end

-- A worker takes no more of a line than this, so that a burst spreads over the fleet.
local function share_of(line)
  return math.ceil(jobs.size(line) / math.max(math.min(workers.alive(), workers.serving(line)), 1))
end

-- The lines that the worker can take jobs from, and how many jobs it may take.
local function lines_for(worker, places)
  local can_run, lines, share = workers.ability(worker), {}, 0
  for line in pairs(jobs.lines()) do
    local subagent, of_suspects = jobs.parse_line(line)
    if not of_suspects and can_run(subagent) then
      local count = places > 1 and share_of(line) or 1 -- to take one job, it need not count them
      if count > 0 then lines[#lines + 1], share = line, share + count end
    end
  end
  return lines, share
end

local function claim(a, reply)
  local find_lines = a.suspects and suspects.next_group or lines_for
  local claimed, bytes, lines, share = reply.tasks, 0, find_lines(a.worker, a.places)
  local take, most = jobs.taker(lines), math.min(a.places, CLAIMS_A_CALL, share)
  while #claimed < most and bytes < CLAIM_BYTES_A_CALL and not deferred.over_limit() do
    local task = take()
    if task == false then break end
    if task and not stopping.end_if_doomed(task) and not admission.requeue_if_paused(task) then
      claims.start(task, a.worker, a.nonce .. '-' .. digits(#claimed))
      bytes = bytes + add_claim(reply, task)
    end
  end
end

-- A fault in one outcome must not undo the others of its call, nor leave its own task claimed for ever.
local function report(outcome)
  if errors.isolate(claims.report, outcome) then return end
  errors.isolate(function()
    local task = tasks.need(outcome.id)
    if task.token then claims.detach(task) end
    if not tasks.live(task) then return exits.release(task) end
    exits.finish(task, 'error', 'internal', 'its outcome could not be stored: see the log of the sweeper')
  end)
end

-- A worker reports `outcomes` and claims up to `places` tasks, in one call. An outcome with no state hands its task
-- back. Calls are numbered: one that is sent again gets the same claims. With `suspects`, it claims one group of those.
--   in:      {worker, call, nonce, places, outcomes, suspects?}
--   reply:   {tasks, texts, now}, where `texts` has each task's payload, as names and values in turn
--   refuses: nothing
define_json('exchange', ACCEPTED, function(a)
  for _, outcome in ipairs(a.outcomes) do report(outcome) end
  deferred.reset_limit()
  deferred.run()
  deferred.reset_limit()
  -- A worker with no lease would claim tasks that nobody recovers. Its next heartbeat puts the wake token back.
  local reply, leased = { tasks = {}, texts = {} }, workers.has_lease(a.worker)
  if leased then jobs.check_tokens() end
  if a.places > 0 and leased then
    local worker = workers.get(a.worker)
    if a.call > (worker.call or 0) then
      claim(a, reply)
      local ids = {}
      for i, task in ipairs(reply.tasks) do ids[i] = task.id end
      if ids[1] then worker.call, worker.claimed = a.call, cjson.encode(ids) end
    elseif a.call == worker.call then
      for i, id in ipairs(cjson.decode(worker.claimed)) do
        local task = tasks.claimed(id, a.nonce .. '-' .. (i - 1))
        if task then add_claim(reply, task) end
      end
    end
  end
  return entry.with_texts({ tasks = reply.tasks, now = current.now }, reply.texts)
end)

-- A worker sends this right behind its blocking pop, so that a task comes with the wake-up. It claims one, and only for
-- a worker that holds none: one that runs tasks may by now be full, or have its event loop blocked.
--   in:      worker, nonce
--   reply:   as `exchange`
--   refuses: nothing
define('claim_if_idle', ACCEPTED, function(worker, nonce)
  local reply, held = { tasks = {}, texts = {} }, call('SRANDMEMBER', key('held', worker))
  local repeated = held and tasks.claimed(held, nonce .. '-0')
  if repeated then
    add_claim(reply, repeated)
  elseif not held and workers.has_lease(worker) then
    jobs.check_tokens()
    claim({ worker = worker, nonce = nonce, places = 1 }, reply)
  end
  return entry.with_texts({ tasks = reply.tasks, now = current.now }, reply.texts)
end)

-- The worker's claims, which it compares with the tasks that it runs.
--   in:      worker
--   reply:   id -> [token, whether the task is live]
--   refuses: nothing
define('held', READ, function(worker)
  local claimed = {}
  for _, id in ipairs(call('SMEMBERS', key('held', worker))) do
    local fields = call('HMGET', key('task', id), 'token', 'ended_at')
    if fields[1] then claimed[id] = { fields[1], not fields[2] } end
  end
  return claimed
end)

-- Renews a lease, and recovers the tasks of dead workers. `progress` lists {id, token, activity} for the tasks that
-- have made some, and `serves` the subagents that the worker can run. With no `worker`, the caller is a sweeper,
-- and `about` is its host.
--   in:      {worker?, about?, serves?, progress}
--   reply:   {known, next_check_ms, lease_ms}
--   refuses: nothing
define_json('heartbeat', ACCEPTED, function(a)
  recovery.follow_clock()
  local expires_at
  if a.worker then
    expires_at = tonumber(call('ZSCORE', key('workers'), a.worker))
    workers.renew(a.worker)
    workers.serve(a.worker, a.serves)
    local worker = workers.get(a.worker)
    worker.about, worker.first_group = a.about, nil -- it may have been judged dead too soon
  else
    recovery.note_sweeper(a.about or '')
  end
  for _, each in ipairs(a.progress or {}) do
    local task = tasks.claimed(each.id, each.token)
    if task then task.progress_at, task.activity = current.now, each.activity or task.activity end
    if task and task.slot then pools.moved(task.model) end
  end
  jobs.check_tokens() -- in case a worker died with the wake token
  deferred.reset_limit()
  local next_check_ms = recovery.recover(expires_at and expires_at - current.config.leaseMs)
  return { known = not a.worker or expires_at ~= nil, next_check_ms = next_check_ms, lease_ms = current.config.leaseMs }
end)

-- A worker that shuts down hands back whatever it still holds.
--   in:      worker
--   reply:   whether it is done
--   refuses: nothing
define('retire', ACCEPTED, function(worker)
  return recovery.evict(worker)
end)
