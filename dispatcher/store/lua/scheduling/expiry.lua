-- How long a task may wait for its first start. A task's own waiter_ttl_ms and syncAcquireTimeoutMs are plain
-- deadlines. waiterTtlMs counts only time behind a line that is stuck (lifecycle/deadlines.lua).
--   expiry          the tasks that have a plain deadline, by that
--   waiting:MODEL   the other tasks that have not started, by when they began to wait

local constants = require('lib.constants')
local current = require('lib.current')
local db = require('lib.db')
local values = require('lib.values')

local call, key = db.call, db.key
local digits = values.digits

local expiry = {}

function expiry.start(task)
  local ttl_ms = task.ttl_ms or (task.lane and current.config.syncAcquireTimeoutMs)
  if not ttl_ms then
    task.queued_at = current.now
    db.gather('ZADD', key('waiting', task.model), current.now_text, task.id)
  elseif not task.expires_at and ttl_ms < constants.MAX_MS then
    task.expires_at = current.now + ttl_ms
    call('ZADD', key('expiry'), task.expires_at, task.id)
  end
end

-- For copies of a task (lifecycle/copying.lua).
function expiry.add_copies(task, copies)
  if task.queued_at then db.add_all(key('waiting', task.model), digits(task.queued_at), copies.ids) end
  if task.expires_at then db.add_all(key('expiry'), digits(task.expires_at), copies.ids) end
end

-- Stops waiterTtlMs, and leaves a plain deadline running.
function expiry.suspend(task)
  if task.queued_at then db.gather('ZREM', key('waiting', task.model), task.id) end
  task.queued_at = nil
end

function expiry.stop(task)
  expiry.suspend(task)
  if task.expires_at then call('ZREM', key('expiry'), task.id) end
  task.expires_at = nil
end

return expiry
