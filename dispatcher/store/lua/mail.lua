-- Messages to tasks. One that is accepted is read by the task, becomes a new task, or is reported undelivered.
--   mailbox:TASK   the messages; the task's `mail_read` says how many it has taken in for good
--   sent:ID        what came of a producer's call, kept for a while so that making it again changes nothing
--   sent-by:TASK   the same for a running task's calls, kept for as long as a retry could make them again

local SENT_KEPT_MS, PRINT_CHARS = 600000, 16

function mail.unread(task)
  return task.has_mail and call('LLEN', key('mailbox', task.id)) - (task.mail_read or 0) or 0
end

function mail.put(task, text)
  if mail.unread(task) >= MAX_UNREAD_MESSAGES then
    refuse('LIMIT', 'task ' .. quote(task.id) .. ' has ' .. MAX_UNREAD_MESSAGES .. ' unread messages already')
  end
  call('RPUSH', key('mailbox', task.id), text)
  task.has_mail = '1'
  signal('task', task.id)
  return task
end

-- A woken session works where it did before, unless that is outside the folder of its new parent.
local function folder_for(last, place)
  local parent = trees.parent(place)
  local before, bound = last and tasks.payload(last, 'cwd'), parent and tasks.payload(parent, 'cwd')
  if bound and (before or ''):sub(1, #bound + 1) ~= bound .. '/' then return bound end
  return before
end

-- Starts a new task in a session, with the message as its prompt. `last` is a task of that session, if any is kept.
-- It names the session where it can, since the session's own id may by now be that of an unrelated task.
local function wake(source, last, text, id, place)
  local task = tasks.create({
    task_id = id, subagent = source.subagent, session = (last or source).id, prompt = text,
    cwd = folder_for(last, place),
    description = source.member and 'message' or last.description, timeout_ms = last and last.timeout_ms,
    waiter_ttl_ms = source.member and MAX_MS or nil, -- a member's message waits for as long as it takes
  }, place)
  task.is_message = '1'
  return task
end

-- Gives the message to the task that has the session's turn, or will next, or else to a new one.
function mail.to_session(session, text, id, find_place, known)
  local current = sessions.current(session)
  if current then return mail.put(current, text) end
  return wake(session, sessions.last(session) or known, text, id, find_place())
end

-- Runs `act` once for the call `a.id`. Returns the text that `act` did, the first time and on a repeat.
function mail.remember(a, act)
  check.id('message id', a.id)
  local sender = a.token and tasks.need_claim(a.parent, a.token)
  local content = cjson.encode({ a.to or '', a.team or '', a.member or '', a.text or '' })
  local print = redis.sha1hex(content):sub(1, PRINT_CHARS)
  local known
  if sender then known = call('HGET', key('sent-by', sender.id), a.id) else known = call('GET', key('sent', a.id)) end
  if known then
    if known:sub(1, PRINT_CHARS) == print then return known:sub(PRINT_CHARS + 1) end
    refuse('CONFLICT', 'message ' .. quote(a.id) .. ' was already sent with other content')
  end
  local outcome = act() or ''
  if sender then
    sender.has_sent = '1'
    call('HSET', key('sent-by', sender.id), a.id, print .. outcome)
  else
    call('SET', key('sent', a.id), print .. outcome, 'PX', SENT_KEPT_MS)
  end
  return outcome
end

-- Runs `deliver` once for a message id, and replies with the task that got the message, if one did.
function mail.once(a, deliver)
  check.text('the message', a.text, MAX_MESSAGE_BYTES)
  if not a.text:find('%S') then refuse('INVALID', 'the message is empty') end
  local sent_to = mail.remember(a, function() return (deliver() or {}).id end)
  return sent_to ~= '' and tasks.accepted(tasks.need(sent_to))
end

-- Sends `text` to the task `to`. A running task that sends it gives its `parent` and `token`.
define_json('send', NEW, function(a)
  return mail.once(a, function()
    local task = tasks.need(a.to)
    if tasks.is_batch(task) or not (task.subagent or tasks.live(task)) then
      refuse('INVALID', 'task ' .. quote(task.id) .. ' has no conversation, so it takes no message')
    end
    if tasks.live(task) then return mail.put(task, a.text) end
    local function find_place() return a.token and trees.place(a.parent, a.token) or trees.beside(task) end
    if task.session then return mail.to_session(sessions.get(task.session), a.text, a.id, find_place, task) end
    return wake({ subagent = task.subagent }, task, a.text, a.id, find_place())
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

-- A message is for the member, not for one task of it. But a cancel must not be undone by a wake.
local function pass_on(task, text)
  local session = task.member and task.state ~= 'cancelled' and sessions.get(task.session)
  if not (session and session.team) then return false end
  local passed, failure = pcall(mail.to_session, session, text, nil, function() return trees.beside(task) end)
  if not passed and not (type(failure) == 'table' and failure.refusal) then error(failure, 0) end
  return passed
end

local function report_undelivered(task, text)
  notices.post(task, {
    kind = 'undelivered', task_id = task.id, description = task.description, member = task.member, message = text,
  })
end

-- Sees to what an ended task has left unread, which includes the message that woke it if it never started.
function mail.close(task)
  notices.pass_on_undelivered(task)
  if task.is_message and not task.started_at then
    report_undelivered(task, tasks.payload(task, 'prompt') or task.prompt)
  end
  local unread = task.has_mail and call('LRANGE', key('mailbox', task.id), task.mail_read or 0, -1) or {}
  if task.has_mail or task.has_notices or task.has_sent then
    call('UNLINK', key('mailbox', task.id), key('task-inbox', task.id), key('sent-by', task.id))
  end
  task.is_message, task.has_mail, task.has_notices, task.has_sent, task.mail_read, task.inbox_read = nil
  for _, text in ipairs(unread) do
    if not pass_on(task, text) then report_undelivered(task, text) end
  end
end
