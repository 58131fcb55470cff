-- Telling a parent.
--   inbox:PARENT      a producer's notices, kept until acknowledged
--   task-inbox:TASK   a running task's, which it reads with its mail
--   steps:BATCH       the ids of a batch's ended steps, in place of notices

local function reads_notices(task)
  return (config.routes[task.subagent] or {}).kind == 'agent'
end

-- `about` is a task or a team: anything with a parent. Notices for a task that has ended go to its request.
function notices.post(about, notice)
  notice.at = now
  local parent = trees.parent(about)
  if parent and tasks.is_batch(parent) then return notices.post(parent, notice) end
  if tasks.live(parent) then
    if notice.kind == 'undelivered' and not reads_notices(parent) then return notices.post(parent, notice) end
    call('RPUSH', key('task-inbox', parent.id), cjson.encode(notice))
    parent.has_notices = '1'
    return signal('task', parent.id)
  end
  local fields = {}
  for field, value in pairs(notice) do
    fields[#fields + 1] = field
    fields[#fields + 1] = value
  end
  call('XADD', key('inbox', about.request), '*', unpack(fields))
  retention.touch(about.request)
  signal('inbox', about.request)
end

-- An ended task's unread notices are dropped, but somebody must hear of a message that was never delivered.
function notices.pass_on_undelivered(task)
  if not (task.has_notices and reads_notices(task)) then return end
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
    duration_ms = now - (task.started_at or task.created_at), remaining = (trees.counter(task) or {}).open or 0,
  })
end

-- Up to 100 notices after the entry `after`, as Redis gives them.
define('inbox', READ, function(parent, after)
  check.id('parent', parent)
  return call('XRANGE', key('inbox', parent), after and '(' .. after or '-', '+', 'COUNT', 100)
end)

-- A running task's question to whoever dispatched it. The answer comes as a message.
define_json('ask', ACCEPTED, function(a)
  mail.once(a, function()
    local task = tasks.need_claim(a.parent, a.token)
    notices.post(task, { kind = 'question', task_id = task.id, description = task.description, message = a.text })
  end)
end)

define('ack', ACCEPTED, function(parent, entry)
  call('XDEL', key('inbox', parent), entry)
end)

-- Who hears about a running task: a batch passes news of its steps on to its own parent.
local function supervised(task)
  return task.item and trees.parent(task) or task
end

local function is_due(task, interval)
  if not tasks.live(task) or not task.token or tasks.is_batch(task) or now - task.started_at < interval then
    return false
  end
  local most = config.superviseMaxNoticesPerChild
  return (most == 0 or (task.reports or 0) < most)
    and (config.superviseNotifyOnNoProgress or task.activity ~= task.supervised)
end

-- Of the given running tasks, those that are due a report, as supervisor -> ids.
define_json('supervision_due', READ, function(a)
  local groups = {}
  for _, id in ipairs(config.superviseEnabled and a.ids or {}) do
    local task = tasks.get(id)
    if is_due(task, config.superviseIntervalSeconds * 1000) then
      local supervisor = trees.siblings(supervised(task))
      groups[supervisor] = groups[supervisor] or {}
      table.insert(groups[supervisor], id)
    end
  end
  return groups
end)

-- Posts one notice about the tasks of one supervisor, unless it had one within the interval. Says whether it did.
define_json('supervise', ACCEPTED, function(a)
  local interval, children, about = config.superviseIntervalSeconds * 1000, {}, nil
  for _, id in ipairs(a.ids) do
    local task = tasks.get(id)
    if is_due(task, interval) then
      about = supervised(task)
      local counter = trees.counter(about) or {}
      if now - (counter.supervised_at or 0) < interval then return false end
      children[#children + 1] = {
        task_id = id, description = task.description, subagent = task.subagent, running_ms = now - task.started_at,
        activity = task.activity, before = task.supervised, report = (task.reports or 0) + 1,
      }
      task.supervised, task.reports = task.activity, plus(task.reports, 1)
    end
  end
  if not about then return false end
  local counter = trees.counter(about) or {}
  counter.supervised_at = now
  notices.post(about, { kind = 'supervision', task_id = children[1].task_id, children = cjson.encode(children) })
  return true
end)
