-- The entry points that submit work: one task, or many. `admission.create` stores each task.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local content = require('model.content')
local settings = require('model.settings')
local trees = require('model.trees')
local replies = require('scheduling.replies')
local admission = require('lifecycle.admission')
local exits = require('lifecycle.exits')

local current = db.current
local refuse, quote = check.refuse, check.quote
local define_list, define_json, NEW = entry.define_list, entry.define_json, entry.NEW

local submitting = {}

-- === One task ===

-- Returns a checker with its bounds filled in.
local function bounded(checker, ...)
  local extra = { ... }
  return function(name, value) checker(name, value, unpack(extra)) end
end

local function unchecked() end

local ON_CONFLICT = { queue = true, join = true, replace = true }

-- The fields of a submission, each with its checker.
local SUBMIT_FIELDS = {
  subagent = check.id,
  parent = check.id,
  task_id = check.id,
  session = check.id,
  tenant = check.id,
  key = check.id,
  on_conflict = function(name, value)
    if not ON_CONFLICT[value] then refuse('INVALID', name .. ' must be queue, join or replace') end
  end,
  prompt = bounded(check.text, constants.MAX_PROMPT_BYTES, '; send large text as inputs'),
  description = bounded(check.text, constants.MAX_DESCRIPTION_BYTES),
  cwd = bounded(check.text, 4096),
  schema = function(name, value)
    check.text(name .. ' (JSON inside a string)', value, constants.MAX_SCHEMA_BYTES)
    -- The Python client has checked its own, and decoding a schema for each task would slow every submit.
    if current.from_outside and not (value:find('^%s*{') and pcall(cjson.decode, value)) then
      refuse('INVALID', name .. ' must be a JSON object, inside a string')
    end
  end,
  priority = bounded(check.integer, -constants.MAX_PRIORITY, constants.MAX_PRIORITY),
  timeout_ms = bounded(check.integer, 1, constants.MAX_MS),
  waiter_ttl_ms = bounded(check.integer, 1, constants.MAX_MS),
  delay_ms = bounded(check.integer, 0, constants.MAX_MS),
  keep_ms = bounded(check.integer, 1, constants.MAX_MS),
  attended = check.boolean,
  after = function(name, ids)
    check.list(name, ids, constants.MAX_DEPENDENCIES)
    for _, id in ipairs(ids) do check.id('an id in after', id) end
  end,
  inputs = function(name, inputs) content.check_inputs(name, inputs) end,
  trace = bounded(check.text, 1024), -- a W3C traceparent, and after a space its tracestate
  -- The rest are sent by the Python client.
  sync = check.boolean,
  exact = bounded(check.text, constants.MAX_PROMPT_BYTES), -- the prompt as only a handler gets it, with its secrets
  decimal_commas = bounded(check.text, 1), -- the prompt is a row of a table that writes 1,5 for 1.5
  shared_chars = bounded(check.text, 9), -- how much of a step's prompt the other steps of its stage begin with too
  token = check.id, -- the parent is a running task, and this is its claim
  redoes = check.id, -- if the parent is a manual retry or a rerun of `map`: the failed task that this one replaces
  total = bounded(check.integer, 0, constants.MAX_ITEMS), -- how many items a batch has
  steps = unchecked, -- {item, stage, last?, order?, description?} for each task; read only when the parent is a batch
}

function submitting.check_fields(a)
  for field, value in pairs(a) do
    local checker = SUBMIT_FIELDS[field] or refuse('INVALID', 'unknown field ' .. quote(field))
    checker(field, value)
  end
  if a.prompt == nil then refuse('INVALID', 'prompt is required') end
  if a.on_conflict and not a.key then refuse('INVALID', 'on_conflict needs a key') end
end

-- Accepts a task. After MISSING_INPUTS, upload the inputs and send the same call again. STILL_RUNNING means that this
-- batch step is still running from the batch's last run, or that its batch is stopping.
--   in:      the fields of SUBMIT_FIELDS
--   reply:   the task
--   refuses: CONFLICT, NOT_FOUND, CLAIM_LOST, LIMIT, BUDGET_EXCEEDED, QUEUE_FULL, MISSING_INPUTS, STILL_RUNNING
define_json('submit', NEW, function(a)
  submitting.check_fields(a)
  settings.route(a.subagent) -- this also refuses a batch, which has an entry point of its own
  if not a.parent then
    a.task_id = a.task_id or admission.new_id()
    a.parent = trees.own_request(a.task_id)
  end
  return replies.accepted(exits.end_if_orphaned(admission.create(a, trees.position_under(a.parent, a.token)), a.parent))
end)

-- === Many tasks ===

-- Adds tasks that were accepted together to the reply of `submit_many`. Neighbours that wait alike share an entry.
local function add_accepted(reply, list)
  local last
  for i = 1, #list do
    local task = list[i]
    if last and task.at == list[i - 1].at and task.at and task.seq == list[i - 1].seq + 1 then
      last.count = last.count + 1
    else
      last = { task = replies.task(task), count = 1 }
      reply[#reply + 1] = last
    end
  end
end

-- Checks the options of a list, and returns them with its position.
local function check_list(options)
  local a = check.object(options)
  a.prompt = ''
  submitting.check_fields(a)
  settings.route(a.subagent)
  check.id('parent', a.parent)
  local position = trees.position_under(a.parent, a.token)
  if position.batch and position.batch.stopped_run == position.batch.run then
    refuse('STILL_RUNNING', 'the batch is stopping, and takes no more steps')
  end
  return a, position
end

-- Returns how many of the tasks from index `from` on have a good id and prompt, or refuses the first.
local function count_good(ids, prompts, from)
  local function check_task(i)
    check.id('task_id', ids[i])
    if #prompts[i] > constants.MAX_PROMPT_BYTES then SUBMIT_FIELDS.prompt('prompt', prompts[i]) end
  end
  check_task(from)
  local good = 1
  pcall(function()
    while ids[from + good] do
      check_task(from + good)
      good = good + 1
    end
  end)
  return good
end

-- Accepts or refuses the tasks of one list, and adds that to the reply. Returns whether it got through them all.
local function submit_list(reply, options, ids, prompts, stops_at_refusal)
  local from, good_until, a, position = 1, 0
  local function accept_some()
    if not a then a, position = check_list(options) end
    if from > good_until then good_until = from + count_good(ids, prompts, from) - 1 end
    local list = admission.create_list(a, position, nil, ids, prompts, from, good_until)
    exits.end_if_orphaned(list[1], a.parent)
    current.memo.work_done = current.memo.work_done + deferred.reset_limit()
    deferred.run()
    add_accepted(reply, list)
    return #list
  end
  while ids[from] do
    if reply[1] and deferred.over_limit(current.memo.work_done) then return false end
    local ok, count = pcall(accept_some)
    current.memo.work_done = current.memo.work_done + deferred.reset_limit()
    -- A fault is one task's error too. Raising it would leave the call's other tasks half written.
    if not ok then reply[#reply + 1] = { error = entry.error_text(count) } end
    if not ok and stops_at_refusal then return false end
    from = from + (ok and count or 1)
  end
  return true
end

-- Accepts lists of tasks, in order. The tasks of a list differ only in their ids, prompts and `steps`. With the mode
-- "all", it goes on after a task that is refused; with "until_refused", it stops there. It also stops once it has done
-- one call's share of work. The caller sends the rest again.
--   in:      mode, and for each list: {the fields of `submit` but task_id and prompt}, count, (id, prompt)...
--   reply:   for the first tasks, at least one: {error} for a task that is refused, or {task, count} for `count` tasks
--            that were accepted, of which `task` is the first, and the others differ only in id, prompt and `seq`
--   refuses: nothing as a whole. A task's error is one of `submit`
define_list('submit_many', NEW, function(args)
  local reply, at = {}, 2
  current.memo.work_done = 0
  while args[at] do
    local ids, prompts, count = {}, {}, tonumber(args[at + 1])
    for i = 1, count do ids[i], prompts[i] = args[at + 2 * i], args[at + 2 * i + 1] end
    if not submit_list(reply, args[at], ids, prompts, args[1] == 'until_refused') then break end
    at = at + 2 * count + 2
  end
  return reply
end)

return submitting
