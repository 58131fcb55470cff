-- Each model's pool of slots, the changes of its limits, and the rank that orders its waiters.
--   models             every model that has had a task
--   pool:MODEL         the pool's record
--   slots:MODEL        the tasks that hold a slot
--   sync-slots:MODEL   those of them that are in the sync lane

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local settings = require('model.settings')
local trees = require('model.trees')
local workers = require('model.workers')

local current, call, key, signal = db.current, db.call, db.key, db.signal
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

local pools = {}

local record = db.declare_record('pool', {
  moved_at = 'number', -- when a task last started, ended or made progress
  down = 'flag', -- its provider is down
  auto_slots = 'number', -- its background slots under `maxConcurrent: auto` (metering/auto.lua)

  -- The counts of its waiters (scheduling/queues.lua).
  waiting = 'number',
  parent_capped = 'number', -- how many wait because their parent is at its cap
  tenant_capped = 'number', -- how many wait because their tenant is at its cap
  left = 'number', -- how many waiters have ever left the queue
  long_expiry_at = 'number', -- when a search for its expired waiters last needed more than one call
  revision = 'text', -- the revision of the settings whose cap the parents were last checked against
  refile_cursor = 'text', -- how far checking the parents against a new revision has got

  -- Fair share (scheduling/shares.lua).
  weight = 'number', -- the total weight of the tenants that run or wait, in thousandths
  round = 'number',
  round_at = 'number',
  clock = 'number',
  slack = 'number', -- what the longest of the recent tasks added to its tenant's slot time
  level = 'number', -- the priority level of the last new task to get a slot (`pools.split_rank`)
  mean_ms = 'number', -- a moving average of how long a task holds a slot
})

function pools.models()
  return call('SMEMBERS', key('models'))
end

function pools.add_model(model)
  call('SADD', key('models'), model)
end

-- Fills in the `limits` that follow from the number of background slots under `auto`. `given` has the settings.
local function size_limits(limits, given, slots)
  limits.maxConcurrent = slots + given.syncReservedSlots
  if given.depthFollows then limits.maxQueueDepth = math.max(given.maxQueueDepth, 2 * slots) end
end

-- Returns the model's limits. Under `auto` they are the present ones, in a table that follows changes within the call.
function pools.limits(model)
  local given = settings.limits(model)
  if not given.auto then return given end
  local known = current.memo.auto_limits or {}
  current.memo.auto_limits = known
  if not known[model] then
    known[model] = db.copy(given)
    size_limits(known[model], given, record.get(model).auto_slots or constants.FIRST_AUTO_SLOTS)
  end
  return known[model]
end

-- Sets how many background slots a model has under `auto`. Tasks that hold one keep it.
function pools.set_auto_slots(model, slots)
  local state = record.get(model)
  if slots > (state.auto_slots or constants.FIRST_AUTO_SLOTS) then deferred.add('promote', model) end
  state.auto_slots = slots
  size_limits(pools.limits(model), settings.limits(model), slots)
end

-- Returns the model's pool. Its `state` is the stored record, and the other fields are worked out once in a call.
function pools.get(model)
  local pool = current.memo.pools[model]
  if not pool then
    local slots = key('slots', model)
    local used = call('SCARD', slots)
    pool = {
      model = model, limits = pools.limits(model), state = record.get(model), slots = slots,
      used = used, background = used > 0 and used - call('SCARD', key('sync-slots', model)) or 0,
      parents = {}, open_shares = {}, -- caches of queues.lua and shares.lua
    }
    current.memo.pools[model] = pool
  end
  return pool
end

-- Notes that work on the model has made progress, so that its waiters do not expire.
function pools.note_progress(model)
  local state = record.get(model)
  if not state.moved_at then pools.add_model(model) end
  state.moved_at = current.now
end

function pools.progress_at(model)
  return record.get(model).moved_at or 0
end

function pools.is_paused(model)
  local paused = current.paused[model]
  return paused or (paused == nil and current.paused['*']) or false
end

-- Stops or starts handing out the slots of one model, or of all models if `model` is nil.
local function set_paused(model, paused)
  local models = model and db.copy(current.paused) or {}
  -- A model that is resumed while all are paused is stored as false, which overrides '*'.
  if paused or models['*'] then models[model or '*'] = paused else models[model or '*'] = nil end
  settings.set_state('paused', models)
  if not paused then deferred.add('wake_paused', '') end
  for _, name in ipairs(paused and {} or model and { model } or pools.models()) do
    pools.note_progress(name)
    deferred.add('promote', name)
  end
end

function pools.is_down(model)
  return record.get(model).down ~= nil
end

function pools.set_down(model, down)
  if down and not pools.is_down(model) then deferred.add('review_jobs', model) end
  record.get(model).down = down and '1' or nil
  pools.note_progress(model)
end

-- Returns why nothing can run on the model, as a `waiting_on`, or nil. Waiters do not expire during such a halt.
function pools.halted(model)
  return pools.is_paused(model) and 'paused' or pools.is_down(model) and 'provider_down' or nil
end

-- Returns how many slots could be handed out now: to the sync lane, or else to background tasks.
function pools.free_slots(pool, sync)
  if pools.is_paused(pool.model) then return 0 end
  local limits = pool.limits
  local free, for_background = limits.maxConcurrent - pool.used, limits.maxConcurrent - limits.syncReservedSlots
  return not sync and for_background - pool.background < free and for_background - pool.background or free
end

function pools.add_holder(pool, task)
  db.buffer('SADD', pool.slots, task.id)
  pool.used, task.slot_at = pool.used + 1, current.now
  if task.lane then call('SADD', key('sync-slots', pool.model), task.id) else pool.background = pool.background + 1 end
end

-- Takes back the slots of tasks that share a spec.
function pools.remove_holders(pool, list)
  db.buffer_ids('SREM', pool.slots, list)
  pool.used = pool.used - #list
  for i = 1, #list do list[i].slot_at = nil end
  if list[1].lane then return db.buffer_ids('SREM', key('sync-slots', pool.model), list) end
  pool.background = pool.background - #list
end

-- Lists the models.
--   in:      nothing
--   reply:   every model that has had a task
--   refuses: nothing
define('models', READ, pools.models)

-- === Changing the limits ===

-- Replaces the settings if they are still at revision `over`, and lets waiting work go on under the new limits. A
-- starting `worker` takes its lease in the same step, and may replace the settings only if no other worker is alive.
--   in:      {over?, revision, fields?, worker?}
--   reply:   "done", "stale" or "not_alone"
--   refuses: nothing
define_json('configure', ACCEPTED, function(a)
  local revision = current.config and current.config.revision
  if a.fields and revision == a.revision then return 'done' end
  if revision ~= a.over then return 'stale' end
  if a.fields then
    local alone = not a.worker or workers.alive() == (workers.has_lease(a.worker) and 1 or 0)
    if current.config and not alone then return 'not_alone' end
    settings.store(a.revision, a.fields)
    for _, model in ipairs(pools.models()) do
      deferred.add('promote', model)
      signal('room', model)
    end
    deferred.add('fill_teams', '0')
    deferred.add('review_schedules', '')
    deferred.add('review_periods', '')
    signal('fleet')
  end
  if a.worker then workers.renew(a.worker) end
  return 'done'
end, true)

-- Pauses or resumes one model, or all models if none is given.
--   in:      {model?, paused}
--   reply:   true
--   refuses: nothing
define_json('set_paused', ACCEPTED, function(a)
  if a.model then
    check.id('model', a.model)
    pools.note_progress(a.model) -- so that `status` lists a model that only the gateway calls
  end
  set_paused(a.model, a.paused == true)
  for _, model in ipairs(pools.models()) do
    if pools.is_paused(model) then deferred.add('requeue_jobs', model) end
  end
  signal('fleet')
end)

-- === Ranks ===
-- A rank is one number that orders waiters, lowest first: band * 2^40 + sequence number. That fits the 53 exact bits of
-- a score. From first to last, the bands are:
--   the sync lane, by priority
--   while the model is down, the children that a sync task waits for, so that they can fall back or fail at once
--   work that has started once: another attempt, or a parked task that resumes
--   all other work by priority, and within a priority children ahead of top-level tasks, so that trees finish
--   parents that are past a soft cap, by how many slots they hold. These bands order parents, and no task has one

local BAND = 2 ^ 40
local STARTED, SYNC = -2 * constants.MAX_PRIORITY - 2, -4 * constants.MAX_PRIORITY
local BELOW_SYNC = STARTED - 1
local PAST_CAP, LAST_BAND = 2 * constants.MAX_PRIORITY + 2, 2 ^ 13 - 1

local function band_of(task, has_started)
  local priority = task.priority or 0
  if task.lane then return SYNC + (has_started and -constants.MAX_PRIORITY - 1 or priority) end
  return has_started and STARTED or 2 * priority + (trees.is_child(task) and 0 or 1)
end

function pools.rank(task)
  if task.nested and task.model and pools.is_down(task.model) and trees.is_child(task) and trees.fails_fast(task) then
    return BELOW_SYNC * BAND + (task.order or task.seq)
  end
  local cache = task.cache
  if not cache.band then cache.band = band_of(task, false) end
  -- Thousands of steps come back from a provider's batch, and they must not all go before other work.
  local goes_first = task.started_at and not task.has_deadline
  return (goes_first and band_of(task, true) or cache.band) * BAND + (task.order or task.seq)
end

-- Returns the rank of a parent that is past a soft cap, given that of its first waiter.
function pools.rank_past_cap(rank, slots)
  return math.min(PAST_CAP + slots, LAST_BAND) * BAND + rank % BAND
end

function pools.is_sync_rank(rank)
  return rank < BELOW_SYNC * BAND
end

-- Returns whether a waiter must not wait for an outage to end (`trees.fails_fast`).
function pools.is_urgent_rank(rank)
  return rank < STARTED * BAND
end

-- Returns whether a waiter counts towards its tenant's maxQueueDepth. Only a top-level background task that has never
-- started does.
function pools.counts_towards_depth(rank)
  return rank >= STARTED * BAND and rank % (2 * BAND) >= BAND
end

-- Splits a rank into the two parts that compare one tenant's waiter with another's: a priority level from 0, which is
-- the same for children and top-level tasks, and the sequence number.
function pools.split_rank(rank)
  local number = rank % BAND
  local band = math.min((rank - number) / BAND, PAST_CAP)
  return (band < STARTED and band or band - band % 2) + 6 * constants.MAX_PRIORITY, number
end

return pools
