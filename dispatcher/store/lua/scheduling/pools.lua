-- One pool of slots for each model.
--   models                          every model that has had a task
--   slots:MODEL, sync-slots:MODEL   who holds a slot; which of those are in the sync lane

local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local records = require('lib.records')
local settings = require('model.settings')

local call, key = db.call, db.key

local pools = {}

local record = records.declare('pool', {
  moved_at = 'number', -- when a task last started, ended or made progress
  down = 'flag', -- its provider is down

  -- Its waiters (scheduling/queues.lua).
  waiting = 'number',
  parent_capped = 'number', -- how many wait for their parent's cap
  tenant_capped = 'number', -- how many wait for their tenant's
  left = 'number', -- how many have ever left the queue
  revision = 'text', -- of the settings under which the parents were filed
  refile_cursor = 'text', -- how far filing them under newer settings has got

  -- Fair share (scheduling/shares.lua).
  weight = 'number', -- of all the tenants that run or wait, in thousandths
  round = 'number',
  round_at = 'number',
  clock = 'number',
  slack = 'number', -- what the longest of the recent tasks added to its tenant's slot time
  level = 'number', -- of the last new task to get a slot (scheduling/ranks.lua)
  mean_ms = 'number', -- for how long a task lately holds a slot
})

function pools.models()
  return call('SMEMBERS', key('models'))
end

-- `state` is the stored record. The rest is worked out once in a call.
function pools.get(model)
  local pool = current.memo.pools[model]
  if not pool then
    local slots = key('slots', model)
    local used = call('SCARD', slots)
    pool = {
      model = model, limits = settings.limits(model), state = record.get(model), slots = slots,
      used = used, background = used > 0 and used - call('SCARD', key('sync-slots', model)) or 0,
      parents = {}, open_shares = {}, -- see queues.lua and shares.lua
    }
    current.memo.pools[model] = pool
  end
  return pool
end

-- Notes that the model's line moves, so that its waiters do not expire.
function pools.moved(model)
  local state = record.get(model)
  if not state.moved_at then call('SADD', key('models'), model) end
  state.moved_at = current.now
end

-- The same, and quicker, for a model that is known to have had a task.
function pools.moved_again(model)
  record.set(model, 'moved_at', current.now)
end

function pools.moved_at(model)
  return record.get(model).moved_at or 0
end

function pools.is_paused(model)
  local paused = current.paused[model]
  return paused or (paused == nil and current.paused['*']) or false
end

-- Stops or starts handing out slots: those of one model, or with no model those of all.
function pools.set_paused(model, paused)
  local models = {}
  for name, value in pairs(model and current.paused or {}) do models[name] = value end
  -- A model that is resumed while all are paused is an exception to '*'.
  if paused or models['*'] then models[model or '*'] = paused else models[model or '*'] = nil end
  settings.set_state('paused', models)
  for _, name in ipairs(paused and {} or model and { model } or pools.models()) do
    pools.moved(name)
    deferred.add('promote', name)
  end
end

function pools.set_down(model, down)
  record.get(model).down = down and '1' or nil
  pools.moved(model)
end

-- Why nothing can run on the model for now, as a `waiting_on`. Such time is not held against its waiters.
function pools.halted(model)
  return pools.is_paused(model) and 'paused' or record.get(model).down and 'provider_down' or nil
end

function pools.has_free_slot(pool, sync)
  local limits = pool.limits
  return pool.used < limits.maxConcurrent and not pools.is_paused(pool.model)
    and (sync or pool.background < limits.maxConcurrent - limits.syncReservedSlots)
end

function pools.add_holder(pool, task)
  db.gather('SADD', pool.slots, task.id)
  pool.used, task.slot, task.slot_at = pool.used + 1, '1', current.now
  if task.lane then call('SADD', key('sync-slots', pool.model), task.id) else pool.background = pool.background + 1 end
end

function pools.remove_holder(pool, task)
  db.gather('SREM', pool.slots, task.id)
  pool.used, task.slot, task.slot_at = pool.used - 1, nil, nil
  if task.lane then call('SREM', key('sync-slots', pool.model), task.id) else pool.background = pool.background - 1 end
end

return pools
