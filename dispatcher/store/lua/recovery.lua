-- Noticing dead workers. Every worker and sweeper does it as part of its heartbeat, so none of them is essential.

local FIRST_GRACE_MS = 3000

local function forget(worker)
  call('ZREM', key('workers'), worker)
  records.drop('worker', worker)
end

-- Takes back a worker's tasks, then forgets it. False if some remain.
local function evict(worker, uses_attempt)
  while not chores.tired() do
    local id = call('SRANDMEMBER', key('held', worker))
    if not id then
      forget(worker)
      return true
    end
    local task = tasks.get(id)
    if task and task.worker == worker then
      leases.take_back(task, uses_attempt)
    else
      call('SREM', key('held', worker), id)
    end
  end
  return false
end

-- If nobody has been heard for a while, it may be Redis that was away. Live workers then get a moment to come back and
-- hand in their tasks, so that an outage uses up no attempts. One that does come back shows that it was an outage, and
-- the rest get a whole lease, since a connection that fell silent takes seconds to give up.
local function grace_ms(last_heard)
  local pulse, silence = records.get('pulse'), config.leaseMs / 2
  if now - (pulse.active_at or now) > silence then
    pulse.back_at, pulse.next_at = now, now + math.min(config.leaseMs, FIRST_GRACE_MS)
  end
  pulse.active_at = now
  local back_at = tonumber(pulse.back_at)
  if back_at and last_heard and last_heard < back_at - silence then pulse.next_at = back_at + config.leaseMs end
  return (pulse.next_at or 0) - now
end

-- Replies with the milliseconds until there could be something to recover.
local function recover(last_heard)
  local grace = grace_ms(last_heard)
  if grace > 0 then return grace end
  for _, worker in ipairs(due(key('workers'), now, 20)) do
    if not evict(worker, true) then return 0 end
  end
  local _, expires_at = first(key('workers'))
  return expires_at and math.max(expires_at - now, 0) or config.leaseMs
end

-- host -> until when, for each host that has a live sweeper.
local function sweepers()
  local hosts = cjson.decode(records.get('pulse').sweepers or '{}')
  for host, alive_until in pairs(hosts) do
    if alive_until <= now then hosts[host] = nil end
  end
  return hosts
end

function leases.sweeper_hosts()
  local hosts = {}
  for host in pairs(sweepers()) do hosts[#hosts + 1] = host end
  table.sort(hosts)
  return hosts
end

-- `progress` lists {id, token, activity} for the tasks that have made some. With no `worker`, the caller is a sweeper,
-- and `about` is its host.
define_json('heartbeat', ACCEPTED, function(a)
  local expires_at
  if a.worker then
    expires_at = tonumber(call('ZSCORE', key('workers'), a.worker))
    leases.renew(a.worker)
    records.get('worker', a.worker).about = a.about
  else
    local hosts = sweepers()
    hosts[a.about or ''] = now + config.leaseMs
    records.get('pulse').sweepers = cjson.encode(hosts)
  end
  for _, entry in ipairs(a.progress or {}) do
    local task = tasks.claimed(entry.id, entry.token)
    if task then task.progress_at, task.activity = now, entry.activity or task.activity end
  end
  memo.jobs_changed = true -- in case a worker died with the wake token
  chores.rest()
  local next_check_ms = recover(expires_at and expires_at - config.leaseMs)
  return { known = not a.worker or expires_at ~= nil, next_check_ms = next_check_ms, lease_ms = config.leaseMs }
end)

-- A worker that shuts down hands back whatever it still holds. Says whether it is done.
define('retire', ACCEPTED, function(worker)
  return evict(worker, false)
end)
