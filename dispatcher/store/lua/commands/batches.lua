-- A batch is a task with no slot, whose worker submits its steps. Their ends are recorded in model/notices.lua, in the
-- same step as the end itself, so a batch that is stopped at any moment still has everything that it paid for.

local check = require('lib.check')
local constants = require('lib.constants')
local current = require('lib.current')
local db = require('lib.db')
local errors = require('lib.errors')
local values = require('lib.values')
local origins = require('model.origins')
local retention = require('model.retention')
local task_record = require('model.task_record')
local tasks = require('model.tasks')
local trees = require('model.trees')
local creation = require('lifecycle.creation')
local exits = require('lifecycle.exits')
local rerunning = require('lifecycle.rerunning')
local stopping = require('lifecycle.stopping')
local entry = require('commands.entry')
local replies = require('commands.replies')

local call, key, next_number = db.call, db.key, db.next_number
local digits, quote = values.digits, values.quote
local refuse = errors.refuse
local define_json, NEW, ACCEPTED = entry.define_json, entry.NEW, entry.ACCEPTED

local STEPS_A_CALL, STEP_BYTES_A_CALL = 200, constants.MAX_PROMPT_BYTES

local function need_batch(id)
  local batch = tasks.need(id)
  if not tasks.is_batch(batch) then refuse('INVALID', 'task ' .. quote(id) .. ' is not a batch') end
  if batch.run == 0 then refuse('NOT_FOUND', 'batch ' .. quote(id) .. ' is unknown or expired') end
  return batch
end

-- `pace` is how hard the batch pushes. It is no part of its content, so that a rerun can change it and lose nothing.
--   in:      the fields of `submit`, with `total` and `pace` and no subagent
--   reply:   the batch
--   refuses: as `submit`
define_json('start_batch', NEW, function(a)
  local pace = a.pace
  a.pace, a.subagent = nil, tasks.BATCH
  check.text('pace', pace, constants.MAX_DESCRIPTION_BYTES)
  creation.check_fields(a)
  check.id('parent', a.parent)
  local batch = creation.create(a, trees.place(a.parent, a.token))
  tasks.set_payload(batch, 'pace', pace)
  return replies.accepted(stopping.end_if_orphaned(batch, a.parent))
end)

-- A step that cannot be submitted, such as one whose prompt is too long, ends like any other that failed.
--   in:      {parent, token, task_id, subagent, description, step, code, message}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('refuse_step', NEW, function(a)
  local batch = tasks.need_claim(a.parent, a.token)
  local step = task_record.get(a.task_id .. '-refused-' .. digits(batch.run))
  if step.state then return end
  step.state, step.subagent, step.prompt, step.description = 'pending', a.subagent, '', a.description
  step.parent, step.request, step.depth, step.nested = batch.id, batch.request, batch.depth, '1'
  step.item, step.stage, step.run, step.tenant = a.step.item, a.step.stage, batch.run, batch.tenant
  step.seq, step.created_at = next_number(), current.now
  trees.add(step)
  exits.finish(step, 'error', a.code, a.message)
end)

-- The steps that ended from position `cursor` of the feed on, each with its result if that is one chunk.
--   in:      {id, cursor, mark_read}
--   reply:   {steps, texts, cursor, more, batch}, where `texts` has each step's result, or a null
--   refuses: NOT_FOUND
define_json('steps', ACCEPTED, function(a)
  local batch, steps, texts, bytes, cursor = need_batch(a.id), {}, {}, 0, a.cursor
  for _, id in ipairs(call('LRANGE', key('steps', a.id), cursor, cursor + STEPS_A_CALL - 1)) do
    local step = tasks.get(id)
    cursor = cursor + 1
    if step and not tasks.live(step) then -- else a rerun has replaced it
      local short = step.state == 'completed' and (step.chars or 0) <= constants.PAGE_CHARS
      local text = short and (call('LINDEX', key('result', id), 0) or '')
      steps[#steps + 1] = {
        id = id, item = step.item, stage = step.stage, state = step.state, run = step.run, seq = step.seq,
        code = step.error_code, message = step.error_message, started = step.started_at ~= nil,
        chars = step.chars, version = step.version, has_children = step.has_children and true,
        input_tokens = step.input_tokens, output_tokens = step.output_tokens, cost = step.cost,
        duration_ms = step.started_at and step.ended_at - step.started_at,
      }
      texts[#steps], bytes = text, bytes + #(text or '')
      if bytes > STEP_BYTES_A_CALL then break end
    end
  end
  local more = cursor < call('LLEN', key('steps', a.id))
  if a.mark_read and not more and not tasks.live(batch) then retention.mark_read(batch) end
  return entry.with_texts({ steps = steps, cursor = cursor, more = more, batch = replies.task(batch) }, texts)
end)

-- Runs a batch that ended without completing again. Its completed steps stand; the others are replaced as they are
-- submitted. `run` is the run that the caller saw, so that asking twice reopens once. A running task gives its `parent`
-- and `token`. If it is a retry of the batch's parent, the batch becomes its own.
--   in:      {id, run, parent?, token?}
--   reply:   the batch
--   refuses: NOT_FOUND, CONFLICT, CLAIM_LOST, STILL_RUNNING, BUDGET_EXCEEDED
define_json('reopen', NEW, function(a)
  local batch = need_batch(a.id)
  if tasks.live(batch) or batch.state == 'completed' or batch.run ~= a.run then return replies.task(batch) end
  if not batch.nested then return replies.task(rerunning.reopen(batch)) end
  local caller, parent = tasks.need_claim(a.parent or batch.parent, a.token), trees.parent(batch)
  if caller.id == batch.parent then return replies.task(rerunning.reopen(batch)) end
  if not (parent and origins.id(caller) == (origins.id(parent) or parent.id) and caller.tenant == batch.tenant) then
    refuse('NOT_FOUND', 'batch ' .. quote(a.id) .. ' is unknown or expired')
  end
  return replies.task(rerunning.reopen(batch, caller))
end)
