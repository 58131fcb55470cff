-- Trees of tasks: who dispatched whom, and the request and tenant that a tree belongs to.
--   requests        every request (a producer's parent id with all the tasks below it), by its last activity
--   request-costs   those that have cost anything, by their cost
--   children:TASK   the stored children of a task, by age
--   open:TASK       the children that are live or have live descendants, which a cancel has to visit
--
-- A `position` says where in a tree a new task will go: {parent, request, depth, nested?, tenant?}, named as on a task.
-- It also has `caller` if a running task submits the new one, and `batch` and `owner` if that caller is a batch.

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local telemetry = require('lib.telemetry')
local tasks = require('model.tasks')

local current, call, key, plus, digits = db.current, db.call, db.key, db.plus, db.digits
local refuse, quote = check.refuse, check.quote

local trees = {}

-- === Requests ===

local request_record = db.declare_record('budget:request', {
  open = 'number', -- how many of its top-level tasks are live
  cancelled_upto = 'number', -- its tasks up to this sequence number are cancelled
  closed = 'flag', -- it takes no new work
  supervised_at = 'number',
  tenant = 'text', -- the empty string once it has had a task with no tenant

  -- Spending. metering/accounts.lua adds the sums and limits.
  calls = 'number',
  unpriced_tokens = 'number', -- the tokens that `cost` leaves out, as their model has no price
  temporary = 'flag', -- its own limits are deleted together with its tasks

  -- Its calls in providers' batches (lifecycle/provider_batches.lua).
  lines = 'number', -- how many are open
  lines_full = 'flag', -- no more may be added until some have ended
  most_lines = 'number', -- how many the provider's queue was found to take
})

trees.request, trees.drop_request, trees.REQUEST_FIELDS = request_record.get, request_record.drop, request_record.fields

-- Names the request of a task that has no parent, as `parent_or_own` in dispatcher/client/specs.py does.
function trees.own_request(id)
  return 'task-' .. (#id + 5 <= constants.MAX_ID_CHARS and id or redis.sha1hex(id))
end

-- Notes activity in a request. Its retention counts from the last activity.
function trees.touch_request(request)
  local touched = current.memo.touched
  if touched[request] then return end
  touched[request] = true
  db.buffer('ZADD', key('requests'), current.now_text, request)
end

-- Updates a request's entry in `request-costs`. Call it whenever its cost has grown.
function trees.list_by_cost(request)
  local cost = trees.request(request).cost or 0
  if cost > 0 then db.buffer('ZADD', key('request-costs'), digits(cost), request) end
end

-- Returns the tenant of new work, or refuses if `given` is not the request's tenant. A request gets its tenant from its
-- first work, and all later work inherits it. `given` is '' for work that is known to have no tenant.
function trees.resolve_tenant(position, given)
  local tenant = trees.request(position.request).tenant or given or ''
  if given and given ~= tenant then
    if position.caller then refuse('CONFLICT', "a task's children belong to its own tenant: give them none") end
    local owner = tenant == '' and 'has no tenant' or 'belongs to another tenant'
    refuse('CONFLICT', 'request ' .. quote(position.request) .. ' ' .. owner
      .. ': give each tenant parent ids of its own')
  end
  return tenant ~= '' and tenant or nil
end

-- Stores the tenant on the request, once `work` (a task or a position) has been accepted.
function trees.bind_tenant(work)
  trees.request(work.request).tenant = work.tenant or ''
end

-- === Parents and children ===

-- Returns the parent task of a task, team or position. Nil if the parent is a producer, or has been purged.
function trees.parent(task)
  local parent = task.nested and tasks.get(task.parent)
  -- A purged parent's id can be used again. A task that is younger than the child is therefore not its parent.
  return parent and parent.created_at <= (task.adopted_at or task.created_at or current.now) and parent or nil
end

local function top_level(request, depth)
  return { parent = request, request = request, depth = depth }
end

-- Returns the position for a new child of `parent`: a running task if there is a `token`, or else a producer's id.
function trees.position_under(parent, token)
  if not token then return top_level(parent, 1) end
  local task = tasks.need_claim(parent, token)
  local position = { parent = parent, request = task.request, depth = task.depth + 1, nested = '1', caller = task }
  if tasks.is_batch(task) then
    -- A batch adds no depth: its steps count as children of the batch's parent.
    position.batch, position.owner, position.depth = task, task.parent, task.depth
  elseif position.depth > current.config.maxDepth then
    telemetry.count('refused', nil, 'depth')
    refuse('LIMIT', 'maxDepth is ' .. current.config.maxDepth .. ', and a task at depth ' .. task.depth
      .. ' cannot dispatch')
  end
  return position
end

-- Returns the position for a new task with the same parent as `sibling`, which is a task or a team. If that parent has
-- ended, the new task goes directly under the request.
function trees.position_beside(sibling)
  local parent = trees.parent(sibling)
  if parent and tasks.is_batch(parent) then return trees.position_beside(parent) end
  if not tasks.live(parent) then return top_level(sibling.request, sibling.depth) end
  return { parent = parent.id, request = sibling.request, depth = sibling.depth, nested = '1' }
end

-- Returns the ids of all the tasks above this one, joined by tabs, or nil if there is none. Its children store that as
-- `above`, so that an erasure finds them even after a task in between has expired.
function trees.ancestor_ids(task)
  if not (task and task.nested) then return task and task.above end
  return task.above and task.above .. '\t' .. task.parent or task.parent
end

function trees.has_live_ancestor(position, matches)
  local ancestor = trees.parent(position)
  while ancestor do
    if tasks.live(ancestor) and matches(ancestor) then return true end
    ancestor = trees.parent(ancestor)
  end
  return false
end

-- Returns whether a task is in the sync lane, or its parent waits for it and fails fast too. A caller is then blocked,
-- so the task fails instead of waiting for an outage to end, a day to turn or a worker to come. An agent and a batch
-- wait for all their children, and a handler only for those that it asks for.
function trees.fails_fast(task)
  if task.lane then return true end
  local parent = trees.parent(task)
  if not tasks.live(parent) then return false end
  return (task.is_seen or tasks.is_agent(parent) or tasks.is_batch(parent)) and trees.fails_fast(parent) or false
end

-- Returns the record that counts a task's live siblings in `open`: its parent task, or else its request.
function trees.parent_record(task)
  if task.nested then return trees.parent(task) end
  return trees.request(task.request)
end

-- Adds live tasks that share a spec to their parent.
function trees.add(list)
  local first = list[1]
  local parent = trees.parent_record(first)
  parent.open = plus(parent.open, #list)
  if first.nested then
    local children = key('children', first.parent)
    for i = 1, #list do db.buffer('ZADD', children, digits(list[i].seq), list[i].id) end
    db.buffer_ids('SADD', key('open', first.parent), list)
    parent.has_children = '1'
  end
  trees.touch_request(first.request)
end

-- Makes an ended task a child of `parent`, or with nil a top-level task, just before the task is run again. It
-- still has its former parent's data, so it is still erased with that task.
function trees.adopt(task, parent)
  call('ZREM', key('children', task.parent), task.id)
  tasks.change_spec(task, {
    parent = parent and parent.id or task.request, nested = parent and '1' or false, above = trees.ancestor_ids(task),
  })
  task.adopted_at = current.now
end

-- Returns whether the task, or any task below it, is live.
function trees.is_open(task)
  return tasks.live(task) or (task.has_children and call('EXISTS', key('open', task.id)) == 1)
end

-- Takes ended tasks that share a spec off their parent's live children. Each ancestor that has nothing live left below
-- it is closed too.
function trees.close(list)
  local first = list[1]
  local parent = trees.parent_record(first)
  if parent then parent.open = plus(parent.open, -#list) end
  trees.touch_request(first.request)
  for i = 1, first.nested and #list or 0 do
    local task = list[i]
    while task and task.nested and not trees.is_open(task) do
      db.buffer('SREM', key('open', task.parent), task.id)
      task = trees.parent(task)
    end
  end
end

-- Returns whether a task above this one has ended without completing.
function trees.has_stopped_ancestor(task)
  local ancestor = trees.parent(task)
  while ancestor and (tasks.live(ancestor) or ancestor.state == 'completed') do ancestor = trees.parent(ancestor) end
  return ancestor ~= nil
end

-- Returns whether a task, or a position, is below a running task. The steps of a top-level batch count as top-level.
function trees.is_child(task)
  return task.nested ~= nil and task.depth > 1
end

-- === Origins: how a manual retry finds the children and the journal of the task that it retries ===
-- A worker derives the id of a child, a message or a question from its task's id and sequence number. A manual retry
-- uses those of its origin instead, and so arrives at the same ids. The origin is the first task in the chain of
-- retries, and users see its id as `ctx.origin_id`. The payload's field `origin` has it, as JSON: [id, sequence].

-- Returns the origin for a manual retry of `task`.
function trees.next_origin(task)
  return tasks.payload(task, 'origin') or '[' .. cjson.encode(task.id) .. ',' .. digits(task.seq) .. ']'
end

-- Returns the id of the task's origin, or nil if the task is its own origin.
function trees.origin_id(task)
  local origin = not tasks.is_batch(task) and tasks.payload(task, 'origin')
  return origin and cjson.decode(origin)[1] or nil
end

-- Returns whether the task is live, or a manual retry of it is live or could still be asked for. A retry of a task
-- above it counts too.
function trees.may_be_retried(task)
  while task and not tasks.live(task) do
    local retry = task.retried_as and tasks.get(task.retried_as)
    if retry and retry.seq > task.seq then
      task = retry
    elseif task.state == 'completed' then
      return false
    elseif task.ended_at + (task.keep_ms or current.config.unreadRetentionMs) > current.now then
      return true
    else
      task = trees.parent(task)
    end
  end
  return task ~= nil
end

return trees
