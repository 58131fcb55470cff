-- The sweeper's work. Each call does a bounded share of it.

local current = require('lib.current')
local deferred = require('lib.deferred')
local errors = require('lib.errors')
local values = require('lib.values')
local tasks = require('model.tasks')
local pools = require('scheduling.pools')
local reservations = require('metering.reservations')
local audit = require('lifecycle.audit')
local deadlines = require('lifecycle.deadlines')
local exits = require('lifecycle.exits')
local purging = require('lifecycle.purging')
local stopping = require('lifecycle.stopping')
local entry = require('commands.entry')

local digits, quote = values.digits, values.quote
local define, define_json, ACCEPTED, READ = entry.define, entry.define_json, entry.ACCEPTED, entry.READ

-- Runs deferred steps that earlier calls left (lib/deferred.lua).
--   in:      nothing
--   reply:   whether more remain
--   refuses: nothing
define('run_deferred', ACCEPTED, deferred.run_stored)

-- Ends some expired waiters. A caller names the task that it waits for, since a sync task has nobody else to end it
-- once every worker is gone.
--   in:      id?
--   reply:   whether there may be more
--   refuses: nothing
define('expire', ACCEPTED, function(id)
  local task = id and tasks.get(id)
  if task and task.started_at and (deadlines.of(task) or math.huge) <= current.now then
    local limit = digits(current.config.syncPromptTimeoutMs)
    exits.finish(task, 'timeout', 'sync_timeout', 'it did not finish within syncPromptTimeoutMs, ' .. limit .. ' ms')
  end
  return stopping.expire_due(pools.models())
end)

-- Deletes some of what is past its retention.
--   in:      nothing
--   reply:   whether there may be more
--   refuses: nothing
define('forget', ACCEPTED, purging.sweep)

--   in:      nothing
--   reply:   every model that has had a task
--   refuses: nothing
define('models', READ, pools.models)

-- Checks one page of a model's slot holders. The cursor starts and ends as "0".
--   in:      {model, cursor, repair}
--   reply:   {cursor, findings}
--   refuses: nothing
define_json('audit', ACCEPTED, function(a)
  local findings, ids, cursor = {}, audit.holders(a)
  for _, id in ipairs(ids) do
    local finding, repair = audit.examine(a.model, id)
    if finding then
      findings[#findings + 1] = 'task ' .. quote(id) .. ' on ' .. a.model .. ' ' .. finding
      if a.repair then repair() end
    end
  end
  if cursor == '0' then
    audit.recount(a.model, a.repair, findings)
    for _, id in ipairs(reservations.orphans(a.model, a.repair)) do
      findings[#findings + 1] = 'task ' .. quote(id) .. ' is gone, and has a call open on ' .. a.model
    end
    deferred.reset_limit()
    if a.repair then deferred.add('promote', a.model) end
  end
  return { cursor = cursor, findings = findings }
end)

-- The same pages, cancelling the tasks whose reported usage has passed a budget.
--   in:      {model, cursor}
--   reply:   {cursor, findings}, which are their ids
--   refuses: nothing
define_json('sample', ACCEPTED, function(a)
  local findings, ids, cursor = {}, audit.holders(a)
  for _, id in ipairs(ids) do
    local task = tasks.get(id)
    if tasks.live(task) and stopping.cancel_if_over(task) then findings[#findings + 1] = id end
  end
  return { cursor = cursor, findings = findings }
end)

-- Takes the faults that calls have survived, so that the sweeper can log them.
--   in:      nothing
--   reply:   a line of text for each
--   refuses: nothing
define('take_faults', ACCEPTED, errors.take_faults)
