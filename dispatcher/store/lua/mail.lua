-- Messages to tasks. One that is accepted is read by the task, becomes a new task, or is reported undelivered.
--   mailbox:TASK   the messages; the task's `mail_read` says how many it has taken in for good
--   sent:ID        where a message went, kept for a while so that sending it again changes nothing

local SENT_KEPT_MS = 600000

local function put(task, text)
  if call('LLEN', key('mailbox', task.id)) - (task.mail_read or 0) >= MAX_UNREAD_MESSAGES then
    refuse('LIMIT', 'task ' .. quote(task.id) .. ' has ' .. MAX_UNREAD_MESSAGES .. ' unread messages already')
  end
  call('RPUSH', key('mailbox', task.id), text)
  task.has_mail = '1'
  signal('task', task.id)
  return task
end

-- Starts a new task in a session, with the message as its prompt. `last` is the session's latest task, if any.
local function wake(source, last, text, place, id)
  return tasks.create({
    task_id = id, subagent = source.subagent, session = source.id, prompt = text,
    description = last and last.description, cwd = last and tasks.payload(last, 'cwd'),
    waiter_ttl_ms = source.team and MAX_MS or nil, -- a member's message waits for as long as it takes
  }, place)
end

-- Runs `deliver` once for a message id, and replies with the task that got the message.
function mail.once(a, deliver)
  check.id('message id', a.id)
  check.text('the message', a.text, MAX_MESSAGE_BYTES)
  local sent_to = call('GET', key('sent', a.id))
  if sent_to then return sent_to ~= '' and tasks.describe(tasks.need(sent_to)) end
  local task = deliver()
  call('SET', key('sent', a.id), task and task.id or '', 'PX', SENT_KEPT_MS)
  return task ~= nil and tasks.accepted(task)
end

function mail.to_session(session, a, find_place)
  local current = sessions.current(session)
  if current then return put(current, a.text) end
  return wake(session, session.last and tasks.get(session.last), a.text, find_place(), a.id)
end

-- Sends `text` to the task `to`. A running task that sends it gives its `parent` and `token`.
define_json('send', NEW, function(a)
  return mail.once(a, function()
    local task = tasks.need(a.to)
    if a.token then tasks.need_claim(a.parent, a.token) end
    if tasks.is_batch(task) or not (task.subagent or tasks.live(task)) then
      refuse('INVALID', 'task ' .. quote(task.id) .. ' has no conversation, so it takes no message')
    end
    if tasks.live(task) then return put(task, a.text) end
    local function find_place() return a.token and trees.place(a.parent, a.token) or trees.beside(task) end
    if task.session then return mail.to_session(sessions.get(task.session), a, find_place) end
    return wake(task, task, a.text, find_place(), a.id)
  end)
end)

-- What a running task has not read yet, and how many of its children are live.
define_json('mail', READ, function(a)
  local task = tasks.need_claim(a.id, a.token)
  return {
    messages = call('LRANGE', key('mailbox', a.id), a.mail_read, a.mail_read + MAX_UNREAD_MESSAGES - 1),
    notices = call('LRANGE', key('task-inbox', a.id), a.inbox_read, a.inbox_read + 199),
    children = task.open or 0,
  }
end)

-- A member is woken for what it left unread. Failing that, the parent is told.
function mail.close(task)
  if task.has_notices then call('UNLINK', key('task-inbox', task.id)) end
  local unread = task.has_mail and call('LRANGE', key('mailbox', task.id), task.mail_read or 0, -1) or {}
  if task.has_mail then call('UNLINK', key('mailbox', task.id)) end
  task.has_mail, task.has_notices, task.mail_read, task.inbox_read = nil, nil, nil, nil
  if not unread[1] then return end
  local text, session = table.concat(unread, '\n\n'), task.session and sessions.get(task.session)
  if session and session.team and task.state ~= 'cancelled' then
    local woken, failure = pcall(wake, session, task, text, trees.beside(task))
    if woken then return end
    if type(failure) ~= 'table' or not failure.refusal then error(failure, 0) end
  end
  notices.post(task, { kind = 'undelivered', task_id = task.id, description = task.description, message = text })
end
