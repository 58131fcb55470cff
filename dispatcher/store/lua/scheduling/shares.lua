-- Fair share: which tenant gets a model's next slot. The tasks that have no tenant have one share between them, named
-- ''.
--   tenant:NAME              a tenant's own settings
--   share:MODEL<tab>TENANT   a tenant's share of a model, stored while the tenant runs or waits there
--   ready:MODEL<tab>TENANT   the tenant's parents that are under their cap and have a waiter, by their best rank
--   rotation:MODEL           the tenants that have such a parent, in the order that they are served
--
-- Within a priority, the tenant that has `used` the least slot time for its weight goes next. This is weighted fair
-- queueing, with slot time instead of bytes. The pool's `clock` is the virtual time: the `used` of the last tenant to
-- get a slot. Three rules keep a tenant from saving up credit:
--   A tenant that arrives starts at the clock.
--   A tenant that was passed over, being at a cap or less urgent, keeps at most one long task's credit (`slack`).
--   When the rotation is empty nobody is being kept waiting, so the next to join starts a new `round`, from zero.
--
-- `used` grows all the time, but an entry of the rotation is rewritten only when it has to move forward or reaches the
-- head. So an entry can be too early, but never too late. If the head is still first once it has been brought up to
-- date, it is truly first.

local db = require('lib.db')
local deferred = require('lib.deferred')
local pools = require('scheduling.pools')

local current, call, key, first, plus = db.current, db.call, db.key, db.first, db.plus

local shares = {}

local record = db.declare_record('share', {
  running = 'number',
  waiting = 'number',
  depth = 'number', -- how many of its waiters count towards maxQueueDepth
  behind_parent_cap = 'number', -- how many of its waiters have a parent that is at its cap
  weight = 'number', -- a copy of the tenant's setting
  max_concurrent = 'number', -- a copy of the tenant's setting
  used = 'number', -- microseconds of slot time, divided by the weight
  used_at = 'number',
  round = 'number',
  is_new = 'flag', -- it has had no slot since it arrived
  position = 'text', -- its entry in the rotation, without the tenant's name at the end
  parent_capped = 'number', -- what it adds to the pool's `parent_capped`
  tenant_capped = 'number', -- what it adds to the pool's `tenant_capped`
})

-- A tenant's own settings. A tenant with no record has the defaults.
shares.tenant = db.declare_record('tenant', {
  weight = 'number', -- in thousandths
  max_concurrent = 'number', -- slots on each model
}).get

shares.DEFAULT_WEIGHT = 1000

local SLACK_KEPT = 0.97 -- the factor by which `slack` decays each time a slot is freed
local POSITION = '%05d%d%020d%013d' -- priority level, 0 if starved or else 1, slot time, sequence number
local POSITION_CHARS = 39

function shares.get(pool, tenant)
  return record.get(pool.model .. '\t' .. (tenant or ''))
end

local function name_of(pool, share)
  return share.id:sub(#pool.model + 2)
end

function shares.ready_parents(share)
  return key('ready', share.id)
end

local function is_at_cap(share)
  return share.max_concurrent ~= nil and (share.running or 0) >= share.max_concurrent
end

-- Returns how many more slots the tenant's own cap allows it on the model.
function shares.free_slots(pool, tenant)
  local share = shares.get(pool, tenant)
  local most = (share.weight and share or tenant and tenant ~= '' and shares.tenant(tenant) or share).max_concurrent
  return most and most - (share.running or 0) or math.huge
end

-- Converts the time of some slots into the unit of `used`.
local function weighted(slots, ms, weight)
  local exact = ms > 0 and slots * ms * 1e6 / weight or 0
  return exact - exact % 1
end

-- Adds the slot time since `used_at` to a share, starting from zero if a new round has begun.
local function accrue(state, share)
  if share.used_at == current.now and share.round == state.round then return end
  if share.round ~= state.round then
    share.round, share.used, share.used_at = state.round, 0, math.max(share.used_at, state.round_at)
  end
  share.used = share.used + weighted(share.running or 0, current.now - share.used_at, share.weight)
  share.used_at = current.now
end

local function take_settings(pool, share)
  local state, name = pool.state, name_of(pool, share)
  local tenant = name ~= '' and shares.tenant(name) or {}
  local weight = tenant.weight or shares.DEFAULT_WEIGHT
  state.weight = plus(state.weight, weight - (share.weight or 0))
  share.weight, share.max_concurrent = weight, tenant.max_concurrent
end

-- Returns the tenant's share, with its slot time brought up to now. Call this before its slots or its waiters change.
function shares.open(pool, tenant)
  local state, share = pool.state, pool.open_shares[tenant or '']
  if share and share.round == state.round then return share end
  share = shares.get(pool, tenant)
  pool.open_shares[tenant or ''] = share
  if not share.weight then
    take_settings(pool, share)
    share.round, share.used, share.used_at, share.is_new = state.round, state.clock or 0, current.now, '1'
  end
  accrue(state, share)
  return share
end

-- Counts a slot that the tenant gets for a task of this rank.
function shares.take_slot(pool, share, task, rank)
  local state = pool.state
  local clock = state.clock or 0
  local least = clock - (state.slack or 0)
  share.running = (share.running or 0) + 1
  if share.used < least then share.used = least end
  -- A task that goes first by its priority, or because it has started before, leaves the clock alone. Moving the clock
  -- would cancel its tenant's debt.
  if not task.started_at then
    local level = pools.split_rank(rank)
    if level >= (state.level or 0) and clock < share.used then clock = share.used end
    state.level = level
  end
  -- Move the clock for a new tenant. Otherwise a stream of new tenants would stop the clock, and always go first.
  if share.is_new then
    clock, share.is_new = clock + weighted(1, math.max(state.mean_ms or 0, 1), state.weight), nil
  end
  state.clock = clock
end

-- Counts the slots that the tenant's tasks give back.
function shares.give_back(pool, share, list)
  local state = pool.state
  local mean_ms, slack = state.mean_ms, state.slack or 0
  for i = 1, #list do
    local slot_ms = current.now > list[i].slot_at and current.now - list[i].slot_at or 0
    local mean, kept, own = ((mean_ms or slot_ms) * 7 + slot_ms) / 8, slack * SLACK_KEPT, slot_ms * 1e6 / share.weight
    slack = own > kept and own or kept
    mean_ms, slack = mean - mean % 1, slack - slack % 1
  end
  share.running = (share.running or 0) > #list and share.running - #list or nil
  share.used = share.used + #list * weighted(1, 1, share.weight) -- even the shortest task counts
  state.mean_ms, state.slack = mean_ms, slack
end

-- Returns whether a tenant has no slot although its weight entitles it to a whole one. It then goes first.
local function is_starved(pool, share)
  local slots = pool.limits.maxConcurrent - pool.limits.syncReservedSlots
  return not share.running and share.weight * slots >= pool.state.weight
end

-- Returns the text that orders a share in the rotation. The slots that the tenant holds count for the time that they
-- are likely to stay in use. Otherwise a tenant that is slightly behind would take every slot until it was far ahead,
-- and the shares would swing from all to nothing.
local function position_of(pool, share, rank)
  local level, number = pools.split_rank(rank)
  local expected = share.used + weighted(share.running or 0, pool.state.mean_ms or 0, share.weight)
  return string.format(POSITION, level, is_starved(pool, share) and 0 or 1, expected, number)
end

-- Rewrites a share's entry in the rotation, or removes it if `position` is nil.
local function move(pool, share, position)
  local rotation, name = key('rotation', pool.model), name_of(pool, share)
  if share.position then call('ZREM', rotation, share.position .. name) end
  if position then call('ZADD', rotation, 0, position .. name) end
  share.position = position
end

-- Returns whether a tenant has the model to itself. Its entry is then left out of date, until another tenant joins.
local function is_alone(pool, share)
  return share.weight == pool.state.weight
end

-- Rewrites a share's entry in the rotation if it now belongs earlier.
local function move_forward(pool, share)
  local _, rank = first(shares.ready_parents(share))
  local position = rank and position_of(pool, share, rank)
  if position and position < share.position then move(pool, share, position) end
end

-- Sets the slot time with which a tenant enters the rotation.
local function join(pool, share)
  local state, leaders = pool.state, call('ZRANGE', key('rotation', pool.model), 0, 1)
  if not leaders[1] then
    state.round, state.round_at, state.clock, state.slack = (state.round or 0) + 1, current.now, 0, nil
    return accrue(state, share)
  end
  if not leaders[2] then move_forward(pool, shares.open(pool, leaders[1]:sub(POSITION_CHARS + 1))) end
  if not share.is_new then return end
  -- Bring the clock up to date. It moves only when a slot is handed out, which with long tasks may have been long ago.
  local least = math.huge
  for _, entry in ipairs(leaders) do least = math.min(least, shares.open(pool, entry:sub(POSITION_CHARS + 1)).used) end
  state.clock = math.max(state.clock, least)
  share.used = state.clock
end

-- Sets a share's count of capped waiters, and changes the pool's sum by as much.
local function count(state, share, field, waiters)
  state[field] = plus(state[field], (waiters or 0) - (share[field] or 0))
  share[field] = waiters
end

-- Puts an open share where it belongs in the rotation, after its slots or waiters have changed. Deletes an unused
-- share.
function shares.reposition(pool, share)
  local state, at_cap = pool.state, is_at_cap(share)
  local _, rank
  if share.waiting and not at_cap then _, rank = first(shares.ready_parents(share)) end
  if rank and not share.position then
    join(pool, share)
    move(pool, share, position_of(pool, share, rank))
  elseif rank and not is_alone(pool, share) then
    move_forward(pool, share)
  elseif not rank and share.position then
    move(pool, share, nil)
  end
  local tenant_capped, parent_capped = at_cap and share.waiting or nil, not at_cap and share.behind_parent_cap or nil
  if tenant_capped ~= share.tenant_capped then count(state, share, 'tenant_capped', tenant_capped) end
  if parent_capped ~= share.parent_capped then count(state, share, 'parent_capped', parent_capped) end
  if not (share.running or share.waiting) then
    state.weight = plus(state.weight, -share.weight)
    pool.open_shares[name_of(pool, share)] = nil
    record.drop(share.id)
  end
end

-- Returns whether the tenant, with a waiter of this rank, is still ahead of the entry `rival` in the rotation.
function shares.is_ahead(pool, share, rank, rival)
  return position_of(pool, share, rank) <= rival:sub(1, POSITION_CHARS)
end

-- Returns the share whose turn it is, its tenant, and the entry of the rival that is next, if there is one. Returns
-- false if no waiter could start, and nil after correcting an entry of the rotation: then call again.
function shares.next(pool)
  local head, rival = unpack(call('ZRANGE', key('rotation', pool.model), '0', '1'))
  if not head then return false end
  local tenant = head:sub(POSITION_CHARS + 1)
  local share = shares.open(pool, tenant)
  local _, rank = first(shares.ready_parents(share))
  if not rank then -- a key was deleted by hand
    call('ZREM', key('rotation', pool.model), head)
    return shares.reposition(pool, share)
  end
  if rival and not shares.is_ahead(pool, share, rank, rival) then
    return move(pool, share, position_of(pool, share, rank))
  end
  return share, tenant, rival
end

-- Returns the first `most` tenants of the rotation.
function shares.in_rotation(pool, most)
  local tenants = call('ZRANGE', key('rotation', pool.model), 0, most - 1)
  for i, entry in ipairs(tenants) do tenants[i] = entry:sub(POSITION_CHARS + 1) end
  return tenants
end

-- Sets how many slots a tenant holds. The audit calls this, since a slot's holder may have been deleted by hand.
function shares.correct(pool, tenant, running)
  if shares.get(pool, tenant).running == running then return end
  local share = shares.open(pool, tenant)
  share.running = running
  shares.reposition(pool, share)
end

-- Applies a tenant's new weight or max_concurrent to its share of every model.
function shares.refresh(tenant)
  for _, model in ipairs(pools.models()) do
    local pool = pools.get(model)
    if shares.get(pool, tenant).weight then
      local share = shares.open(pool, tenant)
      take_settings(pool, share)
      shares.reposition(pool, share)
      deferred.add('promote', model)
    end
  end
end

return shares
