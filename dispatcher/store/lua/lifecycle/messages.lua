-- Delivers what is said to a task: a message, or a person's decision on a tool call or a question.
-- A message goes to a live task's mailbox (model/mail.lua), or else wakes the session with a new task.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local entry = require('lib.entry')
local approvals = require('model.approvals')
local journal = require('model.journal')
local mail = require('model.mail')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local replies = require('scheduling.replies')
local admission = require('lifecycle.admission')
local retries = require('lifecycle.retries')

local call, key = db.call, db.key
local refuse, quote = check.refuse, check.quote
local define_json, NEW, ACCEPTED = entry.define_json, entry.NEW, entry.ACCEPTED

local messages = {}

-- Returns the cwd of a woken session: the one that it had before, unless that lies outside the cwd of its new parent.
local function folder_for(last, position)
  local parent = trees.parent(position)
  local before, bound = last and tasks.payload(last, 'cwd'), parent and tasks.payload(parent, 'cwd')
  if bound and bound ~= '.' and (before or ''):sub(1, #bound + 1) ~= bound .. '/' then return bound end
  return before
end

-- Returns whether the task was interrupted before its prompt became part of the conversation. A message must then
-- resume the whole task, with its prompt, inputs and dependencies, or the model would get only "carry on".
local function was_interrupted_before_start(task)
  return task.error_code == 'interrupted' and not (task.started_at or task.retried_as or task.is_message or task.item)
end

-- Starts a new task in a session, with the message as its prompt. `last` is a task of that session, if any is stored.
-- The new task names the session by `last` where it can, since an unrelated task may have reused the session's own id.
local function wake_session(source, last, text, id, position)
  if last and was_interrupted_before_start(last) then return mail.put(retries.copy(last, position, id), text) end
  local task = admission.create({
    task_id = id, subagent = source.subagent, session = (last or source).id, prompt = text,
    cwd = folder_for(last, position), tenant = source.tenant or '', key = not source.member and last.key or nil,
    description = source.member and 'message' or last.description, timeout_ms = last and last.timeout_ms,
    keep_ms = last and last.keep_ms,
    waiter_ttl_ms = source.member and constants.MAX_MS or nil, -- a member's message waits for as long as it takes
  }, position)
  task.is_message = '1'
  if last then approvals.hand_over(last)(task) end
  return task
end

-- Gives a message to the task that has the session's turn or will get it next, or else wakes the session. Returns the
-- task that got the message.
function messages.to_session(session, text, id, find_position, known)
  local last = sessions.last(session)
  -- A manual retry that waits for its dependencies has no turn yet, but no message may overtake its prompt.
  local task = sessions.current(session) or (tasks.live(last) and last.retry_of and last)
  if task then return mail.put(task, text) end
  return wake_session(session, last or known, text, id, find_position())
end

-- Gives an ended task's unread message to its team member's next task, and returns that task, or false. A cancelled
-- task's messages are not passed on, since waking the member would undo the cancel.
local function pass_on(task, text)
  local session = task.member and task.state ~= 'cancelled' and sessions.get(task.session)
  if not (session and session.team) then return false end
  local function find_position() return trees.position_beside(task) end
  local passed, outcome = pcall(messages.to_session, session, text, nil, find_position)
  if not passed and not check.is_refusal(outcome) then error(outcome, 0) end
  return passed and outcome
end

local function report_undelivered(task, text)
  mail.notify(task, {
    kind = 'undelivered', task_id = task.id, description = task.description, member = task.member, message = text,
  })
end

-- Passes on each message that an ended task left unread, or reports it as undelivered. If a message woke the task and
-- the task never started, that message counts as unread too.
function messages.close(task)
  mail.forward_undelivered(task)
  if task.is_message and not task.started_at then
    report_undelivered(task, tasks.prompt(task))
  end
  if task.has_notices then call('UNLINK', key('task-inbox', task.id)) end
  task.has_notices, task.inbox_read = nil, nil
  if not task.has_mail then return end
  for i, text in ipairs(call('LRANGE', key('mailbox', task.id), task.mail_read or 0, -1)) do
    local receiver = pass_on(task, text)
    if receiver then
      tasks.set_payload(task, 'passed:' .. (task.mail_read or 0) + i, receiver.id)
    else
      report_undelivered(task, text)
    end
  end
end

-- === Entry points ===

local FATES = {
  approved = 'was approved', denied = 'was denied', answered = 'was answered', withdrawn = 'was withdrawn',
  timed_out = 'has timed out',
  open = 'has timed out', -- past its time, though its worker has yet to close it
}

-- Refuses a decision, and says what became of the ask that it named and what the task waits for.
local function refuse_decision(task, ask, open)
  local waits = not open and 'waits for no approval or answer'
    or open.tool and 'now waits for approval ' .. open.number .. ', of ' .. quote(open.tool)
      .. ': look at its arguments, and give that number to `approve` or `deny`'
    or 'now waits for the answer to question ' .. open.number .. ', ' .. quote(open.question)
      .. ': give that number to `answer`'
  local is_closed = ask and not (open and open.number == ask.number)
  local fate = is_closed and '; number ' .. ask.number .. ' ' .. FATES[ask.state]
  refuse('CONFLICT', 'task ' .. quote(task.id) .. ' ' .. waits .. (fate or ''))
end

-- Takes a producer's message as the answer to the task's open question, and returns whether there was one. A message
-- names no question, so it can answer only ask 1. Otherwise a repeated "yes" would answer the next one unseen.
local function answer_first_question(task, text)
  local open = approvals.open_ask(task)
  if not open or open.tool then return false end
  if open.number > 1 then refuse_decision(task, nil, open) end
  return approvals.close(task, 'answered', text)
end

-- Sends `text` to the task `to`. If the sender is a running task, it gives its id as `parent`, and its `token`.
-- `answers` lets the message answer a question, and `wakes` lets it go to a task that has ended.
--   in:      {id, to, text, answers, wakes, parent?, token?}
--   reply:   the task that got the message
--   refuses: NOT_FOUND, CONFLICT, CLAIM_LOST, LIMIT, and those of `submit` if it wakes a session
define_json('send', NEW, function(a)
  local receiver, receiver_id = mail.send_once(a, function()
    local task = tasks.need(a.to, a.token and tasks.need_claim(a.parent, a.token))
    if tasks.is_batch(task) or not (task.subagent or tasks.live(task)) then
      refuse('INVALID', 'task ' .. quote(task.id) .. ' has no conversation, so it takes no message')
    end
    sessions.need_conversation(task)
    if a.answers and answer_first_question(task, a.text) then return task end
    if tasks.live(task) then return mail.put(task, a.text) end
    if not a.wakes then
      refuse('CONFLICT', 'task ' .. quote(task.id) .. ' has ended, and you cannot start its subagent')
    end
    -- Refuse a late or second answer, which would otherwise run the handler again with that answer as its prompt.
    if task.has_asked and not tasks.is_agent(task) then
      refuse('CONFLICT', 'task ' .. quote(task.id) .. ' has ended as ' .. task.state .. ', and waits for no answer')
    end
    local function find_position()
      return a.token and trees.position_under(a.parent, a.token) or trees.position_beside(task)
    end
    if task.session then return messages.to_session(sessions.get(task.session), a.text, a.id, find_position, task) end
    return wake_session({ subagent = task.subagent, tenant = task.tenant }, task, a.text, a.id, find_position())
  end)
  if not a.token then return replies.accepted(receiver) end
  -- The journal keeps the reply, since a later attempt can repeat the message after the receiver has been purged.
  local sender, field = tasks.get(a.parent), 'receiver:' .. receiver_id
  if not receiver then
    return cjson.decode(journal.get(sender, field) or refuse('NOT_FOUND', 'the receiver is unknown or expired'))
  end
  local reply = replies.accepted(receiver)
  journal.put(sender, field, cjson.encode(reply))
  return reply
end)

-- Decides the ask with this `number`, by default the task's first, so that a repeat never decides a later one
-- unseen. `state` is approved for a tool call, answered for a question, or denied for either. `text` is the answer, or
-- the reason for a denial. The same decision again changes nothing.
--   in:      {id, state, number?, text?}
--   reply:   the task
--   refuses: NOT_FOUND, CONFLICT
define_json('decide', ACCEPTED, function(a)
  local task, is_answer = tasks.need(a.id), a.state == 'answered'
  if a.number ~= nil then check.integer('number', a.number, 1, constants.MAX_MS) end
  if is_answer then mail.check_text('the answer', a.text) end
  if a.text then check.text('the reason', a.text, constants.MAX_MESSAGE_BYTES) end
  local open, ask = approvals.open_ask(task), approvals.numbered(task, a.number or 1)
  local is_open = open and ask and open.number == ask.number
  local is_repeat = ask and ask.state == a.state and (not is_answer or ask.text == a.text)
  if is_open and (a.state == 'denied' or is_answer == (open.tool == nil)) then
    approvals.close(task, a.state, a.text)
  elseif not is_repeat or (open and not a.number) then -- with no number, the caller may have meant the open ask
    refuse_decision(task, ask, open)
  end
  return replies.task(task)
end)

return messages
