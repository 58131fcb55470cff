-- A session is a conversation that tasks continue, one at a time. A task starts one under its own id, and most are
-- never continued, so the record `session:ID` is made only when a second task or a team needs it.
--   session:ID        subagent, the `active` task, the `last` one, and `refs`: the tasks and the member that use it
--   session-line:ID   the tasks that wait for their turn
--   history:ID        the conversation, as a list of opaque entries

function sessions.id(task)
  return task.session or task.id
end

function sessions.get(id)
  local session = records.get('session', id)
  return session.refs and session or nil
end

function sessions.create(id, subagent, request)
  local session = records.get('session', id)
  session.subagent, session.request, session.refs = subagent, request, 0
  return session
end

function sessions.join(task, session)
  task.session, task.team, task.member = session.id, session.team, session.member
  session.refs, session.last = session.refs + 1, task.id
end

function sessions.start(task)
  budgets.count_sessions(task.request, 1)
  -- An id can be used again after its task is purged, while later tasks keep that task's session alive.
  if call('EXISTS', key('session', task.id)) == 1 then
    sessions.join(task, sessions.create(task.id .. '~' .. digits(task.seq), task.subagent, task.request))
  end
end

-- What `session=` names, without writing: a session, or the task whose session has no record yet.
function sessions.source(id, subagent, place)
  local task = tasks.get(id)
  local source = task and not task.session and task or sessions.get(task and task.session or id)
  if not source or (place.caller and source.request ~= place.request) then
    refuse('NOT_FOUND', 'session ' .. quote(id) .. ' is unknown or expired')
  end
  if source.subagent ~= subagent or subagent == BATCH then
    refuse('INVALID', 'session ' .. quote(id) .. ' belongs to subagent ' .. quote(source.subagent or 'none yet'))
  end
  if source.member and source.request ~= place.request then
    refuse('INVALID', 'session ' .. quote(id) .. ' is that of a team member, which works only for '
      .. quote(source.request))
  end
  if trees.has_live_ancestor(place, function(ancestor) return sessions.id(ancestor) == source.id end) then
    refuse('INVALID', 'session ' .. quote(id) .. ' is that of a live ancestor, which could be waiting for this task')
  end
  return source
end

function sessions.busy(source)
  if source.refs then return source.active ~= nil end
  return tasks.live(source) or source.token ~= nil
end

function sessions.open(source)
  if source.refs then return source end
  local session = sessions.create(source.id, source.subagent, source.request)
  session.active = sessions.busy(source) and source.id or nil
  sessions.join(source, session)
  return session
end

function sessions.take_turn(task)
  if not task.session then return true end
  local session = sessions.get(task.session)
  session.active = session.active or task.id
  teams.set_idle(session, false)
  return session.active == task.id
end

function sessions.line_up(task)
  task.at = 'session'
  call('ZADD', key('session-line', task.session), task.seq, task.id)
end

function sessions.leave_line(task)
  call('ZREM', key('session-line', task.session), task.id)
end

-- The task that runs in the session, or will next.
function sessions.current(session)
  local task = session.active and tasks.get(session.active)
  if tasks.live(task) then return task end
  local id = first(key('session-line', session.id))
  return id and tasks.get(id)
end

-- The session's latest task, if that is still kept.
function sessions.last(session)
  local task = session.last and tasks.get(session.last)
  return task and task.session == session.id and task or nil
end

function sessions.end_turn(task)
  local session = task.session and sessions.get(task.session)
  if not session or session.active ~= task.id then return end
  session.active = nil
  local id = call('ZPOPMIN', key('session-line', session.id))[1]
  if id then gates.admit(tasks.get(id)) else teams.set_idle(session, true) end
end

-- Drops one reference, and with the last of them all that the session stored.
function sessions.unref(id, request, has_record)
  local session = sessions.get(id)
  -- A task that never had a conversation, such as a batch, may have reused the id of one that goes on.
  if session and not has_record then return end
  if session and session.refs > 1 then
    session.refs = session.refs - 1
    return
  end
  if session then records.drop('session', id) end
  records.drop('budget:session', id)
  call('UNLINK', key('history', id))
  call('ZREM', key('sessions', request), id)
end

-- Saves a step atomically: the task's `checkpoint`, the history from entry `start` on, and how much mail that covers.
define_json('checkpoint', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token, true)
  local history = key('history', sessions.id(task))
  -- A failover has lost an earlier save. The task starts again from what is left, so that the history gets no hole.
  if a.start and a.start > call('LLEN', history) then
    leases.take_back(task, false)
    refuse('CLAIM_LOST', 'task ' .. quote(task.id) .. ' starts again, since Redis has lost a part of its conversation')
  end
  if a.checkpoint then tasks.set_payload(task, 'checkpoint', a.checkpoint) end
  if a.start then
    if a.start == 0 then call('UNLINK', history) else call('LTRIM', history, 0, a.start - 1) end
    for _, entry in ipairs(a.entries) do call('RPUSH', history, entry) end
  end
  task.mail_read, task.inbox_read = a.mail_read or task.mail_read, a.inbox_read or task.inbox_read
  task.activity = a.activity or task.activity
end)
