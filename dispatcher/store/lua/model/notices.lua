-- Telling a parent.
--   inbox:PARENT      a producer's notices, kept until acknowledged
--   task-inbox:TASK   a running task's, which it reads with its mail
--   steps:BATCH       the ids of a batch's ended steps, in place of notices

local current = require('lib.current')
local db = require('lib.db')
local values = require('lib.values')
local requests = require('model.requests')
local tasks = require('model.tasks')
local trees = require('model.trees')

local call, key, signal = db.call, db.key, db.signal
local plus, digits = values.plus, values.digits

local notices = {}

local fields = {} -- used again for each notice, since a new table would have to grow each time

-- To the producer, past any tasks in between.
function notices.post_to_request(about, notice)
  notice.at = current.now
  local size = 0
  for field, value in pairs(notice) do
    size = size + 2
    fields[size - 1], fields[size] = field, type(value) == 'number' and digits(value) or value
  end
  local entry = call('XADD', key('inbox', about.request), '*', unpack(fields, 1, size))
  if about.lane and notice.kind == 'ended' then about.notice = entry end
  requests.touch(about.request)
  signal('inbox', about.request)
end

-- `about` is a task or a team: anything with a parent. Notices for a task that has ended go to its request.
function notices.post(about, notice)
  notice.at = current.now
  local parent = trees.parent(about)
  if parent and tasks.is_batch(parent) then return notices.post(parent, notice) end
  if tasks.live(parent) then
    if notice.kind == 'undelivered' and not tasks.is_agent(parent) then return notices.post(parent, notice) end
    call('RPUSH', key('task-inbox', parent.id), cjson.encode(notice))
    parent.has_notices = '1'
    return signal('task', parent.id)
  end
  notices.post_to_request(about, notice)
end

-- An ended task's unread notices are dropped, but somebody must hear of a message that was never delivered.
function notices.pass_on_undelivered(task)
  if not (task.has_notices and tasks.is_agent(task)) then return end
  for _, text in ipairs(call('LRANGE', key('task-inbox', task.id), task.inbox_read or 0, -1)) do
    local notice = cjson.decode(text)
    if notice.kind == 'undelivered' then notices.post(task, notice) end
  end
end

local function step_ended(step, batch)
  call('RPUSH', key('steps', batch.id), step.id)
  if step.state ~= 'completed' then
    batch.failed = plus(batch.failed, 1)
  elseif step.last then
    batch.done = plus(batch.done, 1)
  end
  signal('steps', batch.id)
end

function notices.ended(task)
  local parent = trees.parent(task)
  if task.item then return parent and step_ended(task, parent) end
  -- The parent's own notice already says that its tree was stopped.
  if parent and not tasks.live(parent) and parent.state ~= 'completed' then return end
  notices.post(task, {
    kind = 'ended', task_id = task.id, state = task.state, description = task.description, subagent = task.subagent,
    member = task.member, code = task.error_code, message = task.error_message,
    duration_ms = current.now - (task.started_at or task.created_at), remaining = (trees.counter(task) or {}).open or 0,
  })
end

-- Whoever waited in the sync lane has now got the result, and needs no notice of it.
function notices.withdraw(task)
  if task.notice then call('XDEL', key('inbox', task.request), task.notice) end
  task.notice = nil
end

return notices
