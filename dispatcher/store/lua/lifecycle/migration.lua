-- Brings a namespace from stored format 1 or 2 to format 3, in steps that are bounded and atomic.
--
-- The config hash has the new format from the first step on, so that an older library refuses the namespace. Its field
-- `migration` says how far the work has got, and while it is there this library refuses every other call. So whoever
-- calls next goes on where the last caller stopped, and two callers share the work.

local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local approvals = require('model.approvals')
local index = require('model.index')
local settings = require('model.settings')
local tasks = require('model.tasks')
local trees = require('model.trees')
local blocking = require('scheduling.blocking')
local jobs = require('scheduling.jobs')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local shares = require('scheduling.shares')
local accounts = require('metering.accounts')
local calls = require('metering.calls')
local periods = require('metering.periods')
local providers = require('metering.providers')

local current, call, key, digits = db.current, db.call, db.key, db.digits
local define_json, ACCEPTED = entry.define_json, entry.ACCEPTED

-- === A task's record ===

local OLD_GATES = { board = 'member', team = 'team_cap' }

-- Converts the record of a task as it is read. Formats 1 and 2 had a field for each part of the spec, and other names
-- for where a task is.
function tasks.upgrade(task)
  if task.spec or not task.state then return end
  local spec, reported = {}, {}
  for field, form in pairs(tasks.SPEC_FIELDS) do
    spec[field], task[field] = form == 'number' and tonumber(task[field]) or task[field], nil
  end
  spec.delay_ms = task.at == 'delay' and task.due_at - task.created_at or nil
  tasks.set_spec(task, tasks.encode_spec(spec))

  if task.at == 'hold' then task.at, task.subject = task.held_in:match('^([^\t]*)\t(.*)$') end
  if task.at == 'session' then task.subject = task.session end
  if OLD_GATES[task.at or ''] then task.at, task.subject = OLD_GATES[task.at], task.team end
  if task.state == 'running' then task.at, task.is_listed = 'worker', '1' end
  task.slot_at, task.slot, task.held_in = task.slot and (task.slot_at or current.now) or nil, nil, nil
  for _, amount in ipairs(accounts.AMOUNTS) do
    reported[amount], task['reported_' .. amount] = tonumber(task['reported_' .. amount]) or 0, nil
  end
  task.reported = task.token and accounts.pack(reported)
end

-- === From format 1 ===

-- Moves a model's pause to its provider's record, and drops format 1's rate counters.
local function upgrade_provider(model)
  local paused_until = tonumber(call('HGET', key('pause', model), 'paused_until')) or 0
  if paused_until > current.now then providers.pause(providers.get(model), paused_until - current.now) end
  call('UNLINK', key('pause', model), key('calls', model), key('call-tokens', model))
end

-- Converts a task's reservation. In format 1 a task had at most one, in its own fields `hold` and `reserved_*`. The
-- accounts of requests and sessions are the same in both formats.
local function upgrade_reservation(task)
  if task.in_budget_line then call('ZREM', key('budget-line', task.request), task.id) end
  local reserved = {}
  for _, amount in ipairs(accounts.AMOUNTS) do
    reserved[amount], task['reserved_' .. amount] = tonumber(task['reserved_' .. amount]) or 0, nil
  end
  if task.hold then
    -- The request's and the session's accounts count this reservation already.
    calls.store_reservation(task, {}, '0', task.model, { reserved = reserved }, { held = ' request=  session= ' })
  end
  task.hold, task.in_budget_line, task.waiting = nil, nil, nil
end

-- Drops the keys that format 2 builds anew. Format 1 had one line of jobs, and one list of ready parents for each
-- model.
local function drop_shared_keys()
  for _, model in ipairs(pools.models()) do
    call('UNLINK', key('waiters', model), key('ready', model), key('capped', model))
    pools.note_progress(model)
    upgrade_provider(model)
  end
  call('UNLINK', key('jobs'), key('wake'))
end

-- Format 1 kept its deferred steps under the name `chores`. They are converted with those of format 2.
local function keep_deferred_steps() end

local function empty_queue(task)
  if task.at == 'queue' then call('UNLINK', key('queue', task.model .. '\t' .. (task.owner or task.parent))) end
end

-- Enters a task again wherever it waits or runs. Format 2 has another scale of ranks, and counts by tenant.
local function upgrade_position(task)
  -- Pcall, since this Redis user may have no access to arq's keys.
  if task.job then redis.pcall('DEL', 'arq:job:' .. task.job) end
  task.job = nil
  if task.slot_at then
    local pool = pools.get(task.model)
    shares.take_slot(pool, shares.open(pool, nil), task, pools.rank(task))
  end
  if task.expires_at and not task.lane and (task.ttl_ms or constants.MAX_MS) == constants.MAX_MS then
    task.expires_at, task.queued_at = nil, current.now
  end
  if task.at == 'queue' then queues.add({ task }, 1) elseif task.at == 'job' then jobs.offer({ task }) end
end

local function upgrade_task(task)
  upgrade_position(task)
  index.add(task)
  if not task.nested then call('UNLINK', key('roots', task.parent)) end
  upgrade_reservation(task)
end

-- Returns a phase that gives each stored task to `upgrade`, oldest first.
local function each_task(upgrade)
  return function(cursor)
    while not deferred.over_limit() do
      local id, seq = deferred.next_after(key('tasks'), tonumber(cursor))
      if not id then return nil end
      local task = tasks.get(id)
      if task then upgrade(task) end
      cursor = digits(seq)
    end
    return cursor or '0'
  end
end

-- Drops the lists that the index replaces. This phase comes last, since `each_task` reads the list `tasks`.
local function drop_lists()
  call('UNLINK', key('tasks'), key('events:failed'))
end

-- === From format 2 ===

-- Drops the keys whose contents follow from the tasks' records, and that format 3 builds anew or does without. A parked
-- task's call need not be kept in line, since its worker has been stopped for the upgrade.
local function drop_waiting_keys()
  local holders = call('SPOP', key('period-waits'), 200)
  for _, holder in ipairs(holders) do call('UNLINK', key('period-calls', holder)) end
  if holders[1] then return 'more' end
  call('UNLINK', key('due'), key('expiry'), key('holds'))
  for _, model in ipairs(pools.models()) do
    call('UNLINK', key('waiting', model))
    if pools.get(model).state.down then deferred.schedule(current.now, '', 'forget_outage', model) end
  end
  call('SUNIONSTORE', key('chores'), key('chores'), key('deferred'))
  call('UNLINK', key('deferred'))
end

-- old kind of deferred step -> what replaces it, up to its argument
local OLD_STEPS = { release_hold = 'wake\t', tell_dependants = 'wake\tdependency\t', fill_team = 'wake\tteam_cap\t' }

local function convert_deferred_steps()
  local steps = call('SPOP', key('chores'), 500)
  for _, step in ipairs(steps) do
    local kind, rest = step:match('^([^\t]*)\t(.*)$')
    db.buffer('SADD', key('deferred'), OLD_STEPS[kind] and OLD_STEPS[kind] .. rest or step)
  end
  return steps[1] and 'more'
end

-- Blocks a task again, under the keys of format 3.
local function block_again(task)
  local reason, subject = task.at, task.subject
  for _, id in ipairs(task.blockers and cjson.decode(task.after) or {}) do
    if call('ZREM', key('dependants', id), task.id) == 1 then blocking.add_dependant(task, id) end
  end
  if task.expires_at then deferred.schedule(task.expires_at, task.tenant or '', 'expire_task', task.id) end
  if task.due_at then blocking.block_until(task, reason, task.due_at) end
  if not subject then return end
  local hold = reason .. '\t' .. subject
  call('UNLINK', key('hold', hold), key('hold-tenants', hold))
  local old_line = ({ session = 'session-line', member = 'board-line', team_cap = 'team-line' })[reason]
  if old_line then call('UNLINK', key(old_line, subject)) end
  blocking.block(task, reason, subject, reason == 'session' and task.seq or nil)
  if reason == 'tenant_budget' then blocking.wake(reason, subject) end -- which schedules the period's next review
end

-- Format 2 listed the accounts of a reservation as a table of scope -> period or true.
local function label_accounts(task)
  for number, model in pairs(cjson.decode(task.reservations or '{}')) do
    local name, field = key('reservations', model), number .. ':' .. task.id
    local reservation, labels = cjson.decode(call('HGET', name, field) or '{}'), ''
    if type(reservation.held) == 'table' then
      for scope, period in pairs(reservation.held) do
        labels = labels .. accounts.label({ scope = scope, period = period ~= true and period or nil })
      end
      reservation.held = labels
      call('HSET', name, field, cjson.encode(reservation))
    end
  end
end

-- Makes the hash of the messages that a task has sent its journal, and converts its requests to a person.
local function upgrade_journal(task)
  if task.has_sent then task.journal = 'sent-by:' .. task.id end
  task.has_sent = nil
  if task.has_asked then approvals.upgrade(task) end
end

-- Gives a task its `above`, as far as its ancestors are still stored.
local function note_ancestors(task)
  local ids, ancestor = {}, trees.parent(task)
  while ancestor and ancestor.nested do ids[#ids + 1], ancestor = ancestor.parent, trees.parent(ancestor) end
  if ids[1] then tasks.change_spec(task, { above = table.concat(ids, '\t') }) end
end

-- Goes through the index's entries for the whole fleet. Reading each task converts its record.
local function upgrade_all_tasks(cursor)
  while not deferred.over_limit() do
    cursor = call('ZRANGEBYLEX', key('index'), '(' .. (cursor or 'f\t'), '(f\n', 'LIMIT', 0, 1)[1]
    if not cursor then return nil end
    local task = tasks.get(cursor:match('[^\t]*$'))
    if task then
      index.add_time_mark(task)
      label_accounts(task)
      upgrade_journal(task)
      note_ancestors(task)
      if tasks.is_batch(task) and task.run > 1 then task.rerun_at = task.ended_at or current.now end -- a close guess
      if task.session then db.buffer('SADD', key('turns', task.session), task.id) end
      if call('ZSCORE', key('requests'), task.request) then trees.list_by_cost(task.request) end
    end
    if tasks.live(task) then
      block_again(task)
      call('UNLINK', key('live', task.request))
    end
  end
  return cursor or 'f\t'
end

local function rank_tenants(cursor)
  local names = call('ZRANGEBYLEX', key('tenants'), cursor and '(' .. cursor or '-', '+', 'LIMIT', 0, 100)
  for _, name in ipairs(names) do periods.rank(name) end
  return names[#names]
end

-- === Running the migration ===

-- The phases of a migration, in order. Each takes the cursor that it last returned, and returns nil when it is done. A
-- namespace stores the number of its phase, so a phase keeps its place in the list for good.
local PHASES = {
  drop_shared_keys, keep_deferred_steps, each_task(empty_queue), each_task(upgrade_task), drop_lists,
  drop_waiting_keys, convert_deferred_steps, upgrade_all_tasks, rank_tenants,
}
-- Maps a stored format to the phase that its migration starts at. Earlier phases would damage a later format.
local FIRST_PHASE = { ['1'] = '1', ['2'] = '6' }

-- Does one step of the present phase, and returns whether more steps remain.
local function migrate_step()
  local reached, format = unpack(call('HMGET', key('config'), 'migration', 'format'))
  local phase, cursor = (reached or FIRST_PHASE[format]):match('^(%d+)\t?(.*)$')
  cursor = PHASES[tonumber(phase)](cursor ~= '' and cursor or nil)
  local position = cursor and phase .. '\t' .. cursor or PHASES[phase + 1] and tostring(phase + 1)
  call('HSET', key('config'), 'format', constants.FORMAT, 'migration', position or '')
  if not position then call('HDEL', key('config'), 'migration') end
  return position ~= nil
end

-- Does one step of the migration. The first step also stores `fields`: the same settings, as this release writes them.
--   in:      {revision, fields}
--   reply:   whether more steps remain
--   refuses: nothing
define_json('migrate', ACCEPTED, function(a)
  if not current.outdated then return false end
  if tonumber(call('HGET', key('config'), 'format')) < constants.FORMAT then settings.store(a.revision, a.fields) end
  return migrate_step()
end)
