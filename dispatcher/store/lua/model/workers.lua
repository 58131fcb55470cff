-- The fleet's workers and sweepers: their leases, and which subagents the workers can run.
--   workers       worker -> when its lease runs out
--   worker:ID     a worker's record
--   held:WORKER   the tasks that the worker has claimed
--   pulse         the record of the whole fleet's heartbeats
-- `current.served` counts the workers that can run each subagent. A dead worker counts until it is evicted.

local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local settings = require('model.settings')
local tasks = require('model.tasks')

local current, call, key, plus = db.current, db.call, db.key, db.plus
local define, READ = entry.define, entry.READ

local workers = {}

local ANY = '*'
local WORKERS_ASKED, WORKERS_COUNTED = 10, 100

local record = db.declare_record('worker', {
  about = 'text', -- the worker's description of itself, as JSON
  serves = 'text', -- the subagents that it can run, as a JSON list
  call = 'number', -- the number of its last `exchange` that claimed tasks
  cleaned = 'number', -- the number of the last erasure after which it has cleaned its disk
  -- Set once the worker has died, by `find_cause` in lifecycle/recovery.lua.
  first_group = 'number', -- the groups of its suspects are numbered from here
  divided = 'number', -- how many of its tasks have been put in those groups
  cause = 'text', -- the task that caused its death, if that is known
  only_parked = 'number', -- set if none of its tasks was running
})

-- Returns the record of the whole fleet's heartbeats.
workers.heartbeats = db.declare_record('pulse', {
  active_at = 'number', -- the last heartbeat of a worker or a sweeper
  worker_at = 'number', -- the last heartbeat of a worker
  working_since = 'number', -- since when workers have been heard without a break
  back_at = 'number', -- the first heartbeat after a long silence
  next_at = 'number', -- no worker is evicted before this time
  isolating_until = 'number', -- until this time, one supervisor has the turn to start processes for suspects
  sweepers = 'text', -- JSON: host -> until when its sweeper counts as alive
  sweeping_worker = 'text', -- the worker that does the sweeps while no sweeper is alive
  erasures = 'number', -- how many erasures have asked the workers to clean their disks
  erased_at = 'number', -- when the latest erasure that may have left sidecar files asked for that
}).get

workers.get = record.get

-- Returns how many workers have a lease.
function workers.alive()
  current.memo.alive = current.memo.alive or call('ZCOUNT', key('workers'), '(' .. current.now_text, '+inf')
  return current.memo.alive
end

-- Returns the ids of the workers that have a lease: all of them, or up to `most`.
function workers.live_ids(most)
  return call('ZRANGEBYSCORE', key('workers'), current.now + 1, '+inf', 'LIMIT', 0, most or -1)
end

-- Returns how many tasks the live workers can run at once, or nil if that is unknown or more than is worth counting.
function workers.capacity()
  local sum, ids = 0, workers.live_ids(WORKERS_COUNTED + 1)
  if ids[WORKERS_COUNTED + 1] then return nil end
  for _, id in ipairs(ids) do
    local max_jobs = cjson.decode(record.get(id).about or '{}').max_jobs
    if not max_jobs then return nil end
    sum = sum + max_jobs
  end
  return sum > 0 and sum or nil
end

function workers.has_lease(worker)
  return (tonumber(call('ZSCORE', key('workers'), worker)) or 0) > current.now
end

local function heard_lately(beats)
  return current.now - (beats.worker_at or 0) <= current.config.leaseMs / 2
end

function workers.renew(worker)
  local beats = workers.heartbeats()
  local is_new = call('ZADD', key('workers'), current.now + current.config.leaseMs, worker) == 1
  if is_new or not heard_lately(beats) then beats.working_since = current.now end
  beats.worker_at = current.now
end

-- Returns since when tasks have been able to run, with no outage of Redis and no time without workers.
function workers.working_since()
  local beats = workers.heartbeats()
  return workers.alive() > 0 and heard_lately(beats) and beats.working_since or current.now
end

local function set_serves(worker, text)
  if worker.serves == text then return end
  local served = db.copy(current.served)
  for _, subagent in ipairs(cjson.decode(worker.serves or '[]')) do served[subagent] = plus(served[subagent], -1) end
  for _, subagent in ipairs(cjson.decode(text or '[]')) do served[subagent] = plus(served[subagent], 1) end
  worker.serves = text
  settings.set_state('served', served)
  deferred.add('match_workers', '')
end

-- Stores which subagents a worker can run. With no list, it can run any.
function workers.serve(worker, subagents)
  set_serves(record.get(worker), cjson.encode(subagents or { ANY }))
end

-- Returns a function that says whether the worker can run a given subagent.
function workers.runnable_by(worker)
  local serves = {}
  for _, subagent in ipairs(cjson.decode(record.get(worker).serves or '[]')) do serves[subagent] = true end
  return function(subagent) return serves[subagent] or serves[ANY] end
end

-- Returns how many workers can run the subagent.
function workers.serving(subagent)
  return (current.served[subagent] or 0) + (current.served[ANY] or 0)
end

-- Returns whether there are workers, and none of them can run the subagent.
function workers.all_lack(subagent)
  return next(current.served) ~= nil and workers.serving(subagent) == 0
end

-- Returns a signature that some worker has for the subagent and that is not listed in `misfits`, if there is one.
-- A signature is SUBAGENT<tab>DIGEST, where the digest is of a handler's code and parameters. Workers list theirs among
-- what they serve, which tells the two versions of a rolling deploy apart.
function workers.other_signature(subagent, misfits)
  local prefix, found = subagent .. '\t', nil
  for name in pairs(current.served) do
    local is_untried = name:sub(1, #prefix) == prefix and not misfits:find(name .. '\n', 1, true)
    if is_untried and not (found and found < name) then found = name end
  end
  return found
end

-- Returns the reasons that the live workers give for being unable to run the subagent.
function workers.why_lacking(subagent)
  local reasons, seen = {}, {}
  for _, id in ipairs(workers.live_ids(WORKERS_ASKED)) do
    local lacks = cjson.decode(record.get(id).about or '{}').lacks or {}
    local reason = lacks[subagent] or 'it is not in the role that the worker was started with'
    if not seen[reason] then reasons[#reasons + 1], seen[reason] = reason, true end
  end
  table.sort(reasons)
  return reasons[1] and table.concat(reasons, '; ') or 'no worker is alive'
end

function workers.forget(worker)
  set_serves(record.get(worker), nil)
  call('ZREM', key('workers'), worker)
  record.drop(worker)
  local beats = workers.heartbeats()
  if beats.sweeping_worker == worker then beats.sweeping_worker = nil end
end

-- Lists a worker's claims, which the worker compares with the tasks that it is running.
--   in:      worker
--   reply:   id -> [token, the task's state if it is live, the numbers of its calls that are open or wait]
--   refuses: nothing
define('held', READ, function(worker)
  local claimed = {}
  for _, id in ipairs(call('SMEMBERS', key('held', worker))) do
    local task = tasks.peek(id)
    local numbers = {}
    for _, field in ipairs({ 'reservations', 'waits' }) do
      for number in pairs(task[field] and cjson.decode(task[field]) or {}) do numbers[#numbers + 1] = number end
    end
    if task.token then claimed[id] = { task.token, not task.ended_at and task.state, table.concat(numbers, ' ') } end
  end
  return claimed
end)

-- Returns host -> until when its sweeper counts as alive, for each host that has a live sweeper.
local function sweepers()
  local hosts = cjson.decode(workers.heartbeats().sweepers or '{}')
  for host, alive_until in pairs(hosts) do
    if alive_until <= current.now then hosts[host] = nil end
  end
  return hosts
end

function workers.note_sweeper(host)
  local hosts = sweepers()
  hosts[host] = current.now + current.config.leaseMs
  workers.heartbeats().sweepers = cjson.encode(hosts)
end

-- Returns whether this worker is to do the sweeps. The first worker to ask while no sweeper is alive gets them, and
-- keeps them until a sweeper appears, it can sweep no more, or `forget` removes it.
function workers.assign_sweeps(worker, can_sweep)
  local beats = workers.heartbeats()
  if (beats.sweeping_worker or worker) ~= worker then return false end
  beats.sweeping_worker = can_sweep and next(sweepers()) == nil and worker or nil
  return beats.sweeping_worker ~= nil
end

function workers.sweeper_hosts()
  local hosts = {}
  for host in pairs(sweepers()) do hosts[#hosts + 1] = host end
  table.sort(hosts)
  return hosts
end

-- === Cleaning the workers' disks after an erasure ===

-- Asks every worker to clean its disk, and returns the number of this erasure.
function workers.ask_to_clean(has_files)
  local beats = workers.heartbeats()
  beats.erasures, beats.erased_at = (beats.erasures or 0) + 1, has_files and current.now or beats.erased_at
  db.signal('erased')
  return beats.erasures
end

-- Returns whether the live workers have cleaned their disks since that erasure. One that is starting will do so anyway.
function workers.have_cleaned(number)
  for _, id in ipairs(workers.live_ids()) do
    if (tonumber(call('HGET', key('worker', id), 'cleaned')) or number) < number then return false end
  end
  return true
end

-- Tells a worker or a sweeper of the latest erasure. `cleaned` is the last erasure for which `worker` cleaned its disk.
--   in:      {worker?, cleaned?}
--   reply:   {erasures, ago_ms?}, where `ago_ms` is the age from which a sidecar with no task must go
--   refuses: nothing
entry.define_json('erasures', entry.ACCEPTED, function(a)
  local beats = workers.heartbeats()
  if a.worker and call('ZSCORE', key('workers'), a.worker) then record.get(a.worker).cleaned = a.cleaned end
  return { erasures = beats.erasures or 0, ago_ms = beats.erased_at and math.max(current.now - beats.erased_at, 0) }
end)

return workers
