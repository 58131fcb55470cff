-- The entry points of batches: starting one, reading its ended steps, stopping it, and running it again.
--
-- A batch is a task with no slot, whose worker submits its steps. A step's end is added to `steps:BATCH` in the call
-- that ends the step (model/mail.lua), so a batch that is stopped at any moment still has everything that it paid for.
--
-- `map` runs its items as a chain of batches, its pages. A page's payload has `behind`: the ids of the earlier pages
-- that were live at its start, joined by spaces. Their unfinished items count against its own concurrency, apart
-- from those that wait for a provider's batch.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local content = require('model.content')
local mail = require('model.mail')
local tasks = require('model.tasks')
local trees = require('model.trees')
local blocking = require('scheduling.blocking')
local pools = require('scheduling.pools')
local queues = require('scheduling.queues')
local replies = require('scheduling.replies')
local admission = require('lifecycle.admission')
local exits = require('lifecycle.exits')
local retention = require('lifecycle.retention')
local retries = require('lifecycle.retries')
local submitting = require('lifecycle.submitting')

local call, key, digits = db.call, db.key, db.digits
local refuse, quote = check.refuse, check.quote
local define_json, with_texts, NEW, ACCEPTED = entry.define_json, entry.with_texts, entry.NEW, entry.ACCEPTED

local STEPS_A_CALL, STEP_BYTES_A_CALL = 200, constants.MAX_PROMPT_BYTES

local function need_batch(id)
  local batch = tasks.need(id)
  if not tasks.is_batch(batch) then refuse('INVALID', 'task ' .. quote(id) .. ' is not a batch') end
  if batch.run == 0 then refuse('NOT_FOUND', 'batch ' .. quote(id) .. ' is unknown or expired') end
  return batch
end

local function set_deadline(batch, deadline)
  batch.by, batch.by_from, batch.is_late = deadline.by, deadline.since, nil
  batch.stages, batch.other_items = deadline.stages, deadline.other_items
end

-- Accepts a batch. `pace` says how fast its worker submits steps. It is not part of the fingerprint, so a later run can
-- change the pace and keep the steps that are done.
--   in:      the fields of `submit`, with `total`, `pace`, for a page `behind` and `deadline`?, and no subagent
--   reply:   the batch
--   refuses: as `submit`
define_json('start_batch', NEW, function(a)
  local pace, behind, deadline = a.pace, a.behind, a.deadline
  a.pace, a.behind, a.deadline, a.subagent = nil, nil, nil, tasks.BATCH
  check.text('behind', behind or '', constants.MAX_DESCRIPTION_BYTES)
  check.text('pace', pace, constants.MAX_DESCRIPTION_BYTES)
  submitting.check_fields(a)
  check.id('parent', a.parent)
  if a.on_conflict == 'join' then refuse('INVALID', 'a batch cannot join by its key: the same call again joins it') end
  local batch = admission.create(a, trees.position_under(a.parent, a.token))
  tasks.set_payload(batch, 'pace', pace)
  if deadline then set_deadline(batch, deadline) end
  if behind then
    batch.is_page = '1'
    tasks.set_payload(batch, 'behind', behind)
  end
  return replies.accepted(exits.end_if_orphaned(batch, a.parent))
end)

-- Gives a new deadline to a page that a rerun of `map` has picked up.
--   in:      {id, deadline}, which is {by, since, stages, other_items}
--   reply:   true
--   refuses: NOT_FOUND
define_json('set_deadline', ACCEPTED, function(a)
  set_deadline(need_batch(a.id), a.deadline)
  deferred.add('review_provider_batches', a.id)
end)

-- Stores a step as failed, when its worker could not submit it, for example because its prompt is too long.
--   in:      {parent, token, task_id, subagent, step, code, message}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('refuse_step', NEW, function(a)
  local batch = tasks.need_claim(a.parent, a.token)
  local id = a.task_id .. '-refused-' .. digits(batch.run)
  if tasks.get(id) then return end
  local step = tasks.create(id, tasks.encode_spec({
    subagent = a.subagent, tenant = batch.tenant,
    parent = batch.id, request = batch.request, depth = batch.depth, nested = '1', above = trees.ancestor_ids(batch),
  }), '')
  step.description, step.item, step.stage, step.run = a.step.description, a.step.item, a.step.stage, batch.run
  trees.add({ step })
  exits.finish({ step }, 'error', a.code, a.message)
end)

-- Returns how many of a batch's steps wait for a provider's batch, or for their turn after one.
local function count_batched(id, batch)
  return batch.by and (batch.lines or 0) + blocking.count('provider_batch', id) or 0
end

-- Returns how many items besides a page's own count towards its concurrency: the unfinished items of the pages before
-- it. Batched steps do not count, the page's own included, so the number can be negative.
local function items_ahead(batch)
  local count = 0 - count_batched(batch.id, batch)
  for id in (batch.is_page and tasks.payload(batch, 'behind') or ''):gmatch('%S+') do
    local page = tasks.peek(id)
    if page.total and not page.ended_at then
      count = count + page.total - (page.done or 0) - (page.failed or 0) - count_batched(id, page)
    end
  end
  return count
end

-- Returns how many slots one parent can have on these models together.
local function slots_on(models)
  local sum = 0
  for _, model in ipairs(models) do
    local limits = pools.limits(model)
    local background = limits.maxConcurrent - limits.syncReservedSlots
    sum = sum + (limits.softCap and background or math.min(background, limits.maxActivePerParent))
  end
  return sum
end

-- Lets a batched step go on, within its batch's concurrency and its share of the queue. `steps` and `plan_line` wake
-- the next, so thousands of answers neither fill the queue nor start thousands of ordinary calls at once.
function blocking.wakers.provider_batch(id)
  local batch, step = tasks.get(id), blocking.first('provider_batch', id)
  if not step or admission.hold_for(step) == 'provider_batch' or not queues.has_room_for(step) then return false end
  local most = batch and cjson.decode(tasks.payload(batch, 'pace')).max_concurrency
  if most and (batch.open or 0) + items_ahead(batch) >= most then return false end
  admission.readmit(step)
  return true
end

-- Names the entry of `steps:BATCH` that comes before `cursor`. If a failover has lost it, another has its place.
local function mark_at(batch_id, cursor)
  local id = cursor > 0 and call('LINDEX', key('steps', batch_id), cursor - 1)
  return id and id .. ' ' .. db.digits(tasks.peek(id).ended_at or 0) or ''
end

-- Reads a batch's ended steps from index `cursor` of `steps:BATCH` on, each with its result if that is one chunk. The
-- results of items' last stages are left out unless `results` is set, which also marks an ended batch as read.
-- If the `mark` that came with the cursor no longer fits, it reads from the start.
--   in:      {id, cursor, mark?, results?, models?}
--   reply:   {texts, cursor, mark, more, batch, stopping, ahead, slots}. `texts` has a list for each step: its id, its
--            record as JSON, and its result or a null. `slots` is how many the batch can have on those `models`
--   refuses: NOT_FOUND
define_json('steps', ACCEPTED, function(a)
  local batch, steps, bytes, cursor = need_batch(a.id), {}, 0, a.cursor
  if a.mark and a.mark ~= mark_at(a.id, cursor) then cursor = 0 end
  for _, id in ipairs(call('LRANGE', key('steps', a.id), cursor, cursor + STEPS_A_CALL - 1)) do
    local step, record = tasks.peek(id)
    cursor = cursor + 1
    if step.ended_at then -- otherwise a later run has replaced the step
      local short = step.state == 'completed' and (step.chars or 0) <= constants.PAGE_CHARS
      local text = short and (a.results or not step.last) and (call('LINDEX', key('result', id), '0') or '')
      steps[#steps + 1], bytes = { id, record, text }, bytes + #record + #(text or '')
      if bytes > STEP_BYTES_A_CALL then break end
    end
  end
  local more = cursor < call('LLEN', key('steps', a.id))
  if batch.by then
    blocking.wake('provider_batch', batch.id)
    deferred.run() -- first, so that these steps go ahead of new items
  end
  if a.results and not more and not tasks.live(batch) then tasks.mark_read(batch) end
  local reply = { cursor = cursor, more = more, batch = replies.task(batch), ahead = items_ahead(batch) }
  reply.mark = a.mark and mark_at(a.id, cursor)
  reply.stopping, reply.slots = batch.stopped_run == batch.run, slots_on(a.models or {})
  return with_texts(reply, steps)
end)

-- Deletes some of an ended page's steps ahead of their retention, and after the last the page itself with its items.
--   in:      id
--   reply:   whether there may be more
--   refuses: nothing
entry.define('drop_page', ACCEPTED, function(id)
  local page = tasks.get(id)
  if page and page.is_page and not tasks.live(page) then
    content.expire_inputs(page)
    if retention.purge_early(page) then return true end
  end
  return content.sweep_blobs()
end)

-- Returns whether a live step is worth waiting for. One that waits to start, for a person, for a new day or month, or
-- to make its first model call has nothing under way, unless that call went into a provider's batch.
local function is_under_way(step)
  if step.line or step.has_answer then return true end
  if step.state == 'pending' or step.asking then return false end
  if step.waiting == 'tenant_budget' then return (step.reservations or '{}') ~= '{}' end
  return not step.waiting or step.reservations or step.input_tokens
end

-- Stops a batch and keeps what is paid for: it takes no more steps, and its worker cancels it when the last has ended.
-- Each call looks at some of the live steps, and cancels those that have nothing under way. Start with the cursor "0",
-- and call again with the reply's until that is "0".
--   in:      {id, cursor}
--   reply:   {cursor, under_way}, which counts the steps that it left running
--   refuses: NOT_FOUND
define_json('stop_batch', ACCEPTED, function(a)
  local batch, under_way = need_batch(a.id), 0
  if batch.lines and batch.stopped_run ~= batch.run then deferred.add('review_provider_batches', batch.id) end
  batch.stopped_run = batch.run
  mail.signal_steps(batch)
  tasks.wake(batch)
  local cursor, ids = unpack(call('SSCAN', key('open', batch.id), a.cursor, 'COUNT', STEPS_A_CALL))
  for _, id in ipairs(ids) do
    local step = tasks.get(id)
    if tasks.live(step) and is_under_way(step) then
      under_way = under_way + 1
    elseif tasks.live(step) then
      exits.cancel_with_batch(step)
    end
  end
  return { cursor = cursor, under_way = under_way }
end)

-- Runs a batch again that ended without completing (`retries.reopen_batch`). `run` is the run that the caller saw, so
-- that a resend reopens nothing. A running task gives its id as `parent`, and its `token`. If that task is a manual
-- retry of the batch's parent, it adopts the batch.
--   in:      {id, run, parent?, token?}
--   reply:   the batch
--   refuses: NOT_FOUND, CONFLICT, CLAIM_LOST, STILL_RUNNING, BUDGET_EXCEEDED
define_json('reopen', NEW, function(a)
  local batch = need_batch(a.id)
  if tasks.live(batch) or batch.state == 'completed' or batch.run ~= a.run then return replies.task(batch) end
  if not batch.nested then return replies.task(retries.reopen_batch(batch)) end
  local caller, parent = tasks.need_claim(a.parent or batch.parent, a.token), trees.parent(batch)
  if caller.id == batch.parent then return replies.task(retries.reopen_batch(batch)) end
  local retries_parent = parent and trees.origin_id(caller) == (trees.origin_id(parent) or parent.id)
  if not retries_parent or caller.tenant ~= batch.tenant then
    refuse('NOT_FOUND', 'batch ' .. quote(a.id) .. ' is unknown or expired')
  end
  return replies.task(retries.reopen_batch(batch, caller))
end)
