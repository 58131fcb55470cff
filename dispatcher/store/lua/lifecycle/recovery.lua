-- Noticing dead workers. Every worker and sweeper does it as part of its heartbeat, so none of them is essential.

local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local tasks = require('model.tasks')
local workers = require('model.workers')
local blame = require('lifecycle.blame')
local claims = require('lifecycle.claims')

local call, key, first, due = db.call, db.key, db.first, db.due

local recovery = {}

local FIRST_GRACE_MS = 3000

-- Takes back a worker's tasks. False if some remain. `death` is as in blame.take_back, and nil for a worker that stops.
function recovery.take_back_all(worker, death)
  while not deferred.over_limit() do
    local id = call('SRANDMEMBER', key('held', worker))
    if not id then return true end
    local task = tasks.get(id)
    if not task or task.worker ~= worker then
      call('SREM', key('held', worker), id)
    elseif death then
      blame.take_back(task, death)
    else
      claims.take_back(task, false)
    end
  end
  return false
end

-- The same, and then forgets the worker.
function recovery.evict(worker, death)
  local done = recovery.take_back_all(worker, death)
  if done then workers.forget(worker) end
  return done
end

-- When Redis's clock is set back, the leases go back with it. Otherwise a dead worker would keep its tasks for as long
-- as the clock takes to catch up.
function recovery.follow_clock()
  local beats = workers.heartbeats()
  local jump = (beats.active_at or 0) - current.now
  if jump <= 0 then return end
  for _, worker in ipairs(call('ZRANGE', key('workers'), 0, -1)) do call('ZINCRBY', key('workers'), -jump, worker) end
  beats.active_at, beats.back_at, beats.next_at = current.now, nil, nil
end

-- If nobody has been heard for a while, it may be Redis that was away. Live workers then get a moment to reconnect and
-- hand in their tasks, so that an outage uses up no attempts. If a silent worker does reconnect, Redis was down and the
-- workers were not. The others then get a whole lease, since a silent connection takes seconds to give up.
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

-- Replies with the milliseconds until there could be something to recover.
function recovery.recover(last_heard)
  local grace = grace_ms(last_heard)
  if grace > 0 then return grace end
  for _, worker in ipairs(due(key('workers'), current.now, 20)) do
    if not recovery.evict(worker, {}) then return 0 end
  end
  local _, expires_at = first(key('workers'))
  return expires_at and math.max(expires_at - current.now, 0) or current.config.leaseMs
end

-- host -> until when, for each host that has a live sweeper.
local function sweepers()
  local hosts = cjson.decode(workers.heartbeats().sweepers or '{}')
  for host, alive_until in pairs(hosts) do
    if alive_until <= current.now then hosts[host] = nil end
  end
  return hosts
end

function recovery.note_sweeper(host)
  local hosts = sweepers()
  hosts[host] = current.now + current.config.leaseMs
  workers.heartbeats().sweepers = cjson.encode(hosts)
end

function recovery.sweeper_hosts()
  local hosts = {}
  for host in pairs(sweepers()) do hosts[#hosts + 1] = host end
  table.sort(hosts)
  return hosts
end

return recovery
