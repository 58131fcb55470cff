-- Erasure: stops and deletes everything of a task's tree, a request or a tenant. Only the amounts spent are kept.
--   erasure:ID   one erasure's record, kept for an hour after its end so that a resend gets the same reply
--   to-erase:ID  a list of what its present stage has yet to do
--   erased:ID    the tasks that it has found, by sequence number
--
-- An erasure goes through STAGES, a bounded part in each call. Its caller drives it, and so does the timer, in case the
-- caller is gone. It covers what existed when it began, and whatever that has led to since: children, later turns,
-- manual retries, and the tasks that report an end. From the moment that a task is found, no caller can name it.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local content = require('model.content')
local index = require('model.index')
local sessions = require('model.sessions')
local settings = require('model.settings')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local keys = require('scheduling.keys')
local claims = require('lifecycle.claims')
local exits = require('lifecycle.exits')
local provider_batches = require('lifecycle.provider_batches')
local retention = require('lifecycle.retention')
local teams = require('lifecycle.teams')

local current, call, key, digits = db.current, db.call, db.key, db.digits
local refuse, quote = check.refuse, check.quote

local record = db.declare_record('erasure', {
  tenant = 'text', -- at most one of these two is set
  request = 'text',
  upto = 'number', -- the sequence number at which it began
  began = 'number', -- the same by the server's own clock, as in the ids of a stream's entries
  stage = 'number',
  cursor = 'text', -- how far that stage has got
  tasks = 'number', -- how many it has found
  has_files = 'flag', -- some of its work may have had a sidecar file
})

-- A stage returns MORE to be called again at once, WAIT to be called after a pause, or nil when it is over.
local MORE, WAIT = 'more', 'wait'
local PAGE, LOOK_AGAIN_MS, KEPT_MS = 50, 1000, 3600000
local WORK_AN_END = 20 -- what ending a task leaves for the end of the call, such as moving its entries in the index

-- === Finding and stopping the work ===

-- kind -> function(erasure, item) for an item of `to-erase`. It returns true to be called again.
local finders = {}

local function add(erasure, item)
  call('RPUSH', key('to-erase', erasure.id), cjson.encode(item))
end

-- Returns the member of `current.erasing` for a whole tenant or request.
local function scope_of(erasure)
  return erasure.tenant and 'tenant\t' .. erasure.tenant or erasure.request and 'request\t' .. erasure.request
end

-- Stores whether the erasure is still searching, so that no task starts that it has yet to find (`tasks.is_erased`).
local function announce(erasure, is_searching)
  local scope = scope_of(erasure)
  if not scope then return end
  local upto = current.erasing[scope] -- of two erasures with one scope, the later one owns this entry
  local must_change = is_searching and (upto or 0) < erasure.upto or not is_searching and upto == erasure.upto
  if not must_change then return end
  local erasing = db.copy(current.erasing)
  erasing[scope] = is_searching and erasure.upto or nil
  settings.set_state('erasing', erasing)
end

local function add_below(erasure, id, request)
  add(erasure, { kind = 'listed', filter = { child_of = id }, request = request })
  add(erasure, { kind = 'listed', filter = { below = id }, request = request })
end

-- Erases all the turns of a session, since each turn's text is in its history and in what later turns were sent.
local function take_session(erasure, session)
  if session.erased_by == erasure.id then return end
  session.erased_by = erasure.id
  add(erasure, { kind = 'turns', id = session.id, cursor = '0' })
  if session.team then teams.remove_member(session) end
end

-- Stops a task, marks it for deletion, and queues a search for the tasks that have copies of its data.
local function take(erasure, task)
  if call('ZADD', key('erased', erasure.id), digits(task.seq), task.id) == 0 then return end
  erasure.tasks, task.erased = erasure.tasks + 1, '1'
  if task.file or not task.tenant then erasure.has_files = '1' end
  if tasks.live(task) then
    exits.cancel_as_erased(task)
    current.work = current.work + WORK_AN_END
  end
  if task.session then take_session(erasure, sessions.get(task.session)) end
  if task.has_children then add_below(erasure, task.id, task.request) end
  if task.has_staged then
    add(erasure, { kind = 'staged', tenant = task.tenant, request = task.request, id = task.id })
  end
  if task.on_end then add(erasure, { kind = 'listed', filter = { request = trees.own_request(task.on_end) } }) end
  local retry, failed = task.retried_as and tasks.get(task.retried_as), task.retry_of and tasks.get(task.retry_of)
  if retry and retry.retry_of == task.id then add(erasure, { kind = 'task', id = retry.id }) end
  if failed and failed.retried_as == task.id then add(erasure, { kind = 'task', id = failed.id }) end
end

function finders.task(erasure, item)
  local task = tasks.get(item.id)
  if task then take(erasure, task) end
end

-- Takes the tasks that match a filter of the index. An id can be used again, so a task below another must also belong
-- to that task's `request`.
function finders.listed(erasure, item)
  item.after = index.visit(index.all_groups(item.filter), item.after, function(task)
    if task.seq > (item.upto or math.huge) then return true end
    if task.request == (item.request or task.request) then take(erasure, task) end
  end)
  return item.after ~= nil
end

-- Runs SSCAN or ZSCAN from the item's cursor, and moves that on. Returns a page, and whether there is more.
local function scan(command, name, item)
  local cursor, page = unpack(call(command, name, item.cursor, 'COUNT', PAGE))
  item.cursor = tostring(cursor)
  return page, item.cursor ~= '0'
end

function finders.turns(erasure, item)
  local ids, has_more = scan('SSCAN', key('turns', item.id), item)
  for _, id in ipairs(ids) do finders.task(erasure, { id = id }) end
  return has_more
end

function finders.staged(_, item)
  return content.unstage(item.tenant, item.request, item.id)
end

-- Disbands the teams that a request had when the erasure began.
function finders.teams(erasure, item)
  local names, has_more = scan('SSCAN', key('request-teams', item.id), item)
  for _, name in ipairs(names) do
    if tonumber(call('ZSCORE', key('teams'), name)) <= erasure.upto then add(erasure, { kind = 'team', id = name }) end
  end
  return has_more
end

function finders.team(erasure, item)
  local team = sessions.team(item.id)
  if not team or tonumber(call('ZSCORE', key('teams'), team.id)) > erasure.upto then return false end
  sessions.disband(team)
  deferred.kinds.disband(team.id)
  return true
end

-- Deletes what a request has apart from its tasks and its spend. A team's notices belong to no task.
local function clear_request(erasure, request)
  call('XTRIM', key('inbox', request), 'MINID', digits(erasure.began + 1))
  call('UNLINK', key('commits', request))
  local has_teams = call('EXISTS', key('request-teams', request)) == 1
  if has_teams then add(erasure, { kind = 'teams', id = request, cursor = '0' }) end
end

-- Scans all requests, and clears the tenant's. A list of each tenant's requests would cost every submission a write.
function finders.requests(erasure, item)
  local page, has_more = scan('ZSCAN', key('requests'), item)
  for at = 1, #page, 2 do
    local request = page[at]
    if call('HGET', key('budget:request', request), 'tenant') == erasure.tenant then clear_request(erasure, request) end
  end
  return has_more
end

-- Runs the finders of the items in `to-erase`, as far as the call's limit allows.
local function run_finders(erasure)
  local list = key('to-erase', erasure.id)
  while not deferred.over_limit() do
    local text = call('LINDEX', list, 0)
    if not text then return nil end
    local item = cjson.decode(text)
    if finders[item.kind](erasure, item) then call('LSET', list, 0, cjson.encode(item)) else call('LPOP', list) end
  end
  return MORE
end

local function find_tasks(erasure)
  local outcome = run_finders(erasure)
  announce(erasure, outcome ~= nil)
  return outcome
end

local function clear_requests(erasure)
  local request, tenant = erasure.request, erasure.tenant
  if not erasure.cursor and tenant then
    add(erasure, { kind = 'requests', cursor = '0' })
    add(erasure, { kind = 'staged', tenant = tenant })
  elseif not erasure.cursor and request then
    clear_request(erasure, request)
    add(erasure, { kind = 'staged', tenant = trees.request(request).tenant, request = request })
  end
  erasure.cursor = 'begun'
  return run_finders(erasure)
end

-- === Deleting ===

-- Deletes a task that has been found, unless it cannot go yet. Returns whether it is gone.
local function purge(id)
  local task = tasks.get(id)
  if not (task and task.erased) then return true end
  -- There may be no worker or sweeper left to recover the claims of a dead one.
  if task.token and not workers.has_lease(task.worker) then claims.take_back(task, false) end
  if task.token or task.line or task.lines then return false end -- a line has yet to be charged
  if task.key and keys.holder(keys.subject(task)) == task then return false end -- a batch whose steps are stopping
  if task.by and provider_batches.names_of(id)[1] then return false end
  while task.pins and blocking.wakers.dependency(id) do
    if deferred.over_limit() then return false end
  end
  if task.team then call('ZREM', key('team-tasks', task.team), id) end
  content.unstage_inputs(task)
  retention.purge(task)
  return true
end

-- Deletes the tasks, newest first, so that children go before their parents. Those that must wait go to `to-erase`.
local function purge_tasks(erasure)
  while not deferred.over_limit() do
    local found, from = key('erased', erasure.id), erasure.cursor and '(' .. erasure.cursor or '+inf'
    local id, seq = unpack(call('ZREVRANGEBYSCORE', found, from, '-inf', 'WITHSCORES', 'LIMIT', 0, 1))
    if not id then return nil end
    if not purge(id) then call('RPUSH', key('to-erase', erasure.id), id) end
    erasure.cursor = digits(tonumber(seq))
  end
  return MORE
end

-- Deletes the tasks that had to wait: for a worker, which has their files and open calls, or for a provider's batch.
local function purge_stopping(erasure)
  local list, still_held = key('to-erase', erasure.id), 0
  while not deferred.over_limit() do
    local id = call('LPOP', list)
    if not id then return nil end
    if not purge(id) then
      still_held = still_held + 1
      if still_held >= math.min(call('RPUSH', list, id), PAGE) and not deferred.over_limit() then return WAIT end
    end
  end
  return MORE
end

local function purge_inputs()
  return content.sweep_blobs() and MORE or nil
end

-- Returns whether an entry of the log of transitions names an erased task, or the erased request.
local function names_erased(erasure, ids, parents)
  local list = {}
  for id in ids:gmatch('[^\t]+') do list[#list + 1] = id end
  current.work = current.work + #list / 2
  for _, score in ipairs(call('ZMSCORE', key('erased', erasure.id), unpack(list))) do
    if score then return true end
  end
  return erasure.request and ('\t' .. parents .. '\t'):find('\t' .. erasure.request .. '\t', 1, true)
end

-- Deletes the entries of the log of transitions (lib/telemetry.lua) that name an erased task, newest first.
local function purge_events(erasure)
  while not deferred.over_limit() do
    local page = call('XREVRANGE', key('events'), erasure.cursor and '(' .. erasure.cursor or '+', '-', 'COUNT', PAGE)
    if not page[1] then return nil end
    for _, each in ipairs(page) do
      if names_erased(erasure, each[2][4], each[2][6]) then db.buffer('XDEL', key('events'), each[1]) end
    end
    erasure.cursor = page[#page][1]
  end
  return MORE
end

-- Asks the workers to clean their disks, and waits for the live ones. Any other worker cleans up when it is back.
local function clean_disks(erasure)
  if not erasure.cursor then
    erasure.cursor = digits(workers.ask_to_clean(erasure.has_files))
    deferred.add('merge_unconfirmed', '') -- which drops the tasks' ids from what is unconfirmed
  end
  return not workers.have_cleaned(tonumber(erasure.cursor)) and WAIT or nil
end

local STAGES = { find_tasks, clear_requests, purge_tasks, purge_stopping, purge_inputs, purge_events, clean_disks }

-- === Running an erasure ===

-- Does one call's share of the work. Returns MORE or WAIT, or nil once the erasure is over.
local function advance(erasure)
  while STAGES[erasure.stage] do
    local outcome = STAGES[erasure.stage](erasure)
    if outcome then return outcome end
    erasure.stage, erasure.cursor = erasure.stage + 1, nil
  end
  if erasure.upto then
    erasure.tenant, erasure.request, erasure.upto = nil, nil, nil
    call('UNLINK', key('erased', erasure.id))
    deferred.unschedule('', 'erase', erasure.id)
    deferred.schedule(current.now + KEPT_MS, '', 'forget_erasure', erasure.id)
  end
end

function deferred.kinds.erase(id)
  local erasure = record.get(id)
  if not erasure.upto then return end
  deferred.schedule(current.now + LOOK_AGAIN_MS, '', 'erase', id)
  if advance(erasure) == MORE then deferred.add('erase', id) end
end

deferred.kinds.forget_erasure, deferred.may_run_late.forget_erasure = record.drop, true

local function begin(erasure, a)
  local task = a.task and tasks.get(a.task)
  if task and task.item then
    refuse('INVALID', 'task ' .. quote(task.id) .. ' is a step: erase its batch, ' .. quote(task.parent))
  end
  local seconds, microseconds = unpack(redis.call('TIME'))
  erasure.tenant, erasure.request, erasure.upto = a.tenant, a.parent, db.next_number()
  erasure.stage, erasure.tasks, erasure.began = 1, 0, seconds * 1000 + math.floor(microseconds / 1000)
  if task then
    take(erasure, task)
  elseif a.task then -- it has expired, but tasks below it or later turns of its conversation may be kept for longer
    local session = sessions.get(a.task)
    if session then take_session(erasure, session) end
    add_below(erasure, a.task)
  else
    add(erasure, { kind = 'listed', filter = { tenant = a.tenant, request = a.parent }, upto = erasure.upto })
  end
  -- A file outlasts its task, so work that has expired may have left one. A tenant's task writes none.
  local tenant = a.tenant or (task or a.parent and trees.request(a.parent) or {}).tenant
  if (tenant or '') == '' then erasure.has_files = '1' end
  deferred.schedule(current.now + LOOK_AGAIN_MS, '', 'erase', erasure.id)
end

-- Erases a task's tree, a request or a tenant. Call it again with the same `id` until it is done, after a pause if it
-- `waits` for workers.
--   in:      {id, task | parent | tenant}
--   reply:   {tasks, done, waits}
--   refuses: INVALID, for a batch's step
entry.define_json('erase', entry.ACCEPTED, function(a)
  check.id('id', a.id)
  local given = 0
  for _, name in ipairs({ 'task', 'parent', 'tenant' }) do
    if a[name] ~= nil then
      check.id(name, a[name])
      given = given + 1
    end
  end
  if given ~= 1 then refuse('INVALID', 'give exactly one of a task, a parent and a tenant') end
  local erasure = record.get(a.id)
  if not erasure.stage then begin(erasure, a) end
  local outcome = advance(erasure)
  deferred.reset_limit() -- so that other work gets the slots that were freed
  return { tasks = erasure.tasks, done = not outcome, waits = outcome == WAIT }
end)
