-- What holds a task before it may ask for a slot: its dependencies, then its session, then its team.
-- A held task counts towards neither the queue's depth nor the waiter TTL.
--   dependants:TASK   the tasks that wait for it to complete
--   board-line:TEAM   tasks that wait for any idle member;  team-line:TEAM   members' tasks that wait for a seat

local db = require('lib.db')
local deferred = require('lib.deferred')
local errors = require('lib.errors')
local values = require('lib.values')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local teams = require('model.teams')
local trees = require('model.trees')
local ranks = require('scheduling.ranks')

local call, key, first = db.call, db.key, db.first
local plus, quote = values.plus, values.quote
local refuse = errors.refuse

local gates = {}

-- The tasks that `ids` name, each once, and whether any has yet to complete.
function gates.dependencies(ids, place)
  local found, seen, held = {}, {}, false
  for _, id in ipairs(ids) do
    local dependency = tasks.need(id, place)
    if trees.has_live_ancestor(place, function(ancestor) return ancestor == dependency end) then
      refuse('INVALID', 'after names the live ancestor ' .. quote(id) .. ', which could be waiting for this task')
    end
    if not seen[id] then found[#found + 1] = dependency end
    seen[id], held = true, held or dependency.state ~= 'completed'
  end
  return found, held
end

-- A pin keeps a dependency's result for as long as its dependant lives.
function gates.depend(task, dependencies)
  local ids = {}
  for i, dependency in ipairs(dependencies) do
    ids[i], dependency.pins = dependency.id, plus(dependency.pins, 1)
    if dependency.state ~= 'completed' then
      task.blockers = plus(task.blockers, 1)
      call('ZADD', key('dependants', dependency.id), ranks.of(task), task.id)
      if not tasks.live(dependency) then deferred.add('tell_dependants', dependency.id) end
    end
  end
  if ids[1] then task.after = cjson.encode(ids) end
end

function gates.on_end(task)
  if task.pins then deferred.add('tell_dependants', task.id) end
  if not task.after then return end
  for _, id in ipairs(cjson.decode(task.after)) do
    local dependency = tasks.get(id)
    if dependency then dependency.pins = plus(dependency.pins, -1) end
    if task.blockers then call('ZREM', key('dependants', id), task.id) end
  end
  task.blockers = nil
end

local function take_turn(task)
  if not task.session then return true end
  local session = sessions.get(task.session)
  session.active = session.active or task.id
  teams.set_idle(session, false)
  return session.active == task.id
end

-- Ends the task's turn in its session, and returns the task whose turn is next.
function gates.end_turn(task)
  local session = task.session and sessions.get(task.session)
  if not session or session.active ~= task.id then return nil end
  session.active = nil
  repeat
    local id = call('ZPOPMIN', key('session-line', session.id))[1]
    local successor = id and tasks.get(id)
    if successor then return successor end
  until not id
  teams.set_idle(session, true)
end

local function wait_in_team(task, line)
  task.at = line
  call('ZADD', key(line .. '-line', task.team), ranks.of(task), task.id)
  deferred.add('fill_team', task.team)
end

-- Puts the task in the line of the first gate that holds it. False if none does.
function gates.hold(task)
  if task.blockers then
    task.at = 'dependency'
  elseif task.team and not task.member then
    wait_in_team(task, 'board')
  elseif not take_turn(task) then
    task.at = 'session'
    call('ZADD', key('session-line', task.session), task.seq, task.id)
  elseif task.team and not task.seat then
    wait_in_team(task, 'team')
  else
    return false
  end
  return true
end

function gates.leave(task)
  if task.at == 'session' then
    call('ZREM', key('session-line', task.session), task.id)
  elseif task.at == 'board' or task.at == 'team' then
    call('ZREM', key(task.at .. '-line', task.team), task.id)
  end
end

-- The earliest task that could take a seat, and the idle member who gets it if it is from the board.
function gates.next_to_seat(name)
  local id, rank = first(key('team-line', name))
  local open_id, open_rank = first(key('board-line', name))
  local member = open_id and first(key('idle', name))
  if member and (not id or open_rank < rank) then return tasks.get(open_id), member end
  return id and tasks.get(id)
end

return gates
