-- Accepting a task.

local check = require('lib.check')
local constants = require('lib.constants')
local current = require('lib.current')
local db = require('lib.db')
local errors = require('lib.errors')
local telemetry = require('lib.telemetry')
local values = require('lib.values')
local blobs = require('model.blobs')
local origins = require('model.origins')
local sessions = require('model.sessions')
local settings = require('model.settings')
local task_record = require('model.task_record')
local tasks = require('model.tasks')
local teams = require('model.teams')
local tenants = require('model.tenants')
local trees = require('model.trees')
local due = require('scheduling.due')
local gates = require('scheduling.gates')
local budgets = require('metering.budgets')
local admission = require('lifecycle.admission')
local backpressure = require('lifecycle.backpressure')
local purging = require('lifecycle.purging')

local next_number = db.next_number
local plus, quote = values.plus, values.quote
local refuse = errors.refuse

local creation = {}

local function bounded(checker, ...)
  local extra = { ... }
  return function(name, value) checker(name, value, unpack(extra)) end
end

local function unchecked() end

local SUBMIT_FIELDS = {
  subagent = check.id,
  parent = check.id,
  task_id = check.id,
  session = check.id,
  tenant = check.id,
  prompt = bounded(check.text, constants.MAX_PROMPT_BYTES, '; send large text as inputs'),
  description = bounded(check.text, constants.MAX_DESCRIPTION_BYTES),
  cwd = bounded(check.text, 4096),
  schema = function(name, value) check.text(name .. ' (JSON inside a string)', value, constants.MAX_SCHEMA_BYTES) end,
  priority = bounded(check.integer, -constants.MAX_PRIORITY, constants.MAX_PRIORITY),
  timeout_ms = bounded(check.integer, 1, constants.MAX_MS),
  waiter_ttl_ms = bounded(check.integer, 1, constants.MAX_MS),
  delay_ms = bounded(check.integer, 0, constants.MAX_MS),
  attended = check.boolean,
  after = function(name, ids)
    check.list(name, ids, constants.MAX_DEPENDENCIES)
    for _, id in ipairs(ids) do check.id('an id in after', id) end
  end,
  inputs = function(name, inputs) blobs.check(name, inputs) end,
  trace = bounded(check.text, 1024), -- a W3C traceparent, and after a space its tracestate
  -- The rest are sent by the Python client.
  sync = check.boolean,
  token = check.id, -- the parent is a running task, and this is its claim
  redoes = check.id, -- a child of a task that the parent is a retry of, which did not complete (model/origins.lua)
  total = bounded(check.integer, 0, constants.MAX_ITEMS), -- a batch's items
  step = unchecked, -- {item, stage, last, order}; read only when the parent is a batch
}

function creation.check_fields(a)
  for field, value in pairs(a) do
    local checker = SUBMIT_FIELDS[field] or refuse('INVALID', 'unknown field ' .. quote(field))
    checker(field, value)
  end
  if a.prompt == nil then refuse('INVALID', 'prompt is required') end
end

-- A function from a prompt to the fingerprint of a task with that prompt and these other fields.
-- `origin` stands in for a parent that is a retry.
function creation.fingerprints(a, subagent, origin)
  local parent = origin or a.parent or ''
  local parts = { subagent or '', parent, a.session or '', a.cwd or '', table.concat(a.after or {}, '\t') }
  for _, input in ipairs(a.inputs or {}) do parts[#parts + 1] = input.name .. '\t' .. input.digest end
  local head, schema = cjson.encode(parts), a.schema or ''
  return function(prompt) return redis.sha1hex(string.format('%s%d:', head, #prompt) .. prompt .. schema):sub(1, 16) end
end

-- The task that an earlier submission of the same id made. Or else the origin of a step that this one replaces.
local function earlier(a, fingerprint, place)
  local task = a.task_id and tasks.get(a.task_id)
  if not task then return nil end
  if task.fingerprint ~= fingerprint or task.tenant ~= place.tenant then
    refuse('CONFLICT', 'task ' .. quote(a.task_id) .. ' already exists with other content')
  end
  local failed_in_earlier_run = place.batch and task.state ~= 'completed' and task.run ~= place.batch.run
  if not failed_in_earlier_run then return task end
  if task.token then refuse('STILL_RUNNING', 'task ' .. quote(task.id) .. ' has not stopped yet') end
  local origin = origins.after(task)
  purging.purge(task)
  return nil, origin
end

-- The task that a new child redoes. Or else the retry of it that somebody has asked for, which serves as that child.
local function redone(a, place, subagent)
  local failed = a.redoes and place.caller and tasks.get(a.redoes)
  if not (failed and failed.error_code) or failed.tenant ~= place.tenant or failed.subagent ~= subagent then
    return nil
  end
  local retry = failed.retried_as and tasks.get(failed.retried_as)
  if not (retry and retry.retry_of == failed.id) then return failed end
  return nil, retry.parent ~= place.parent and retry or nil
end

-- Checks a task against the limits, stores it, and sends it through the gates. `a` holds the checked fields, `place`
-- is its place in a tree (model/trees.lua), and `team` is set for a task on a team's board.
function creation.create(a, place, team)
  local route = a.subagent == tasks.BATCH and { id = tasks.BATCH } or a.subagent and settings.route(a.subagent) or {}
  local fingerprint = creation.fingerprints(a, route.id, place.caller and origins.id(place.caller))(a.prompt)
  place.tenant = tenants.resolve(place, a.tenant)
  local task, origin = earlier(a, fingerprint, place)
  if task then return task end
  local failed, retry = redone(a, place, route.id)
  if retry then return retry end

  local source = a.session and sessions.source(a.session, route.id, place)
  local dependencies, held
  if a.after then dependencies, held = gates.dependencies(a.after, place) end
  local starts_session = not (source or team or route.id == tasks.BATCH)
  budgets.check_request(place.request, starts_session and 1 or 0)
  if not place.nested then budgets.check_periods(place.tenant) end
  local sync = a.sync and not place.nested
  local delayed = (a.delay_ms or 0) > 0
  held = held or delayed or team or (source and (source.team or sessions.busy(source)))
  if route.model and not held and not sync then
    backpressure.check(route, place)
  end
  if a.inputs then blobs.need(a.inputs) end

  local seq = next_number()
  task = task_record.get(a.task_id or redis.sha1hex(current.ns .. ':' .. seq .. ':' .. current.now):sub(1, 32))
  task.state, task.subagent, task.model, task.seq, task.created_at = 'pending', route.id, route.model, seq, current.now
  task.parent, task.request, task.depth, task.nested, task.owner =
    place.parent, place.request, place.depth, place.nested, place.owner
  task.tenant = place.tenant
  tenants.bind(task)
  task.fingerprint, task.description, task.timeout_ms = fingerprint, a.description, a.timeout_ms
  task.priority, task.lane, task.ttl_ms = plus(a.priority, 0), sync and 'sync' or nil, a.waiter_ttl_ms
  if a.attended ~= nil then task.attended = a.attended and 'yes' or 'no' end
  tasks.set_prompt(task, a.prompt)
  if a.schema then tasks.set_payload(task, 'schema', a.schema) end
  if a.cwd then tasks.set_payload(task, 'cwd', a.cwd) end
  local trace = a.trace or (place.batch and tasks.payload(place.batch, 'trace'))
  if trace then tasks.set_payload(task, 'trace', trace) end
  if failed then task.retry_of, failed.retried_as, origin = failed.id, task.id, origins.after(failed) end
  origins.set(task, origin)
  if a.inputs then blobs.attach(task, a.inputs) end
  if route.id == tasks.BATCH then task.total, task.run = a.total or 0, 1 end
  if place.batch then
    task.item, task.stage, task.order, task.run = a.step.item, a.step.stage, a.step.order, place.batch.run
    task.last, task.ttl_ms = a.step.last and '1' or nil, constants.MAX_MS
  end
  if source then sessions.join(task, sessions.open(source)) end
  if starts_session then
    budgets.count_sessions(task.request, 1)
    sessions.start(task)
  end
  if team or task.team then teams.record(task, team and team.id or task.team) end
  trees.add(task)
  if dependencies then gates.depend(task, dependencies) end
  telemetry.event('submitted', task)
  telemetry.count('submitted', task.model)
  if delayed then due.hold(task, 'delay', current.now + a.delay_ms) else admission.admit(task) end
  return task
end

return creation
