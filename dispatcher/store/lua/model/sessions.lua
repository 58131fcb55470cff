-- Sessions, and the teams that are made of them. lifecycle/teams.lua has the teams' entry points.
--
-- A session is a conversation that tasks continue, one at a time. A task starts a session under its own id. Most
-- sessions are never continued, so the record `session:ID` is made only when a second task or a team needs it.
--   history:ID        the conversation, as a list of entries that only workers decode
--   turns:ID          the stored tasks of a session that has a record
--   stored:ID         the ids of the latest objects that its programs made at providers (workers/gateway/stored.py)
--
-- A team is a set of named sessions, its members. A member needs a seat to work, and there are maxConcurrentMembers.
--   teams, request-teams:REQUEST   every team, by age; the teams of one request
--   members:TEAM      member -> session
--   idle:TEAM         the members with nothing to do, by when they joined
--   team-live:TEAM    the team's live tasks
--   seats:TEAM        the tasks that hold a seat
--   team-tasks:TEAM   the team's latest tasks, which are not purged while they are listed here

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local tasks = require('model.tasks')
local trees = require('model.trees')

local current, call, key, first, next_number, signal = db.current, db.call, db.key, db.first, db.next_number, db.signal
local digits = db.digits
local refuse, quote = check.refuse, check.quote

local sessions = {}

local session_record = db.declare_record('session', {
  subagent = 'text',
  request = 'text',
  tenant = 'text',
  refs = 'number', -- how many stored tasks use it, plus one while it is a team's member
  active = 'text', -- the task whose turn it is
  last = 'text', -- the latest task
  turn_at = 'number', -- when its latest turn ended
  erased_by = 'text', -- the erasure that is deleting it
  team = 'text',
  member = 'text',
  joined = 'number', -- the sequence number at which the member joined
})

function sessions.id(task)
  return task.session or task.id
end

-- Returns the session, or nil if it has no record.
function sessions.get(id)
  local session = session_record.get(id)
  return session.refs and session or nil
end

-- Makes a session's record. `origin` is the task or team from which it takes its request and tenant.
function sessions.create(id, subagent, origin)
  local session = session_record.get(id)
  session.subagent, session.request, session.tenant, session.refs = subagent, origin.request, origin.tenant, 0
  return session
end

-- Makes the task the session's latest.
function sessions.join(task, session)
  local last = sessions.last(session)
  if last then task.follows, last.followed_by = last.id, task.id end
  task.session, task.team, task.member = session.id, session.team, session.member
  session.refs, session.last = session.refs + 1, task.id
  db.buffer('SADD', key('turns', session.id), task.id)
end

-- Starts a new task's own session, which usually needs no write.
function sessions.start(task)
  -- A purged task's id can be used again while later tasks keep its session alive. The new session then gets another
  -- id.
  if call('EXISTS', key('session', task.id)) == 1 then
    sessions.join(task, sessions.create(task.id .. '~' .. digits(task.seq), task.subagent, task))
  end
end

-- Returns what the option `session=` names: a session, or a task whose session has no record yet. Refuses if a new task
-- of this subagent and position may not continue that session. Writes nothing.
function sessions.source(id, subagent, position)
  local task = tasks.get(id)
  local source = task and not task.session and task or sessions.get(task and task.session or id)
  if source and source.tenant and not (position.tenant or position.caller) then
    refuse('NOT_FOUND', 'session ' .. quote(id) .. ' is unknown to a task with no tenant: give the one that it has')
  end
  local is_gone = not source or source.erased_by or (task and tasks.is_erased(task))
  if is_gone or source.tenant ~= position.tenant or (position.caller and source.request ~= position.request) then
    refuse('NOT_FOUND', 'session ' .. quote(id) .. ' is unknown or expired')
  end
  if source.subagent ~= subagent or subagent == tasks.BATCH then
    refuse('INVALID', 'session ' .. quote(id) .. ' belongs to subagent ' .. quote(source.subagent or 'none yet'))
  end
  if source.member and source.request ~= position.request then
    refuse('INVALID', 'session ' .. quote(id) .. ' is that of a team member, which works only for '
      .. quote(source.request))
  end
  if trees.has_live_ancestor(position, function(ancestor) return sessions.id(ancestor) == source.id end) then
    refuse('INVALID', 'session ' .. quote(id) .. ' is that of a live ancestor, which could be waiting for this task')
  end
  return source
end

-- Returns whether a task has the turn in the session. `source` is what `sessions.source` returned.
function sessions.busy(source)
  if source.refs then return source.active ~= nil end
  return tasks.live(source) or source.token ~= nil
end

-- Returns the session of `source`, after making its record if it has none.
function sessions.open(source)
  if source.refs then return source end
  local session = sessions.create(source.id, source.subagent, source)
  session.active = sessions.busy(source) and source.id or nil
  sessions.join(source, session)
  return session
end

-- Returns the task that has the session's turn, or else the one that will get it next.
function sessions.current(session)
  local task = session.active and tasks.get(session.active)
  if tasks.live(task) then return task end
  local id = first(key('blocked', 'session\t' .. session.id))
  return id and tasks.get(id)
end

-- Returns the session's latest task, unless that has been purged.
function sessions.last(session)
  local task = session.last and tasks.get(session.last)
  return task and task.session == session.id and task or nil
end

-- Refuses to continue the session of a plain command, which would start again knowing nothing. `source` is a task or a
-- session. A team's member is the exception: a message is its next piece of work.
function sessions.need_conversation(source)
  if tasks.kind(source) == 'command' and not source.member then
    refuse('INVALID', 'subagent ' .. quote(source.subagent) .. ' is a command, which has no conversation to continue: '
      .. 'start a new task, or make it a `program`')
  end
end

local CONTENTS = { 'history', 'stored', 'checkout' }

-- Copies the conversation and the checkout of an ended task's session. Returns a function that gives those to the new
-- session of the task that redoes its work, even if `task` has been purged by then.
function sessions.hand_over(task)
  local copied = {}
  for _, kind in ipairs(CONTENTS) do
    if call('COPY', key(kind, sessions.id(task)), key(kind .. '-copy'), 'REPLACE') == 1 then
      copied[#copied + 1] = kind
    end
  end
  return function(again)
    for _, kind in ipairs(copied) do call('RENAME', key(kind .. '-copy'), key(kind, sessions.id(again))) end
  end
end

-- Returns when the conversation of an ended task last had a turn.
function sessions.last_turn_at(task)
  local session = task.session and sessions.get(task.session) or {}
  return session.active and current.now or math.max(session.turn_at or 0, task.ended_at)
end

-- Drops one reference to a session, and deletes the conversation with the last. Returns whether the session is gone.
function sessions.unref(id, has_record)
  local session = sessions.get(id)
  -- A task with no conversation, such as a batch, may have reused the id of a session that is still in use.
  if session and not has_record then return false end
  if session and session.refs > 1 then
    session.refs = session.refs - 1
    return false
  end
  if session then session_record.drop(id) end
  call('UNLINK', key('history', id), key('stored', id), key('checkout', id))
  return true
end

-- === Objects at providers ===

local IDS_A_CALL = 200

-- Checks the arguments of the two entry points below, and returns the key of the session's objects.
local function stored_key(a)
  check.list('ids', a.ids, IDS_A_CALL)
  return key('stored', sessions.id(tasks.need_claim(a.id, a.token, true)))
end

-- Notes that the task's session has made these objects at a provider.
--   in:      {id, token, ids}
--   reply:   true
--   refuses: CLAIM_LOST
entry.define_json('note_stored', entry.ACCEPTED, function(a)
  local stored = stored_key(a)
  for _, id in ipairs(a.ids) do call('ZADD', stored, current.now, id) end
  call('ZREMRANGEBYRANK', stored, 0, -constants.MAX_STORED_IDS - 1)
end)

-- Looks for an object that the task's session has not made.
--   in:      {id, token, ids}
--   reply:   the first such id, or ''
--   refuses: CLAIM_LOST
entry.define_json('find_foreign', entry.READ, function(a)
  local stored = stored_key(a)
  for _, id in ipairs(a.ids) do
    if not call('ZSCORE', stored, id) then return id end
  end
  return ''
end)

-- === Teams ===

local team_record = db.declare_record('team', {
  -- The position of the captain's children, where the team's tasks go (model/trees.lua).
  parent = 'text',
  request = 'text',
  depth = 'number',
  nested = 'flag',
  tenant = 'text',

  active_at = 'number',
  disbanding = 'flag',
})

function sessions.team(name)
  local team = team_record.get(name)
  return team.request and team or nil
end

function sessions.create_team(name, position)
  local team = team_record.get(name)
  team.parent, team.request, team.depth = position.parent, position.request, position.depth
  team.nested, team.tenant = position.nested, position.tenant
  call('ZADD', key('teams'), next_number(), name)
  call('SADD', key('request-teams', position.request), name)
  return team
end

function sessions.delete_team(team)
  call('ZREM', key('teams'), team.id)
  call('SREM', key('request-teams', team.request), team.id)
  call('UNLINK', key('team-tasks', team.id))
  team_record.drop(team.id)
end

-- Hands the team's free seats and idle members to its blocked tasks. This is `blocking.wake`, which is a layer above.
function sessions.wake_team(name)
  deferred.add('wake', 'team_cap\t' .. name)
end

function sessions.seats_are_full(name)
  local cap = current.config.maxConcurrentMembers or 0
  return cap > 0 and call('SCARD', key('seats', name)) >= cap
end

-- Notes activity in a team, which restarts its idleDebounceMs.
function sessions.touch_team(name)
  local team = sessions.team(name)
  if team then team.active_at = current.now end
  signal('team', name)
end

function sessions.add_to_team(task, name)
  task.team = name
  call('ZADD', key('team-live', name), task.seq, task.id)
  call('ZADD', key('team-tasks', name), task.seq, task.id)
  call('ZREMRANGEBYRANK', key('team-tasks', name), 0, -constants.MAX_TEAM_TASKS_KEPT - 1)
  sessions.touch_team(name)
end

function sessions.leave_team(task)
  if not task.team then return end
  call('ZREM', key('team-live', task.team), task.id)
  sessions.touch_team(task.team)
end

-- Marks a member as idle or busy. An idle member can take a task from the team's board.
function sessions.set_idle(session, idle)
  if not session.team then return end
  if idle then
    call('ZADD', key('idle', session.team), session.joined, session.member)
    sessions.wake_team(session.team)
  else
    call('ZREM', key('idle', session.team), session.member)
  end
end

function sessions.free_seat(task)
  if not task.seat then return end
  task.seat = nil
  call('SREM', key('seats', task.team), task.id)
  sessions.touch_team(task.team)
  sessions.wake_team(task.team)
end

-- Returns the session of a team's member, or nil if the team has no such member.
function sessions.of_member(name, member)
  local id = call('HGET', key('members', name), member)
  return id and sessions.get(id) or nil
end

-- Starts to disband a team. A deferred step cancels its tasks and removes its members.
function sessions.disband(team)
  team.disbanding = '1'
  signal('team', team.id)
  deferred.add('disband', team.id)
end

return sessions
