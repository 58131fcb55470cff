-- A task's record and payload, the checks of its claim, and its retention.
--   task:ID      the record, as JSON. Its fields are declared below. Times are milliseconds, and costs nano-dollars
--   payload:ID   what can be large: a long prompt, the schema, the inputs, the checkpoint
--   unread       the ended tasks, by when they ended
--   read         the ended tasks that a client has read, by the first read
--   talked       the ended tasks that are kept longer since they have a conversation, by its last turn
--   kept         the ended tasks that have a `keep_ms`, or are overdue but still needed, by when to check again

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')

local current, call, key, digits = db.current, db.call, db.key, db.digits
local refuse, quote, clip = check.refuse, check.quote, check.clip
local define, READ, with_texts = entry.define, entry.READ, entry.with_texts

local tasks = {}

-- What was submitted, apart from the text, is one JSON value: the task's `spec`. Tasks that were submitted alike have
-- the same spec, which a call decodes once. Code reads its fields as if they were the task's own, as in `task.model`.
-- The rules work on lists of tasks that share a spec, so whatever follows from the spec is done once for the list.
--
-- It is stored as [subagent, model, parent, tenant, {the other fields}], with false for an absent one, and without the
-- last item if that would be empty.
tasks.SPEC_FIELDS = {
  subagent = 'text', -- absent on a team's board, until a member takes the task
  model = 'text', -- absent whenever `subagent` is, and for a batch
  tenant = 'text',
  priority = 'number',
  lane = 'text', -- 'sync', or absent for a background task
  timeout_ms = 'number',
  ttl_ms = 'number', -- the option waiter_ttl_ms
  delay_ms = 'number',
  keep_ms = 'number',
  key = 'text', -- scheduling/keys.lua
  reports_end = 'flag', -- it runs the role's onEnd. The field `ended` of its payload describes the ended task
  has_deadline = 'flag', -- it is a step of `map --by`
  fingerprint = 'text', -- a hash of its session, inputs and the like, to tell a repeated submission from a conflict

  -- Its position in a tree (model/trees.lua).
  parent = 'text',
  request = 'text', -- not stored if it is the parent
  depth = 'number', -- not stored if it is 1
  nested = 'flag', -- its parent is a task
  above = 'text', -- the ids of its ancestors beyond its parent, and of any former parent, joined by tabs
  owner = 'text', -- for a batch's step: the batch's parent, whose maxActivePerParent the step counts towards
}

local record = db.declare_record('task', {
  spec = 'text',
  prompt = 'text', -- the first bytes; a longer prompt is whole in the payload
  description = 'text',
  has_payload = 'flag',
  has_staged = 'flag', -- it has staged inputs (model/content.lua)
  has_exact = 'flag', -- the payload has its result's exact form
  retry_of = 'text',
  seq = 'number', -- its number in the order of submission
  created_at = 'number',

  -- Its tree.
  adopted_at = 'number', -- when a manual retry of its parent became its parent
  has_children = 'flag',
  open = 'number', -- how many of its children are live

  -- Its state, and what it waits for.
  state = 'text', -- what users see
  at = 'text', -- where it is on its way (lifecycle/admission.lua lists the values)
  subject = 'text', -- what it is blocked on (scheduling/blocking.lua)
  after = 'text', -- its dependencies, as a JSON list
  blockers = 'number', -- how many of its dependencies have yet to complete
  pins = 'number', -- how many live tasks depend on it
  is_awaited = 'flag', -- a running task has begun to wait for it
  expires_at = 'number', -- the fixed time by which it must start
  queued_at = 'number', -- when it began to wait for a slot, if that was after `created_at`
  due_at = 'number', -- when its delay or its sleep ends, or its retry policy's wait for the next attempt
  slot_at = 'number', -- when it got the slot that it holds
  is_listed = 'flag', -- whenever it runs, the index says so at once (model/index.lua)

  -- The claim of the worker that runs it.
  token = 'text',
  worker = 'text',
  attempts = 'number',
  retries = 'number', -- how many attempts failed and were followed by another, under its retry policy
  last_code = 'text', -- the error of the latest failed attempt
  last_message = 'text',
  suspect = 'number', -- its group number, while it is suspected of crashing a worker (lifecycle/recovery.lua)
  signature = 'text', -- only workers whose handler has this signature may claim it (model/workers.lua)
  misfits = 'text', -- the signatures that its arguments did not fit, each followed by a line break
  deaths_parked = 'number', -- how many workers died, for no known cause, while it was parked on them
  started_at = 'number', -- when the first attempt started
  claimed_at = 'number', -- when its claim began, if that is not its first
  progress_at = 'number', -- when its worker last reported progress under this claim
  activity = 'text', -- what it is doing, as JSON from the worker
  has_news = 'flag', -- a child has ended, or a message or an answer has come, since it was claimed or last resumed
  aside = 'text', -- what it waits on, while its worker hands it back for want of room (lifecycle/recovery.lua)
  waiting = 'text', -- why a running task's next model call cannot start

  -- Its conversation and its mail.
  session = 'text', -- absent while it is the only task of its own session, which then has no record
  follows = 'text', -- the task before it in its session
  followed_by = 'text',
  team = 'text',
  member = 'text',
  seat = 'flag',
  is_message = 'flag', -- it was made from a message to an idle session, and the message is its prompt
  has_mail = 'flag',
  has_notices = 'flag',
  journal = 'text', -- the key of its journal, if it has one (model/journal.lua)
  mail_read = 'number',
  inbox_read = 'number',
  saves = 'number', -- how many checkpoints it has made, by which its worker can tell that one was lost

  -- What it asks of a person (model/approvals.lua).
  attended = 'text', -- 'yes' or 'no', if the producer said whether a person will answer for this tree
  asking = 'text', -- the key of the approval or question that is open
  approvals = 'number', -- how many approvals and answers it has asked for
  has_asked = 'flag',

  -- Supervision notices.
  supervised = 'text', -- its `activity` at the last supervision notice
  reports = 'number', -- how many supervision notices have named it
  supervised_at = 'number', -- when it last got a supervision notice about its children

  -- For a batch, and for a step of a batch.
  total = 'number',
  done = 'number',
  failed = 'number',
  run = 'number', -- 1, and one more each time that the batch is run again; 0 while it is being purged
  rerun_at = 'number', -- when it was last run again, which gave it a new `seq`
  stopped_run = 'number', -- the run in which it was told to take no more steps (`stop_batch`)
  is_page = 'flag', -- it is one of the batches of a `map` (lifecycle/batches.lua)
  item = 'number',
  stage = 'number',
  order = 'number', -- replaces `seq` in a step's rank, so that early items finish first
  last = 'flag', -- the step is its item's last stage

  -- For a batch that has a deadline, and for its steps (lifecycle/provider_batches.lua).
  by = 'number', -- the deadline
  by_from = 'number', -- when the deadline was set
  stages = 'number', -- how many stages each item has
  other_items = 'number', -- how many items of its job were left in other pages at that time
  is_late = 'flag', -- no time is left for providers' batches
  lines = 'number', -- how many of its steps have a line open
  gathering = 'text', -- the providers' batches that take more lines, as JSON: group -> name
  lengths = 'text', -- the output of its answered lines, as JSON: stage -> {count, tokens}
  warmed = 'text', -- the stages whose first line has been sent alone, to fill the provider's cache
  ways = 'text', -- the cheaper ways that are open to the step, joined by spaces: batch, flex
  line = 'text', -- its open line, as JSON
  has_answer = 'flag', -- its last line was answered, so it has paid work to finish

  -- Spending. JSON keeps 14 digits, which is exact up to $100,000 a task. The accounts are hashes, and always exact.
  input_tokens = 'number',
  output_tokens = 'number',
  cost = 'number',
  unconfirmed_cost = 'number',
  unpriced_tokens = 'number', -- the tokens that `cost` leaves out, as their model has no price
  reservations = 'text', -- its open model calls, as JSON (metering/calls.lua)
  open_spends = 'number', -- how many of its open calls are `ctx.spend` blocks
  waits = 'text', -- its model calls that cannot start yet, as JSON (metering/accounts.lua)
  failed_calls = 'number', -- how many model calls have failed since the last that succeeded
  last_failure = 'text',
  resets_at = 'number', -- the end of the day or month that refused its call
  answered_by = 'text', -- the model that answered its last successful call
  reported = 'text', -- the usage that this attempt has reported without reserving it (`accounts.pack`)
  sampled_at = 'number', -- when that usage was last checked against the budgets

  -- Its transcript (model/content.lua).
  followed = 'flag', -- a client follows its stream, so its worker sends text without delay
  record_writer = 'text', -- the attempt that wrote the last batch of marks
  record_batch = 'number',

  -- Its end.
  ended_at = 'number',
  version = 'text', -- the version of its subagent on the worker that ran it
  error_code = 'text',
  error_message = 'text',
  exception = 'text', -- for the code `exception`: the name of its type
  on_end = 'text', -- the latest onEnd task that reports its end. On an onEnd task: the previous such report
  retried_as = 'text', -- the manual retry that redoes its work
  is_seen = 'flag', -- its parent waits for it, or has seen it end without completing (lifecycle/retries.lua)
  is_handled = 'flag', -- its parent saw it fail and then completed, or it is below such a task
  uploading = 'flag', -- its worker has begun to upload a long output
  chars = 'number', -- the length of the result
  raw_chars = 'number', -- the length of the whole output, if the result is a fence inside that
  file = 'text', -- the path of its sidecar file
  stamp = 'text', -- shows whether that file has been changed since it was written
  changes = 'text', -- a summary of its patch, as JSON (model/checkouts.lua)
  read_at = 'number',
  erased = 'flag', -- an erasure has found it, and will delete it (lifecycle/erasure.lua)
  notice = 'text', -- the ids of the entries about it in its producer's inbox, joined by spaces
}, db.JSON)

-- === The spec ===

local NO_FIELDS = {}

-- Returns a spec as it is stored. This changes `fields`.
function tasks.encode_spec(fields)
  local stored = { fields.subagent or false, fields.model or false, fields.parent, fields.tenant or false }
  if fields.request == fields.parent then fields.request = nil end
  if fields.depth == 1 then fields.depth = nil end
  fields.subagent, fields.model, fields.parent, fields.tenant = nil, nil, nil, nil
  if next(fields) then stored[5] = fields end
  return cjson.encode(stored)
end

-- Returns the metatable through which tasks read the fields of a spec. Their `cache` is a table in which any module may
-- keep what it has worked out from that spec, until the call ends.
local function reader_of(text)
  local reader = current.memo.specs[text]
  if not reader then
    local stored = cjson.decode(text)
    local spec = {
      subagent = stored[1] or nil, model = stored[2] or nil, parent = stored[3], tenant = stored[4] or nil,
      request = stored[3], depth = 1, cache = {},
    }
    for field, value in pairs(stored[5] or NO_FIELDS) do spec[field] = value end
    reader = { __index = spec }
    current.memo.specs[text] = reader
  end
  return reader
end

-- lifecycle/migration.lua defines `tasks.upgrade`, and model/index.lua defines `tasks.watch`.
function record.on_load(task)
  local text = rawget(task, 'spec')
  setmetatable(task, text and reader_of(text) or nil)
  if current.outdated then tasks.upgrade(task) end
  if current.writes then tasks.watch(task) end
end

-- Returns the fields of a spec. Do not change them.
function tasks.read_spec(text)
  return reader_of(text).__index
end

-- Gives a task a spec, as JSON.
function tasks.set_spec(task, text)
  task.spec = text
  setmetatable(task, reader_of(text))
end

-- Gives a task a spec that differs from its present one in the fields of `changes`. False removes a field.
function tasks.change_spec(task, changes)
  for field in pairs(tasks.SPEC_FIELDS) do
    changes[field] = changes[field] ~= false and (changes[field] or task[field]) or nil
  end
  tasks.set_spec(task, tasks.encode_spec(changes))
end

-- Returns a table with the task's own fields and those of its spec. Changes to it are not saved.
function tasks.copy(task)
  local copy = { -- naming the usual fields gives the table its size at once, which is quicker than growing it
    id = nil, state = nil, at = nil, seq = nil, created_at = nil, prompt = nil, session = nil, waiting_on = nil,
    expires_at = nil, approval = nil, subagent = nil, model = nil, parent = nil, tenant = nil, request = nil,
    depth = nil, spec = nil, cache = nil,
  }
  for field, value in pairs(tasks.read_spec(task.spec)) do copy[field] = value end
  for field, value in pairs(task) do copy[field] = value end
  copy.spec, copy.cache = nil, nil
  return copy
end

-- Sorts tasks into lists that share a spec, keeping their order. Returns those lists. To sort other things that each
-- have a task, give the name of the `field` that holds it.
function tasks.by_spec(items, field)
  local lists, list_of = {}, {}
  for i = 1, #items do
    local spec = (field and items[i][field] or items[i]).spec
    local list = list_of[spec]
    if list then
      list[#list + 1] = items[i]
    else
      list = { items[i] }
      lists[#lists + 1], list_of[spec] = list, list
    end
  end
  return lists
end

-- === Finding a task ===

tasks.BATCH = '@batch'
tasks.record = record

-- Returns the task, or nil if there is none with that id.
function tasks.get(id)
  local task = record.get(id)
  return task.state and task or nil
end

-- Returns a task's own fields as they were last saved, and their JSON. It is quicker than `get`, and only for reading.
function tasks.peek(id)
  local text = call('GET', key('task', id))
  return text and cjson.decode(text) or NO_FIELDS, text
end

-- Returns a task as it was last saved, with its spec, or nil if there is none. Changes to it are not saved, which in a
-- call that writes spares the work of comparing and indexing it.
function tasks.read_only(id)
  local task = tasks.peek(id)
  if not task.spec then return nil end
  task.id = id
  return setmetatable(task, reader_of(task.spec))
end

-- Starts the record of a new, pending task. Its id must not be in use.
function tasks.create(id, spec, prompt)
  local task = record.create(id)
  tasks.set_spec(task, spec)
  task.state, task.seq, task.created_at, task.prompt = 'pending', db.next_number(), current.now, prompt
  if #prompt > constants.MAX_PREVIEW_BYTES then
    task.prompt = clip(prompt, constants.MAX_PREVIEW_BYTES)
    tasks.set_payload(task, 'prompt', prompt)
  end
  return task
end

-- Deletes a task's record.
function tasks.drop(task)
  task.state = nil
  record.drop(task.id)
end

-- Returns whether a task is being erased, even if the erasure has yet to reach it.
function tasks.is_erased(task)
  local erasing = current.erasing
  if task.erased or not next(erasing) then return task.erased ~= nil end
  local of_tenant = task.tenant and erasing['tenant\t' .. task.tenant] or 0
  return task.seq <= math.max(of_tenant, erasing['request\t' .. task.request] or 0)
end

-- Returns the task, or refuses with NOT_FOUND. `asker` is the running task that names the id, or the position of a new
-- task. An asker cannot find another tenant's task.
function tasks.need(id, asker)
  check.id('task id', id)
  local task = tasks.get(id)
  if task and (not asker or asker.tenant == task.tenant) and not tasks.is_erased(task) then return task end
  refuse('NOT_FOUND', 'task ' .. quote(id) .. ' is unknown or expired')
end

-- Returns whether the task exists and has not ended.
function tasks.live(task)
  return task ~= nil and task.ended_at == nil
end

function tasks.is_batch(task)
  return task.subagent == tasks.BATCH
end

-- Returns the kind of the task's subagent (dispatcher/names.py), or nil if the role no longer has it.
function tasks.kind(task)
  return (current.config.routes[task.subagent] or {}).kind
end

function tasks.is_agent(task)
  return tasks.kind(task) == 'agent'
end

-- Returns how many attempts count towards maxAttempts, for a task whose worker has just been lost. Attempts that failed
-- under the retry policy do not count.
function tasks.attempts_lost(task)
  return task.attempts - (task.retries or 0)
end

-- Returns the task if `token` is still that of its claim, and otherwise nil. This is the fencing check.
function tasks.claimed(id, token)
  local task = record.get(id)
  return token and task.token == token and task or nil
end

-- Returns the claimed task, or refuses with CLAIM_LOST. A task that was stopped keeps its claim until its worker lets
-- go. Until then only calls that report on its work are accepted, and those pass `even_stopped`.
function tasks.need_claim(id, token, even_stopped)
  local task = tasks.claimed(id, token)
  if task and (even_stopped or tasks.live(task)) then return task end
  refuse('CLAIM_LOST', 'task ' .. quote(id) .. ' was stopped or handed to another worker')
end

-- Tells a task that something it may be waiting for has happened. A task that was set aside while parked starts again.
function tasks.wake(task)
  db.signal('task', task.id)
  if task.token then
    task.has_news = '1'
  elseif task.at == 'children' or task.at == 'approval' then
    deferred.add('end_aside', task.id)
  end
end

-- === The payload ===

-- Returns the whole prompt.
function tasks.prompt(task)
  return tasks.payload(task, 'prompt') or task.prompt
end

-- Stores fields of the task's payload, given as names and values in turn.
function tasks.set_payload(task, ...)
  task.has_payload = '1'
  call('HSET', key('payload', task.id), ...)
end

function tasks.payload(task, field)
  return task.has_payload and call('HGET', key('payload', task.id), field) or nil
end

-- Reads the parts of a submission that are too large for the task's record.
--   in:      id
--   reply:   {texts}: names and values in turn, of prompt, schema?, inputs? and cwd?
--   refuses: NOT_FOUND
define('payload', READ, function(id)
  local task = tasks.need(id)
  local texts = { 'prompt', tasks.prompt(task) }
  for _, field in ipairs(call('HKEYS', key('payload', id))) do
    local text = field ~= 'prompt' and field ~= 'checkpoint' and tasks.payload(task, field)
    if text then texts[#texts + 1], texts[#texts + 2] = field, text end
  end
  return with_texts({}, texts)
end)

-- === Retention ===
-- The sets `unread`, `read` and `talked` store when something happened, and not when the task is due, so a changed
-- setting applies to every task. lifecycle/retention.lua does the deleting.

-- Starts the retention of tasks that have ended. A batch's steps have none, since they are deleted with the batch.
-- A page of `map` may have results that the output file lacks, so its `keep_ms` can only lengthen its retention.
function tasks.start_retention(list)
  local first = list[1]
  if first.keep_ms and not (first.item or first.is_page) then
    db.buffer_ids('ZADD', key('kept'), list, digits(current.now + first.keep_ms))
  elseif not first.item then
    db.buffer_ids('ZADD', key('unread'), list, current.now_text)
  end
end

function tasks.stop_retention(task)
  for _, set in ipairs({ 'unread', 'read', 'talked', 'kept' }) do db.buffer('ZREM', key(set), task.id) end
  task.read_at = nil
end

-- Moves a completed task to the shorter retention of results that have been read. A task that did not complete, or a
-- batch with failed items, stays unread, so that it can still be retried the next morning.
function tasks.mark_read(task)
  if task.read_at or task.item or task.state ~= 'completed' or task.failed or task.keep_ms then return end
  tasks.stop_retention(task)
  task.read_at = current.now
  call('ZADD', key('read'), current.now, task.id)
end

return tasks
