-- Who dispatched whom.
--   children:TASK   the retained children of a task, by age
--   live:REQUEST    every live task of a request
--   open:TASK       the children that are live or have live descendants: the path that a cancel takes

local current = require('lib.current')
local db = require('lib.db')
local errors = require('lib.errors')
local telemetry = require('lib.telemetry')
local values = require('lib.values')
local requests = require('model.requests')
local tasks = require('model.tasks')

local call, key = db.call, db.key
local plus, digits = values.plus, values.digits
local refuse = errors.refuse

local trees = {}

function trees.parent(task)
  local parent = task.nested and tasks.get(task.parent)
  -- The id of a purged parent can be used again, by a task that is younger than its children.
  return parent and parent.created_at <= (task.adopted_at or task.created_at or current.now) and parent or nil
end

local function top_level(request, depth)
  return { parent = request, request = request, depth = depth }
end

-- Where a new task of `parent` goes. With a `token` the parent is a running task; without, a producer's own id.
function trees.place(parent, token)
  if not token then return top_level(parent, 1) end
  local task = tasks.need_claim(parent, token)
  local place = { parent = parent, request = task.request, depth = task.depth + 1, nested = '1', caller = task }
  if tasks.is_batch(task) then
    -- A batch is no level of its own: its steps count as its parent's.
    place.batch, place.owner, place.depth = task, task.parent, task.depth
  elseif place.depth > current.config.maxDepth then
    telemetry.count('refused', nil, 'depth')
    refuse('LIMIT', 'maxDepth is ' .. current.config.maxDepth .. ', and a task at depth ' .. task.depth
      .. ' cannot dispatch')
  end
  return place
end

-- The place beside a task, or under a team's captain. If that parent has ended, the request takes the new task.
function trees.beside(sibling)
  local parent = trees.parent(sibling)
  if parent and tasks.is_batch(parent) then return trees.beside(parent) end
  if not tasks.live(parent) then return top_level(sibling.request, sibling.depth) end
  return { parent = parent.id, request = sibling.request, depth = sibling.depth, nested = '1' }
end

function trees.has_live_ancestor(place, matches)
  local ancestor = trees.parent(place)
  while ancestor do
    if tasks.live(ancestor) and matches(ancestor) then return true end
    ancestor = trees.parent(ancestor)
  end
  return false
end

-- The record that counts a parent's live children in `open`.
function trees.counter(task)
  if task.nested then return trees.parent(task) end
  return requests.get(task.request)
end

function trees.add(task)
  db.gather('ZADD', key('live', task.request), digits(task.seq), task.id)
  local counter = trees.counter(task)
  counter.open = plus(counter.open, 1)
  if task.nested then
    call('ZADD', key('children', task.parent), task.seq, task.id)
    call('SADD', key('open', task.parent), task.id)
    counter.has_children = '1'
  end
  requests.touch(task.request)
end

-- Moves an ended task below `parent`, just before it is run again.
function trees.adopt(task, parent)
  call('ZREM', key('children', task.parent), task.id)
  task.parent, task.adopted_at = parent.id, current.now
end

-- For copies of a top-level task (lifecycle/copying.lua).
function trees.add_copies(task, copies)
  db.add_all(key('live', task.request), copies.sequences, copies.ids)
  local counter = trees.counter(task)
  counter.open = plus(counter.open, #copies.ids)
end

function trees.is_open(task)
  return tasks.live(task) or (task.has_children and call('EXISTS', key('open', task.id)) == 1)
end

function trees.close(task)
  db.gather('ZREM', key('live', task.request), task.id)
  local counter = trees.counter(task)
  if counter then counter.open = plus(counter.open, -1) end
  requests.touch(task.request)
  while task and task.nested and not trees.is_open(task) do
    call('SREM', key('open', task.parent), task.id)
    task = trees.parent(task)
  end
end

function trees.has_stopped_ancestor(task)
  local ancestor = trees.parent(task)
  while ancestor and (tasks.live(ancestor) or ancestor.state == 'completed') do ancestor = trees.parent(ancestor) end
  return ancestor ~= nil
end

return trees
