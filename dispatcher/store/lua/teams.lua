-- A team is a set of named sessions with one more gate: a seat, of which there are maxConcurrentMembers.
--   team:NAME         its captain's place in a tree, and when it was last active
--   members:NAME      member -> session;  idle:NAME   the members with nothing to do, by when they joined
--   team-live:NAME    its live tasks;  seats:NAME   those that hold a seat
--   team-tasks:NAME   its latest tasks, which retention keeps for as long as they are listed here
--   board-line:NAME   tasks that wait for any idle member;  team-line:NAME   members' tasks that wait for a seat

function teams.get(name)
  local team = records.get('team', name)
  return team.request and team or nil
end

function teams.full(name)
  local cap = config.maxConcurrentMembers or 0
  return cap > 0 and call('SCARD', key('seats', name)) >= cap
end

-- Starts the idle debounce anew.
function teams.touch(name)
  local team = teams.get(name)
  if team then team.active_at = now end
  signal('team', name)
end

function teams.record(task, name)
  task.team = name
  call('ZADD', key('team-live', name), task.seq, task.id)
  call('ZADD', key('team-tasks', name), task.seq, task.id)
  call('ZREMRANGEBYRANK', key('team-tasks', name), 0, -MAX_TEAM_TASKS_KEPT - 1)
  teams.touch(name)
end

function teams.on_end(task)
  if not task.team then return end
  call('ZREM', key('team-live', task.team), task.id)
  teams.touch(task.team)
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
  teams.touch(task.team)
  chores.defer('fill_team', task.team)
end

function teams.session(name, member)
  local id = call('HGET', key('members', name), member)
  return id and sessions.get(id) or nil
end

-- Cancels a live task whose team or member is gone. True if it did.
local function cancel_if_dismissed(task)
  local why = teams.get(task.team).disbanding and 'its team was disbanded'
    or task.member and not sessions.get(task.session).team and 'its member was removed from the team'
  if why then exits.finish(task, 'cancelled', 'cancelled', why) end
  return why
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
      local why = 'the role no longer has the subagent ' .. quote(session.subagent) .. ' of member ' .. quote(member)
      return exits.finish(task, 'error', 'config', why)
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
    -- A long dismissal takes several calls, and nothing that it has yet to reach may start meanwhile.
    if not cancel_if_dismissed(task) then seat(task, member) end
  end
end

-- After the settings change.
function chores.kinds.fill_teams(_, after)
  local page = call('ZRANGEBYSCORE', key('teams'), (after or 0) + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 50)
  for i = 1, #page, 2 do chores.defer('fill_team', page[i]) end
  if page[1] then chores.defer('fill_teams', '0', tonumber(page[#page])) end
end

function teams.remove_member(session)
  call('HDEL', key('members', session.team), session.member)
  call('ZREM', key('idle', session.team), session.member)
  session.team, session.member = nil, nil
  sessions.unref(session.id, session.request, true)
end

-- Goes through the team's live tasks, and cancels those that are dismissed.
function chores.kinds.dismiss(name, after)
  while not chores.tired() do
    local id, seq = chores.next_after(key('team-live', name), after)
    if not id then return end
    local task = tasks.get(id)
    if task then cancel_if_dismissed(task) end
    after = seq
  end
  chores.defer('dismiss', name, after)
end

-- The name stays taken until the last step. A stopped task keeps its seat until its worker lets go, even under a new
-- team of the same name.
function chores.kinds.disband(name)
  local team = teams.get(name)
  if not team or not team.disbanding then return end
  while not chores.tired() do
    local id = first(key('team-live', name))
    local task = id and tasks.get(id)
    if task then
      cancel_if_dismissed(task)
    elseif id then -- deleted by hand
      call('ZREM', key('team-live', name), id)
    elseif call('EXISTS', key('members', name)) == 1 then
      teams.remove_member(teams.session(name, call('HRANDFIELD', key('members', name))))
    else
      call('ZREM', key('teams'), name)
      call('SREM', key('request-teams', team.request), name)
      call('UNLINK', key('team-tasks', name))
      return records.drop('team', name)
    end
  end
  chores.defer('disband', name)
end

function teams.disband(team)
  team.disbanding = '1'
  signal('team', team.id)
  chores.defer('disband', team.id)
end
