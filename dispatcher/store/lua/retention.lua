-- Forgetting. The sets hold when something happened, not when it is due, so a changed setting acts on all of it.
--   unread     ended tasks, by their end;  read   those that a client has read, by the first read
--   kept       tasks that are due but still needed, by when to look again
--   requests   requests, by their last activity

local LOOK_AGAIN_MS, LONGEST_PASS_MS = 300000, 30000

function retention.touch(request)
  if not memo.touched[request] then call('ZADD', key('requests'), now, request) end
  memo.touched[request] = true
end

-- A batch's steps go with the batch.
function retention.start(task)
  if not task.item then call('ZADD', key('unread'), now, task.id) end
end

function retention.stop(task)
  for _, set in ipairs({ 'unread', 'read', 'kept' }) do call('ZREM', key(set), task.id) end
  task.read_at = nil
end

function retention.mark_read(task)
  if task.read_at or task.item then return end
  retention.stop(task)
  task.read_at = now
  call('ZADD', key('read'), now, task.id)
end

function retention.purge(task)
  local id = task.id
  retention.stop(task)
  blobs.detach(task)
  outputs.delete(task)
  sessions.unref(sessions.id(task), task.request, task.session)
  if task.file then call('SREM', key('sidecars'), task.file:match('[^/]*$')) end
  call('ZREM', key('tasks'), id)
  call('ZREM', trees.siblings(task), id)
  call('UNLINK', key('payload', id), key('children', id), key('steps', id))
  records.drop('task', id)
end

-- A live parent needs its children, since a retry finds them instead of paying again.
local function needed(task)
  local team = task.team and teams.get(task.team)
  return task.token or task.pins or trees.is_open(task) or tasks.live(trees.parent(task))
    or (team and call('ZSCORE', key('team-tasks', task.team), task.id))
end

-- Takes one step towards purging a due task, or keeps it.
local function retire(task)
  local step_id = tasks.is_batch(task) and first(key('children', task.id))
  local step = step_id and tasks.get(step_id)
  if needed(task) or (step and (step.token or step.pins)) then
    local read_at = task.read_at
    retention.stop(task)
    task.read_at = read_at
    call('ZADD', key('kept'), now + math.max(math.min(config.resultRetentionMs, LOOK_AGAIN_MS), 1), task.id)
  elseif step_id then
    task.run = 0 -- no longer whole: it reads as expired
    if step then retention.purge(step) else call('ZREM', key('children', task.id), step_id) end
  else
    retention.purge(task)
  end
end

local function retire_due(set, age)
  while not chores.tired() do
    local id = due(key(set), now - age, 1)[1]
    if not id then return false end
    local task = tasks.get(id)
    if task then retire(task) else call('ZREM', key(set), id) end
  end
  return true
end

local function retire_requests()
  while not chores.tired() do
    local request = due(key('requests'), now - math.max(config.unreadRetentionMs, 1), 1)[1]
    if not request then return false end
    local name = call('SRANDMEMBER', key('request-teams', request))
    if call('EXISTS', key('live', request)) == 1 or budgets.ledger(request).reserved_cost then
      -- Were it due again before a pass over the others has ended, that pass would never end.
      call('ZADD', key('requests'), now + math.max(LONGEST_PASS_MS - config.unreadRetentionMs, 0), request)
    elseif name then
      teams.disband(teams.get(name))
      chores.run()
    else
      records.drop('budget:request', request)
      call('UNLINK', key('inbox', request), key('usage', request), key('sessions', request))
      call('ZREM', key('requests'), request)
    end
  end
  return true
end

-- Deletes some of what is due, and says whether there may be more. Requests go first, as their teams keep tasks.
define('forget', ACCEPTED, function()
  return retire_requests() or retire_due('read', config.resultRetentionMs)
    or retire_due('unread', config.unreadRetentionMs) or retire_due('kept', 0) or blobs.sweep()
end)
