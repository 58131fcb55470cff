-- What a team's captain, or one of its members, can ask for. A running task that asks gives its `parent` and `token`.

local TEAM_TASKS_SHOWN = 200

local function need_team(a)
  check.id('team', a.team)
  if a.token then tasks.need_claim(a.parent, a.token) end
  local team = teams.get(a.team)
  if team and not team.disbanding then return team end
  refuse('NOT_FOUND', 'team ' .. quote(a.team) .. ' is unknown or disbanded')
end

local function need_member(team, member)
  check.id('member', member)
  return teams.session(team.id, member)
    or refuse('NOT_FOUND', 'team ' .. quote(team.id) .. ' has no member ' .. quote(member))
end

-- A team's tasks are children of whoever captains it now. What members start for each other goes beside them.
local function place_for(team, a)
  local caller = a.token and tasks.get(a.parent)
  if caller and caller.team == team.id then return trees.beside(caller) end
  return caller and trees.place(a.parent, a.token) or trees.beside(team)
end

-- The members of a roster that the team lacks, or a refusal of the whole roster.
local function newcomers(name, request, roster)
  check.list('members', roster, 1000)
  local new, seen = {}, {}
  for _, entry in ipairs(roster) do
    check.id('member', entry.name)
    if entry.name == 'captain' then refuse('INVALID', 'no member can be called "captain"') end
    local subagent, session = settings.route(entry.subagent).id, teams.session(name, entry.name)
    if seen[entry.name] or (session and session.subagent ~= subagent) then
      refuse('CONFLICT', 'team ' .. quote(name) .. ' already has a member ' .. quote(entry.name))
    end
    seen[entry.name] = true
    if not session then new[#new + 1] = { name = entry.name, subagent = subagent } end
  end
  local size = call('HLEN', key('members', name)) + #new
  if new[1] and size > config.maxMembers then
    telemetry.count('refused', nil, 'members')
    refuse('LIMIT', 'team ' .. quote(name) .. ' would have ' .. size .. ' members, and maxMembers is ' .. digits(config.maxMembers))
  end
  if new[1] then budgets.check_room(request, #new) end
  return new
end

local function enrol(team, members)
  for _, member in ipairs(members) do
    local joined = next_number()
    local session = sessions.create('member-' .. digits(now) .. '-' .. digits(joined), member.subagent, team.request)
    session.refs, session.team, session.member, session.joined = 1, team.id, member.name, joined
    call('HSET', key('members', team.id), member.name, session.id)
    teams.set_idle(session, true)
  end
  budgets.count_sessions(team.request, #members)
  retention.touch(team.request)
end

-- Creates the team, or adds to the one that the same request has by that name.
define_json('team_create', NEW, function(a)
  check.id('team', a.team)
  check.id('parent', a.parent)
  local place, team = trees.place(a.parent, a.token), teams.get(a.team)
  if team and (team.request ~= place.request or team.disbanding) then
    refuse('CONFLICT', 'the team name ' .. quote(a.team) .. ' is taken')
  end
  local members = newcomers(a.team, place.request, a.members)
  team = records.get('team', a.team)
  team.parent, team.request, team.depth, team.nested = place.parent, place.request, place.depth, place.nested
  team.active_at = now
  call('ZADD', key('teams'), 'NX', next_number(), a.team)
  call('SADD', key('request-teams', place.request), a.team)
  enrol(team, members)
end)

define_json('team_add', NEW, function(a)
  local team = need_team(a)
  enrol(team, newcomers(team.id, team.request, a.members))
end)

-- Cancels the member's tasks too. Says whether there was such a member.
define_json('team_remove', ACCEPTED, function(a)
  local team = need_team(a)
  check.id('member', a.member)
  local session = teams.session(team.id, a.member)
  if not session then return false end
  teams.remove_member(team.id, a.member)
  chores.defer('dismiss', team.id .. '\t' .. session.id)
  return true
end)

-- `task` has the fields of a submission, less the subagent and the parent. With no `member`, it goes on the board.
define_json('team_assign', NEW, function(a)
  local team, fields = need_team(a), a.task
  tasks.check_fields(fields)
  local session = a.member and need_member(team, a.member)
  fields.subagent, fields.session = session and session.subagent, session and session.id
  return tasks.accepted(tasks.create(fields, place_for(team, a), team))
end)

-- Replies with the task that got the message, or false when it went to the captain.
define_json('team_send', NEW, function(a)
  return mail.once(a, function()
    local team = need_team(a)
    team.active_at = now
    if a.member ~= 'captain' then
      return mail.to_session(need_member(team, a.member), a, function() return place_for(team, a) end)
    end
    local sender = a.token and tasks.get(a.parent)
    local about = sender and sender.team == team.id and sender or team
    notices.post(about, { kind = 'message', task_id = sender and sender.id, member = about.member, message = a.text })
  end)
end)

define_json('team_disband', ACCEPTED, function(a)
  check.id('team', a.team)
  if a.token then tasks.need_claim(a.parent, a.token) end
  local team = teams.get(a.team)
  if team then teams.disband(team) end
end)

-- With `tasks`, the reply also has the team's latest tasks.
define_json('team_status', READ, function(a)
  local team = need_team(a)
  local view = {
    name = team.id, parent = team.parent, request = team.request, live = team.live or 0, members = {}, tasks = {},
    working = call('SCARD', key('seats', team.id)), quiet_ms = now - team.active_at,
    max_members = config.maxMembers, max_working = config.maxConcurrentMembers, debounce_ms = config.idleDebounceMs,
  }
  for name, id in pairs(hash(key('members', team.id))) do
    local session = sessions.get(id)
    local task = sessions.current(session)
    table.insert(view.members, {
      name = name, subagent = session.subagent, session = id, joined = session.joined, task = task and tasks.describe(task) or nil,
    })
  end
  for _, id in ipairs(a.tasks and call('ZRANGE', key('team-tasks', team.id), -TEAM_TASKS_SHOWN, -1) or {}) do
    local task = tasks.get(id)
    if task then table.insert(view.tasks, tasks.describe(task)) end
  end
  return view
end)

-- The latest teams, or those of one request.
define('teams', READ, function(request)
  if request then return call('SRANDMEMBER', key('request-teams', request), 100) end
  return call('ZREVRANGE', key('teams'), 0, 99)
end)
