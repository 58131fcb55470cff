-- Tasks as callers see them, and the entry points that read, list and count tasks.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local approvals = require('model.approvals')
local index = require('model.index')
local sessions = require('model.sessions')
local tasks = require('model.tasks')
local workers = require('model.workers')
local queues = require('scheduling.queues')

local current = db.current
local refuse = check.refuse
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

local replies = {}

local function waiting_on(task)
  if task.at == 'queue' then return queues.reason(task) end
  if task.at == 'job' then return workers.alive() == 0 and 'no_worker' or 'worker' end
  if task.at == 'member' and sessions.seats_are_full(task.team) then return 'team_cap' end
  return index.waiting_on(task)
end

-- Returns a task as callers see it. That leaves out the claim's token, which would let a caller write for the task.
function replies.task(task)
  local view = tasks.copy(task)
  view.waiting_on, view.session, view.expires_at = waiting_on(task), sessions.id(task), queues.deadline(task)
  view.fingerprint = nil
  if task.started_at then view.token, view.reservations, view.waits, view.supervised = nil, nil, nil, nil end
  if task.line or task.by then view.line, view.gathering, view.lengths = nil, nil, nil end
  local ask = task.asking and approvals.open_ask(task)
  view.approval = ask and approvals.describe(task, ask)
  return view
end

-- Returns the reply to a call that made a task: the task as it stands once free slots have been handed out.
function replies.accepted(task)
  deferred.run()
  return replies.task(task)
end

-- Reads a task.
--   in:      id
--   reply:   the task
--   refuses: NOT_FOUND
define('get', READ, function(id)
  return replies.task(tasks.need(id))
end)

-- Reads several tasks.
--   in:      up to a few hundred ids
--   reply:   the tasks that exist
--   refuses: nothing
define('describe', READ, function(...)
  local found = {}
  for _, id in ipairs({ ... }) do
    local task = tasks.get(id)
    if task then found[#found + 1] = replies.task(task) end
  end
  return found
end)

-- === Lists and counts ===
-- These read the index (model/index.lua), so they cost the same however many tasks are stored.
--
-- A filter has any of {state, code, exception, waiting_on, subagent, model, tenant, request, parent, child_of, retried,
-- since, until}. `parent` selects a request's top-level tasks, and `child_of` a task's children. `state` may also be
-- "live" or "failed". A reply with a `cursor` covers only some of the groups: send the same filter with that, and
-- join the replies.

local function groups_of(a)
  for _, name in ipairs({ 'subagent', 'model', 'tenant', 'request', 'parent', 'child_of' }) do
    if a[name] ~= nil then check.id(name, a[name]) end
  end
  for _, name in ipairs({ 'since', 'until' }) do check.integer(name, a[name] or 0, 0, 2 ^ 53) end
  if a.code ~= nil then check.text('code', a.code, constants.MAX_DESCRIPTION_BYTES) end
  if a.parent and a.child_of then refuse('INVALID', 'give parent or child_of, not both') end
  a.subagent = (current.config.routes[a.subagent or ''] or {}).id or a.subagent
  local groups, cursor = index.groups(a, a.cursor)
  return (a.since or a['until']) and index.narrow(groups, a.since, a['until']) or groups, cursor
end

-- Lists tasks, newest first. `before` is the sequence number of the last task of the previous page.
--   in:      a filter, with {limit, before?, cursor?}
--   reply:   {tasks, cursor?}. A task that was deleted by hand has only its `seq`
--   refuses: nothing
define_json('list', ACCEPTED, function(a)
  check.integer('limit', a.limit, 1, constants.MAX_LISTED_PER_CALL)
  if a.before ~= nil then check.integer('before', a.before, 0, 2 ^ 40) end
  if a.state == 'pending' or a.state == 'running' then index.catch_up() end -- no other filter tells these two apart
  local groups, cursor = groups_of(a)
  local found = {}
  for _, each in ipairs(index.newest(groups, a.limit, a.before)) do
    local task = tasks.read_only(each.id)
    found[#found + 1] = task and replies.task(task) or { seq = each.sequence }
  end
  return { tasks = found, cursor = cursor }
end)

-- Counts the tasks of each group. With `latest`, also gives each group's newest task.
--   in:      a filter, with {latest?, cursor?}
--   reply:   {now, groups, cursor?}
--   refuses: nothing
define_json('count', ACCEPTED, function(a)
  index.catch_up()
  local groups, cursor = groups_of(a)
  for _, group in ipairs(groups) do
    local latest = a.latest and tasks.read_only(index.newest({ group }, 1)[1].id)
    group.count, group.latest = index.count_in(group), latest and replies.task(latest)
    group.prefix, group.low, group.high = nil, nil, nil
  end
  return { now = current.now, groups = groups, cursor = cursor }
end)

return replies
