-- Finds a message its reader: a live task, or a new one that wakes the session.

local constants = require('lib.constants')
local db = require('lib.db')
local errors = require('lib.errors')
local approvals = require('model.approvals')
local mail = require('model.mail')
local notices = require('model.notices')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local trees = require('model.trees')
local creation = require('lifecycle.creation')
local rerunning = require('lifecycle.rerunning')

local call, key = db.call, db.key

local delivery = {}

-- A woken session works where it did before, unless that is outside the folder of its new parent.
local function folder_for(last, place)
  local parent = trees.parent(place)
  local before, bound = last and tasks.payload(last, 'cwd'), parent and tasks.payload(parent, 'cwd')
  if bound and bound ~= '.' and (before or ''):sub(1, #bound + 1) ~= bound .. '/' then return bound end
  return before
end

-- Whether the task was interrupted before its prompt became part of the conversation. A message must then resume it
-- whole, with its prompt, inputs and dependencies, or the model would get only "carry on".
local function is_unbegun(task)
  return task.error_code == 'interrupted' and not (task.started_at or task.retried_as or task.is_message or task.item)
end

-- Starts a new task in a session, with the message as its prompt. `last` is a task of that session, if any is kept.
-- It names the session where it can, since the session's own id may by now be that of an unrelated task.
function delivery.wake(source, last, text, id, place)
  if last and is_unbegun(last) then return mail.put(rerunning.copy(last, place, id), text) end
  local task = creation.create({
    task_id = id, subagent = source.subagent, session = (last or source).id, prompt = text,
    cwd = folder_for(last, place), tenant = source.tenant or '',
    description = source.member and 'message' or last.description, timeout_ms = last and last.timeout_ms,
    waiter_ttl_ms = source.member and constants.MAX_MS or nil, -- a member's message waits for as long as it takes
  }, place)
  task.is_message = '1'
  if last then approvals.inherit(task, last) end
  return task
end

-- Gives the message to the task that has the session's turn, or will next, or else to a new one.
function delivery.to_session(session, text, id, find_place, known)
  local last = sessions.last(session)
  -- A retry that still waits for its dependencies has no turn yet, but nothing may overtake its prompt.
  local task = sessions.current(session) or (tasks.live(last) and last.retry_of and last)
  if task then return mail.put(task, text) end
  return delivery.wake(session, last or known, text, id, find_place())
end

-- A message is for the member, not for one task of it. But a cancel must not be undone by a wake.
-- Returns the task that got it, if one did.
local function pass_on(task, text)
  local session = task.member and task.state ~= 'cancelled' and sessions.get(task.session)
  if not (session and session.team) then return false end
  local passed, outcome = pcall(delivery.to_session, session, text, nil, function() return trees.beside(task) end)
  if not passed and not errors.is_refusal(outcome) then error(outcome, 0) end
  return passed and outcome
end

local function report_undelivered(task, text)
  notices.post(task, {
    kind = 'undelivered', task_id = task.id, description = task.description, member = task.member, message = text,
  })
end

-- Sees to what an ended task has left unread, which includes the message that woke it if it never started.
function delivery.close(task)
  notices.pass_on_undelivered(task)
  if task.is_message and not task.started_at then
    report_undelivered(task, tasks.payload(task, 'prompt') or task.prompt)
  end
  if task.has_notices or task.has_sent then call('UNLINK', key('task-inbox', task.id), key('sent-by', task.id)) end
  task.has_notices, task.has_sent, task.inbox_read = nil, nil, nil
  if not task.has_mail then return end
  for i, text in ipairs(call('LRANGE', key('mailbox', task.id), task.mail_read or 0, -1)) do
    local receiver = pass_on(task, text)
    if receiver then
      mail.note_passed_on(task, (task.mail_read or 0) + i, receiver)
    else
      report_undelivered(task, text)
    end
  end
end

return delivery
