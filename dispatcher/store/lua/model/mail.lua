-- Messages to tasks, and notices to parents.
--
-- A message that is accepted is read by its task, becomes a new task, or is reported as undelivered
-- (lifecycle/messages.lua). A notice tells a parent that a child has ended, asks something, or is still running.
--   mailbox:TASK      a task's messages, kept as long as the task. Its `mail_read` counts those that it has read
--   payload:TASK      the field `passed:N` names the task that got message N instead, after this task had ended
--   inbox:PARENT      a producer's notices, kept until they are acknowledged or their task is deleted
--   task-inbox:TASK   a running task's notices, which it reads together with its messages
--   steps:BATCH       the ids of a batch's ended steps, which it gets instead of notices

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local entry = require('lib.entry')
local journal = require('model.journal')
local tasks = require('model.tasks')
local trees = require('model.trees')

local current, call, key, signal, plus, digits = db.current, db.call, db.key, db.signal, db.plus, db.digits
local refuse, quote = check.refuse, check.quote
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ
local with_texts = entry.with_texts

local mail = {}

local MESSAGES_A_PAGE = constants.MAX_PROMPT_BYTES / constants.MAX_MESSAGE_BYTES

function mail.unread(task)
  return task.has_mail and call('LLEN', key('mailbox', task.id)) - (task.mail_read or 0) or 0
end

-- Adds a message to a task's mailbox, and returns the task.
function mail.put(task, text)
  if mail.unread(task) >= constants.MAX_UNREAD_MESSAGES then
    refuse('LIMIT', 'task ' .. quote(task.id) .. ' has ' .. constants.MAX_UNREAD_MESSAGES .. ' unread messages already')
  end
  call('RPUSH', key('mailbox', task.id), text)
  task.has_mail = '1'
  tasks.wake(task)
  return task
end

-- Returns a page of the messages after the first `skipped`. If there may be more, also returns the next `skipped`.
local function read_page(task, skipped)
  local texts = call('LRANGE', key('mailbox', task.id), skipped, skipped + MESSAGES_A_PAGE - 1)
  return texts, #texts == MESSAGES_A_PAGE and skipped + #texts or nil
end

-- Returns what `read_page` does, and also what became of each message. By default the page begins MAX_UNREAD_MESSAGES
-- before the end.
local function page_with_fates(task, skipped)
  skipped = skipped or math.max(call('LLEN', key('mailbox', task.id)) - constants.MAX_UNREAD_MESSAGES, 0)
  local fates, texts, cursor = {}, read_page(task, skipped)
  for i = 1, #texts do
    local receiver = tasks.payload(task, 'passed:' .. skipped + i)
    local fate = skipped + i <= (task.mail_read or 0) and 'read' or (tasks.live(task) or task.token) and 'waiting'
      or receiver and 'passed_on' or 'undelivered'
    fates[i] = { fate = fate, task_id = receiver }
  end
  return texts, cursor, fates
end

-- Reads the latest messages that a task was sent, a page at a time.
--   in:      id, cursor?
--   reply:   {texts, fates, cursor?}, where each message's fate is {fate, task_id?}
--   refuses: NOT_FOUND
define('messages', READ, function(id, from)
  local texts, cursor, fates = page_with_fates(tasks.need(id), from and tonumber(from))
  return with_texts({ fates = fates, cursor = cursor }, texts)
end)

-- Reads a running task's new messages and notices, and counts its live children.
--   in:      {id, token, mail_read, inbox_read}
--   reply:   {texts, notices, children, cursor?}, where `texts` are the messages. The rest are read from `cursor`
--   refuses: CLAIM_LOST
define_json('mail', READ, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local texts, cursor = read_page(task, a.mail_read)
  local news = call('LRANGE', key('task-inbox', a.id), a.inbox_read, a.inbox_read + 199)
  return with_texts({ notices = news, children = task.open or 0, cursor = cursor }, texts)
end)

-- === Calls that are safe to resend ===

local DIGEST_CHARS = 16

-- Runs `act` only once for the call with the id `a.id`. Returns the text that `act` returned, also on a resend.
function mail.run_once(a, act)
  check.id('message id', a.id)
  local sender = a.token and tasks.need_claim(a.parent, a.token)
  local content = cjson.encode({ a.to or '', a.team or '', a.member or '', a.text or '' })
  local digest = redis.sha1hex(content):sub(1, DIGEST_CHARS)
  local known = journal.recall(sender, a.id)
  if known then
    if known:sub(1, DIGEST_CHARS) == digest then return known:sub(DIGEST_CHARS + 1) end
    refuse('CONFLICT', 'message ' .. quote(a.id) .. ' was already sent with other content')
  end
  local outcome = act() or ''
  journal.remember(sender, a.id, digest .. outcome)
  return outcome
end

-- Refuses a message or an answer that is too long, or is blank.
function mail.check_text(name, text)
  check.text(name, text, constants.MAX_MESSAGE_BYTES)
  if not text:find('%S') then refuse('INVALID', name .. ' is empty') end
end

-- Checks a message, and runs `deliver` only once for its id. Returns the task that got the message, or false if none
-- did. If a running task repeats the message after its receiver has been purged, returns false and the receiver's id.
function mail.send_once(a, deliver)
  mail.check_text('the message', a.text)
  local sent_to = mail.run_once(a, function() return (deliver() or {}).id end)
  if sent_to == '' or not a.token then return sent_to ~= '' and tasks.need(sent_to) end
  local receiver = tasks.get(sent_to)
  return receiver and receiver.tenant == tasks.get(a.parent).tenant and receiver or false, sent_to
end

-- === Notices ===

local fields = {} -- the arguments of XADD; every notice reuses this table, since a new one would have to grow

-- Appends a notice to a producer's inbox. If it is `about` a task, and not a team, that task notes the entry's id.
local function append(inbox, notice, about)
  local size = 0
  for field, value in pairs(notice) do
    size = size + 2
    fields[size - 1], fields[size] = field, value
  end
  local id = call('XADD', inbox, '*', unpack(fields, 1, size))
  if about.spec then about.notice = about.notice and about.notice .. ' ' .. id or id end
end

-- Wakes a request's producer, and returns the key of its inbox.
local function open_inbox(request)
  trees.touch_request(request)
  signal('inbox', request)
  return key('inbox', request)
end

-- Posts a notice to the producer's inbox, skipping any tasks between the producer and `about`.
function mail.notify_request(about, notice)
  -- This kind of notice quotes a message, so it must be deleted with the message's task, whoever passed it on.
  if notice.kind == 'undelivered' then about = tasks.get(notice.task_id) end
  notice.at = current.now_text
  if about then append(open_inbox(about.request), notice, about) end
end

-- Posts a notice to the parent of `about`, which is a task or a team. A batch passes notices on to its own parent. If
-- the parent is a producer, or has ended, the notice goes to the request's inbox.
function mail.notify(about, notice)
  notice.at = current.now
  local parent = trees.parent(about)
  if parent and tasks.is_batch(parent) then return mail.notify(parent, notice) end
  if tasks.live(parent) then
    if notice.kind == 'undelivered' and not tasks.is_agent(parent) then return mail.notify(parent, notice) end
    call('RPUSH', key('task-inbox', parent.id), cjson.encode(notice))
    parent.has_notices = '1'
    return tasks.wake(parent)
  end
  mail.notify_request(about, notice)
end

-- Passes on the reports of undelivered messages that an ended agent had yet to read. Its other notices are dropped.
function mail.forward_undelivered(task)
  if not (task.has_notices and tasks.is_agent(task)) then return end
  for _, text in ipairs(call('LRANGE', key('task-inbox', task.id), task.inbox_read or 0, -1)) do
    local notice = cjson.decode(text)
    if notice.kind == 'undelivered' then mail.notify(task, notice) end
  end
end

-- Wakes those who follow a batch. The pages of a `map` share a channel, as a step's end may make room in a later one.
function mail.signal_steps(batch)
  signal('steps', batch.is_page and batch.request or batch.id)
end

-- Lists an ended step with its batch, and counts its item as failed, or after the last stage as done.
local function step_ended(step, batch)
  call('RPUSH', key('steps', batch.id), step.id)
  if step.state ~= 'completed' then
    batch.failed = plus(batch.failed, 1)
  elseif step.last then
    batch.done = plus(batch.done, 1)
  end
  mail.signal_steps(batch)
  if not batch.open and (batch.aside or not batch.token) then tasks.wake(batch) end -- no worker is driving it
end

-- Tells a parent that these children have ended. They share a spec, and ended in the same way.
function mail.notify_end(list)
  local first = list[1]
  local parent = trees.parent(first)
  if first.item then
    for i = 1, parent and #list or 0 do step_ended(list[i], parent) end
    return
  end
  -- The parent was stopped or failed, and its own notice covers its whole tree.
  if parent and not tasks.live(parent) and parent.state ~= 'completed' then return end
  local inbox = not parent and open_inbox(first.request)
  local remaining = ((trees.parent_record(first) or {}).open or 0) + #list
  local notice = {
    kind = 'ended', state = first.state, subagent = first.subagent, code = first.error_code,
    message = first.error_message, at = current.now_text,
  }
  for i = 1, #list do
    local task = list[i]
    notice.task_id, notice.description, notice.member = task.id, task.description, task.member
    notice.duration_ms = digits(current.now - (task.started_at or task.created_at))
    notice.remaining = digits(remaining - i)
    if inbox then append(inbox, notice, task) else mail.notify(task, notice) end
  end
end

-- Ties the latest notice about a task to `others` too, so that deleting any of them deletes the notice.
function mail.share_notice(task, others)
  local id = task.notice:match('%S+$')
  for _, other in ipairs(others) do
    if other ~= task then other.notice = other.notice and other.notice .. ' ' .. id or id end
  end
end

-- Deletes the notices about a task from the producer's inbox.
function mail.withdraw_notices(task)
  for id in (task.notice or ''):gmatch('%S+') do db.buffer('XDEL', key('inbox', task.request), id) end
  task.notice = nil
end

-- Reads up to 100 of a producer's notices.
--   in:      parent, the entry to read after?
--   reply:   stream entries, as Redis gives them
--   refuses: nothing
define('inbox', READ, function(parent, after)
  check.id('parent', parent)
  return call('XRANGE', key('inbox', parent), after and '(' .. after or '-', '+', 'COUNT', 100)
end)

-- Deletes a notice.
--   in:      parent, entry
--   reply:   true
--   refuses: nothing
define('ack', ACCEPTED, function(parent, notice)
  call('XDEL', key('inbox', parent), notice)
end)

return mail
