-- A team is a set of named sessions with one more gate: a seat, of which there are maxConcurrentMembers.
--   team:NAME         its captain's place in a tree, and its count of `live` tasks
--   members:NAME      member -> session;  idle:NAME   the members with nothing to do, by when they joined
--   team-tasks:NAME   every task that it was given;  seats:NAME   those that hold a seat
--   board-line:NAME   tasks that wait for any idle member;  team-line:NAME   members' tasks that wait for a seat

function teams.get(name)
  local team = records.get('team', name)
  return team.request and team or nil
end

function teams.full(name)
  local cap = config.maxConcurrentMembers or 0
  return cap > 0 and call('SCARD', key('seats', name)) >= cap
end

local function changed(name)
  local team = teams.get(name)
  if team then team.active_at = now end
  signal('team', name)
  return team
end

function teams.record(task, name)
  local team = changed(name)
  task.team, team.live = name, plus(team.live, 1)
  call('ZADD', key('team-tasks', name), task.seq, task.id)
end

function teams.on_end(task)
  local team = task.team and changed(task.team)
  if team then team.live = plus(team.live, -1) end
end

function teams.set_idle(session, idle)
  if not session.team then return end
  if idle then
    call('ZADD', key('idle', session.team), session.joined, session.member)
    chores.defer('fill_team', session.team)
  else
    call('ZREM', key('idle', session.team), session.member)
  end
end

function teams.line_up(task, line)
  task.at = line
  call('ZADD', key(line .. '-line', task.team), pools.rank(task), task.id)
  chores.defer('fill_team', task.team)
end

function teams.leave_line(task)
  call('ZREM', key(task.at .. '-line', task.team), task.id)
end

function teams.free_seat(task)
  if not task.seat then return end
  task.seat = nil
  call('SREM', key('seats', task.team), task.id)
  changed(task.team)
  chores.defer('fill_team', task.team)
end

function teams.session(name, member)
  local id = call('HGET', key('members', name), member)
  return id and sessions.get(id) or nil
end

-- The earliest task that could take a seat, and the idle member who gets it if it is from the board.
local function next_to_seat(name)
  local id, rank = first(key('team-line', name))
  local open_id, open_rank = first(key('board-line', name))
  local member = open_id and first(key('idle', name))
  if member and (not id or tonumber(open_rank) < tonumber(rank)) then return tasks.get(open_id), member end
  return id and tasks.get(id)
end

local function seat(task, member)
  if member then
    local session = teams.session(task.team, member)
    local route = config.routes[session.subagent]
    if not (route and route.model) then
      return exits.finish(task, 'error', 'config', 'the role no longer has the subagent ' .. quote(session.subagent))
    end
    task.subagent, task.model = session.subagent, route.model
    sessions.join(task, session)
  end
  gates.withdraw(task)
  task.seat = '1'
  call('SADD', key('seats', task.team), task.id)
  gates.admit(task)
end

function chores.kinds.fill_team(name)
  while not teams.full(name) do
    if chores.tired() then return chores.defer('fill_team', name) end
    local task, member = next_to_seat(name)
    if not task then return end
    seat(task, member)
  end
end

-- After the settings change.
function chores.kinds.fill_teams(_, after)
  local page = call('ZRANGEBYSCORE', key('teams'), (after or 0) + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 50)
  for i = 1, #page, 2 do chores.defer('fill_team', page[i]) end
  if page[1] then chores.defer('fill_teams', '0', tonumber(page[#page])) end
end

function teams.remove_member(name, member)
  local session = teams.session(name, member)
  call('HDEL', key('members', name), member)
  call('ZREM', key('idle', name), member)
  session.team, session.member = nil, nil
  sessions.unref(session.id, session.request, true)
end

-- Cancels the team's live tasks that `member` has, or all of them.
local function cancel_tasks(name, session_id, after, message)
  while not chores.tired() do
    local entry = call('ZRANGEBYSCORE', key('team-tasks', name), (after or 0) + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not entry[1] then return nil end
    local task = tasks.get(entry[1])
    if tasks.live(task) and (not session_id or task.session == session_id) then
      exits.finish(task, 'cancelled', 'cancelled', message)
    end
    after = tonumber(entry[2])
  end
  return after or 0
end

function chores.kinds.dismiss(team_and_session, after)
  local name, session_id = team_and_session:match('^(.*)\t(.*)$')
  after = cancel_tasks(name, session_id, after, 'its member was removed from the team')
  if after then chores.defer('dismiss', team_and_session, after) end
end

function chores.kinds.disband(name, after)
  local team = teams.get(name)
  if not team or not team.disbanding then return end
  after = cancel_tasks(name, nil, after, 'its team was disbanded')
  if after then return chores.defer('disband', name, after) end
  for _, member in ipairs(call('HKEYS', key('members', name))) do teams.remove_member(name, member) end
  call('ZREM', key('teams'), name)
  call('SREM', key('request-teams', team.request), name)
  call('UNLINK', key('team-tasks', name))
  records.drop('team', name)
  signal('team', name)
end

function teams.disband(team)
  team.disbanding = '1'
  chores.defer('disband', team.id)
end
