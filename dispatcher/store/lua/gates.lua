-- What holds a task before it may ask for a slot: its dependencies, then its session, then its team.
-- A held task counts towards neither the queue's depth nor the waiter TTL.

-- Moves a task that stands in no line to the first one that holds it.
function gates.admit(task)
  if task.blockers then
    task.at = 'dependency'
  elseif task.team and not task.member then
    teams.line_up(task, 'board')
  elseif not sessions.take_turn(task) then
    sessions.line_up(task)
  elseif task.team and not task.seat then
    teams.line_up(task, 'team')
  else
    pools.enter(task)
  end
end

-- Takes a task out of whichever line it stands in.
function gates.withdraw(task)
  if task.at == 'queue' then
    pools.leave_queue(task)
  elseif task.at == 'job' then
    jobs.withdraw(task)
  elseif task.at == 'session' then
    sessions.leave_line(task)
  elseif task.at == 'board' or task.at == 'team' then
    teams.leave_line(task)
  end
  task.at = nil
end

-- The tasks that `ids` name, each once, and whether any has yet to complete.
function gates.dependencies(ids, place)
  local found, seen, held = {}, {}, false
  for _, id in ipairs(ids) do
    local dependency = tasks.need(id)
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
      call('ZADD', key('dependants', dependency.id), pools.rank(task), task.id)
      if not tasks.live(dependency) then chores.defer('tell_dependants', dependency.id) end
    end
  end
  if ids[1] then task.after = cjson.encode(ids) end
end

function gates.on_end(task)
  if task.pins then chores.defer('tell_dependants', task.id) end
  for _, id in ipairs(task.after and cjson.decode(task.after) or {}) do
    local dependency = tasks.get(id)
    if dependency then dependency.pins = plus(dependency.pins, -1) end
    if task.blockers then call('ZREM', key('dependants', id), task.id) end
  end
  task.blockers = nil
end

-- In the queue's order, since the first to be admitted takes a free slot or its session's turn.
function chores.kinds.tell_dependants(id)
  local dependency = tasks.get(id)
  if not dependency or tasks.live(dependency) then return end
  while not chores.tired() do
    local next_id = call('ZPOPMIN', key('dependants', id))[1]
    if not next_id then return end
    local task = tasks.get(next_id)
    if dependency.state == 'completed' then
      task.blockers = plus(task.blockers, -1)
      gates.admit(task)
    else
      local why = 'its dependency ' .. quote(id) .. ' ended as ' .. dependency.state
      exits.finish(task, 'cancelled', 'dependency_failed', why)
    end
  end
  chores.defer('tell_dependants', id)
end
