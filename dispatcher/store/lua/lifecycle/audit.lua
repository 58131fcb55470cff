-- The global sweep: checks slot holders against their tasks. Each finding is a line of text, and with `repair` it is
-- put right.

local current = require('lib.current')
local db = require('lib.db')
local values = require('lib.values')
local tasks = require('model.tasks')
local workers = require('model.workers')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local shares = require('scheduling.shares')
local claims = require('lifecycle.claims')
local exits = require('lifecycle.exits')

local call, key, hash = db.call, db.key, db.hash
local plus, digits, quote = values.plus, values.digits, values.quote

local audit = {}

local HOLDERS_A_CALL, HOLDERS_RECOUNTED = 50, 2000

-- A worker times its own tasks out. This is for one that cannot, because its event loop is stuck.
local function stuck(task)
  local limit = task.timeout_ms or current.config.backgroundStaleTimeoutMs
  return current.now - task.progress_at > limit + current.config.leaseMs and workers.has_lease(task.worker), limit
end

-- What is wrong with one holder, and the function that repairs it.
function audit.examine(model, id)
  local task = tasks.get(id)
  if not task or not task.slot or task.model ~= model then
    return 'holds a slot that it has no right to', function()
      call('SREM', key('slots', model), id)
      call('SREM', key('sync-slots', model), id)
      queues.save()
      current.memo.pools[model] = nil
    end
  elseif not task.token and not tasks.live(task) then
    return 'has ended and still holds its slot', function() exits.release(task) end
  elseif not task.token then
    if jobs.is_offered(task) then return nil end
    return 'has a slot but no job', function() jobs.offer(task) end
  elseif not call('ZSCORE', key('workers'), task.worker) then
    return 'belongs to a worker that is gone', function() claims.take_back(task, true) end
  end
  local is_stuck, limit = stuck(task)
  if not is_stuck then return nil end
  return 'has made no progress, and its worker has not stopped it', function()
    if tasks.live(task) then
      exits.finish(task, 'timeout', 'stale', 'it made no progress for ' .. digits(limit) .. ' ms')
    end
    claims.take_back(task, true)
  end
end

-- parent -> its background slots, and tenant -> all its slots, as the holders themselves have it.
local function count_holders(model)
  local by_parent, by_tenant = {}, { [''] = 0 }
  for _, id in ipairs(call('SMEMBERS', key('slots', model))) do
    local lane, owner, parent, tenant = unpack(call('HMGET', key('task', id), 'lane', 'owner', 'parent', 'tenant'))
    if parent then by_tenant[tenant or ''] = plus(by_tenant[tenant or ''], 1) end
    if parent and not lane then
      parent = queues.parent_of({ owner = owner, parent = parent, tenant = tenant })
      by_parent[parent] = plus(by_parent[parent], 1)
    end
  end
  return by_parent, by_tenant
end

-- Counting must be one atomic step, so it is left out for a pool too large for that.
function audit.recount(model, repair, findings)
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

function audit.holders(a)
  local page = call('SSCAN', key('slots', a.model), a.cursor, 'COUNT', HOLDERS_A_CALL)
  return page[2], tostring(page[1])
end

return audit
