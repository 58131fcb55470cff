-- Stores a task's journal: the outcomes of its calls that must happen only once. Every later attempt finds them there,
-- and so does the task that redoes its work. The worker derives each entry's ID (dispatcher/journal.py). A child needs
-- no field here, since it is stored as the task with that ID.
--   journal:N   a hash with these fields:
--     ID                        what a message did (model/mail.lua)
--     receiver:TASK             that task as it was when it got a message
--     join<tab>ID               the task that a submission joined by its key (scheduling/keys.lua)
--     answer:ID                 the answer to a question
--     step:ID, step_bytes       a step's result; the size of all such results
--     sleep:ID                  when a sleep ends
--     position:N, position      part N of the ids that the task's checkpoint covers; how many parts there are
--     mail_saved                how many messages that checkpoint covers, if the task read more and then failed
--     line:NAME, answer-of:NAME a call in a provider's batch, and its answer (lifecycle/provider_batches.lua)
--   journal:N:calls   ID -> a model's answer, compressed (workers/gateway/replay.py);  bytes -> the size of all
--   sent:ID           the outcome of a producer's message or join (`journal.remember`)
-- A journal passes from task to task, so its key has a number of its own. The task that has it names it in `journal`.

local constants = require('lib.constants')
local db = require('lib.db')
local entry = require('lib.entry')
local tasks = require('model.tasks')
local trees = require('model.trees')

local call, key, digits = db.call, db.key, db.digits
local define_json, ACCEPTED, READ, with_texts = entry.define_json, entry.ACCEPTED, entry.READ, entry.with_texts

local journal = {}

function journal.get(task, field)
  return task.journal and call('HGET', key(task.journal), field) or nil
end

-- Returns the name of the task's journal, which it is given on first use.
local function need_journal(task)
  task.journal = task.journal or 'journal:' .. digits(db.next_number())
  return task.journal
end

function journal.put(task, field, text)
  call('HSET', key(need_journal(task)), field, text)
end

local SENT_KEPT_MS = 600000

-- Stores the outcome of a call, so that a repeat can get the same. A running `caller` keeps it in its journal. A
-- producer has none, so its outcome is kept only for as long as a resend can come.
function journal.remember(caller, id, outcome)
  if caller then journal.put(caller, id, outcome) else call('SET', key('sent', id), outcome, 'PX', SENT_KEPT_MS) end
end

function journal.recall(caller, id)
  if caller then return journal.get(caller, id) end
  return call('GET', key('sent', id))
end

function journal.delete(task)
  if task.journal then call('UNLINK', key(task.journal), key(task.journal, 'calls')) end
  task.journal = nil
end

-- Returns the messages that an ended task read after its last checkpoint, only once. They are at most
-- MAX_UNREAD_MESSAGES.
local function take_unsaved_messages(task)
  local saved = journal.get(task, 'mail_saved')
  if not saved then return {} end
  call('HDEL', key(task.journal), 'mail_saved')
  return call('LRANGE', key('mailbox', task.id), saved, task.mail_read - 1)
end

-- Takes from an ended task what its next attempt would have had: its origin, checkpoint, journal and unsaved messages.
-- Returns a function that gives those to the task that redoes its work, even if `task` has been purged by then. An
-- agent or a program passes on only its origin, unless the new task `resumes_conversation`, to which the rest refers.
function journal.hand_over(task, resumes_conversation)
  local origin, messages, stored, checkpoint = trees.next_origin(task), {}, nil, nil
  if resumes_conversation or not (tasks.is_agent(task) or tasks.kind(task) == 'program') then
    messages, checkpoint = take_unsaved_messages(task), tasks.payload(task, 'checkpoint')
    stored, task.journal = task.journal, nil
  end
  return function(again)
    tasks.set_payload(again, 'origin', origin)
    if checkpoint then tasks.set_payload(again, 'checkpoint', checkpoint) end
    if messages[1] then
      call('RPUSH', key('mailbox', again.id), unpack(messages))
      again.has_mail = '1'
    end
    again.journal = stored
  end
end

-- === Steps and sleeps ===

-- Stores how many messages each of the handler's earlier reads took. `reads` maps an ID to a count. What the handler
-- did next may depend on those messages, so a later attempt must read the same. It looks each count up like a step.
local function save_reads(task, reads)
  for id, count in pairs(reads or {}) do journal.put(task, 'step:' .. id, digits(count)) end
end

-- Reads the result of a running task's step.
--   in:      {id, token, step}
--   reply:   {texts}, which has the result if the step has finished
--   refuses: CLAIM_LOST
define_json('read_step', READ, function(a)
  return with_texts({}, { journal.get(tasks.need_claim(a.id, a.token), 'step:' .. a.step) })
end)

-- Saves the result of a step. A task that was stopped may still do so, for the sake of a manual retry.
--   in:      {id, token, step, text, reads?}
--   reply:   whether the journal had room for it
--   refuses: CLAIM_LOST
define_json('save_step', ACCEPTED, function(a)
  local task, field = tasks.need_claim(a.id, a.token, true), 'step:' .. a.step
  if task.journal and call('HEXISTS', key(task.journal), field) == 1 then return true end
  local bytes = (tonumber(journal.get(task, 'step_bytes')) or 0) + #a.text
  if bytes > constants.MAX_STEPS_BYTES then return false end
  journal.put(task, field, a.text)
  journal.put(task, 'step_bytes', digits(bytes))
  save_reads(task, a.reads)
end)

-- Notes when a sleep of `ms` ends, unless an earlier attempt has done so under one of its `ids`. The task goes on
-- running: it is the outcome of its attempt that blocks it (lifecycle/claims.lua).
--   in:      {id, token, ids, ms, reads?}
--   reply:   {wake_at, left_ms}
--   refuses: CLAIM_LOST
define_json('begin_sleep', ACCEPTED, function(a)
  local task, wake_at = tasks.need_claim(a.id, a.token), nil
  for _, id in ipairs(a.ids) do wake_at = wake_at or tonumber(journal.get(task, 'sleep:' .. id)) end
  if not wake_at then
    wake_at = db.current.now + a.ms
    for _, id in ipairs(a.ids) do journal.put(task, 'sleep:' .. id, digits(wake_at)) end
    save_reads(task, a.reads)
  end
  return { wake_at = wake_at, left_ms = wake_at - db.current.now }
end)

-- === The position that a checkpoint saves ===

local function count_parts(task)
  return tonumber(journal.get(task, 'position')) or 0
end

-- Stores that the position has `parts` parts, of which `new_part`, if given, is the last. Stores nothing and returns
-- false if an earlier part is missing.
function journal.save_position(task, parts, new_part)
  local stored = count_parts(task)
  if stored < (new_part and parts - 1 or parts) then return false end
  if new_part then journal.put(task, 'position:' .. digits(parts), new_part) end
  if parts ~= stored then journal.put(task, 'position', digits(parts)) end
  return true
end

local PARTS_A_CALL = 500

-- Reads some parts of the position of a running task's checkpoint, after the first `skipped`.
--   in:      {id, token, skipped}
--   reply:   {texts, more}
--   refuses: CLAIM_LOST
define_json('position', READ, function(a)
  local task, texts, bytes = tasks.need_claim(a.id, a.token), {}, 0
  local left = count_parts(task) - a.skipped
  while #texts < math.min(left, PARTS_A_CALL) and bytes < constants.MAX_PROMPT_BYTES do
    texts[#texts + 1] = journal.get(task, 'position:' .. digits(a.skipped + #texts + 1)) or ''
    bytes = bytes + #texts[#texts]
  end
  return with_texts({ more = #texts < left }, texts)
end)

-- === The models' answers, which the gateway replays ===
-- They have a key of their own, so that one command drops them all.

local FIELD_BYTES = 100 -- about what Redis needs for a field besides its value

-- Drops the answers of a task that has failed, since one of them may be the cause.
function journal.drop_answers(task)
  if task.journal then call('UNLINK', key(task.journal, 'calls')) end
end

-- Keeps a model's answer, as bytes. A stopped task may still do so, for the sake of a manual retry. A server that is
-- out of memory refuses the call, since the task can go on without it.
--   in:      id, token, answer's id, answer
--   reply:   whether the journal had room for it
--   refuses: CLAIM_LOST
entry.define('keep_answer', entry.NEW, function(id, token, answer_id, answer)
  local task = tasks.need_claim(id, token, true)
  local calls = key(need_journal(task), 'calls')
  local replaced = call('HSTRLEN', calls, answer_id)
  local bytes = (tonumber(call('HGET', calls, 'bytes')) or 0) + #answer + (replaced > 0 and -replaced or FIELD_BYTES)
  if bytes > constants.MAX_ANSWERS_BYTES then return false end
  call('HSET', calls, answer_id, answer, 'bytes', digits(bytes))
end)

-- Reads a kept answer of a running task.
--   in:      id, token, answer's id
--   reply:   {texts}, which has the answer if there is one
--   refuses: CLAIM_LOST
entry.define('read_answer', READ, function(id, token, answer_id)
  local task = tasks.need_claim(id, token)
  return with_texts({}, { task.journal and call('HGET', key(task.journal, 'calls'), answer_id) or nil })
end)

return journal
