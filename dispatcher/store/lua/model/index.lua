-- The index behind every list and count of tasks.
--   unlisted   some running tasks, whose entries still say that they are pending
--   index      one sorted set, ordered by its members' text. A task has an entry in each scope that it belongs to:
--
--   SCOPE  CLASS  STATE  REASON  SUBAGENT  MODEL  NESTED  SEQUENCE  ID      (joined by tabs)
--
-- The scopes are the fleet, the task's request, its tenant, its parent if that is a task, and once it has ended each
-- task in its `above`. Until then the tasks in between are all kept, so the parents' scopes lead to it.
-- CLASS is live, failed, retried or other. REASON is what a live task waits on, or an ended task's error code. After
-- the code `exception` come the byte 1 and the exception's type.
--
-- The entries that agree in every field before SEQUENCE are a group. A group's entries are adjacent and ordered by age,
-- so one command counts the group or reads a page of it. A list or a count therefore costs a few commands for each
-- group, however many tasks there are.
--
-- No rule has to update the index: it follows the task records when the call ends, in two commands. The set also
-- lists the requests that have a live task, as LIVE_REQUESTS<tab>REQUEST.
--
-- Sequence numbers grow with time. To turn a time into one, about every 16th task also has a time mark, for as long as
-- that task is stored: TIME_MARKS<tab>CREATED_AT<tab>SEQUENCE.
--
-- A task that starts keeps its entries until somebody asks which tasks run (`index.catch_up`). So the entries of a
-- short task move once, when it ends. The number of such tasks is bounded, so that one call can catch up with them all.

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local tasks = require('model.tasks')
local trees = require('model.trees')

local current, call, key = db.current, db.call, db.key
local clip = check.clip
local hooks = entry.hooks

local index = {}

local FLEET, REQUEST, TENANT, PARENT, ABOVE, LIVE_REQUESTS, TIME_MARKS = 'f', 'r', 't', 'p', 'a', 'l', 'm'
local LIVE, FAILED, RETRIED, OTHER = 'l', 'f', 'r', 'o'
local CLASS_OF_FILTER = { live = LIVE, pending = LIVE, running = LIVE, parked = LIVE, failed = FAILED }
-- The error codes of cancels that nobody asked for. A task that ends with one counts as failed.
local FAILED_CANCELS = { budget_exceeded = true, dependency_failed = true }
local UNBLOCKED = { queue = true, job = true, worker = true } -- the values of `task.at` that are no reason to wait
local NO_SEQUENCE = 2 ^ 40 -- above every sequence number
local LATEST_TIME = 1e13 - 1 -- the highest number that `padded` keeps in order
local GOLDEN_RATIO, MARKED_SHARE = 0.6180339887498949, 1 / 16
local CODE_BYTES, GROUPS_A_CALL, VISITS_A_PAGE, MOST_UNLISTED = 100, 200, 50, 200

function index.has_failed(task)
  if task.is_handled then return false end
  return task.state == 'error' or task.state == 'timeout' or FAILED_CANCELS[task.error_code or ''] ~= nil
end

-- Returns an error code as the index stores it: short and without tabs, since a handler can give any text as its code.
local function indexed_code(code)
  return (clip(code, CODE_BYTES):gsub('%c', ' '))
end

-- Returns what a live task waits on, as far as its record shows. For a waiter or a job it returns nil: their reason
-- changes without a write to the task, so `replies.task` works it out.
function index.waiting_on(task)
  local at = task.at
  if at then return not UNBLOCKED[at] and at or at == 'worker' and task.waiting or nil end
  return task.state == 'parked' and (task.asking and 'approval' or task.waiting or 'children') or nil
end

-- === Writing ===

local function padded(number)
  return string.format('%013d', number)
end

-- Returns the task's time mark, if it is one of those that have one. The golden ratio spreads these evenly, even if
-- tasks get only every second or third sequence number. A batch has none, since running it again changes its number.
local function time_mark(task)
  return task.seq * GOLDEN_RATIO % 1 < MARKED_SHARE and not tasks.is_batch(task)
    and TIME_MARKS .. '\t' .. padded(task.created_at) .. '\t' .. padded(task.seq)
end

-- Returns the task's groups, one for each of its scopes: its entries up to the sequence number. Tasks with the same
-- spec, state and reason get the same table, so comparing two results tells whether the entries differ. Also returns
-- whether the task is unlisted.
local function groups_of(task)
  local state, class, reason = task.state, LIVE
  if task.ended_at then
    reason = task.error_code and indexed_code(task.error_code)
    if reason == 'exception' and task.exception then reason = reason .. '\1' .. task.exception end
    class = task.retried_as and RETRIED or reason and index.has_failed(task) and FAILED or OTHER
  else
    reason = index.waiting_on(task)
  end
  local is_unlisted = state == 'running' and not (reason or task.is_listed)
  if is_unlisted then state = 'pending' end
  local name = (reason or class == RETRIED) and class .. '\t' .. state .. '\t' .. (reason or '') or state
  local groups = task.cache[name]
  if not groups then
    local rest = '\t' .. class .. '\t' .. state .. '\t' .. (reason or '') .. '\t'
      .. (task.subagent or '') .. '\t' .. (task.model or '') .. '\t' .. (task.nested or '') .. '\t'
    groups = { FLEET .. rest, REQUEST .. task.request .. rest, is_live = class == LIVE }
    if task.tenant then groups[3] = TENANT .. task.tenant .. rest end
    if task.nested then groups[#groups + 1] = PARENT .. task.parent .. rest end
    if task.above and (task.ended_at or task.adopted_at) then
      for id in task.above:gmatch('[^\t]+') do groups[#groups + 1] = ABOVE .. id .. rest end
    end
    task.cache[name] = groups
  end
  return groups, is_unlisted
end

-- Notes how a task is indexed when it is read. `memo.watched` has four items for each: the task, its groups (false if
-- it has none yet), whether it is unlisted, and its sequence number.
function tasks.watch(task)
  local watched, groups, is_unlisted = current.memo.watched, false, false
  if task.state then groups, is_unlisted = groups_of(task) end
  local size = #watched
  watched[size + 1], watched[size + 2], watched[size + 3], watched[size + 4] = task, groups, is_unlisted, task.seq or 0
end

-- Indexes a task that an older format stored without entries.
function index.add(task)
  for _, item in ipairs({ task, false, false, 0 }) do table.insert(current.memo.watched, item) end
end

-- Stores the time mark of a task that an older format indexed without one.
function index.add_time_mark(task)
  local mark = time_mark(task)
  if mark then db.buffer('ZADD', key('index'), '0', mark) end
end

-- Updates the list of live requests. `changes` maps a request to true if it has gained a live task, and to false if it
-- has only lost some.
local function list_live_requests(changes)
  for request, has_gained in pairs(changes) do
    if has_gained then db.buffer('ZADD', key('index'), '0', LIVE_REQUESTS .. '\t' .. request) end
  end
  for request, has_gained in pairs(changes) do
    if not (has_gained or trees.request(request).open) and index.count_live_in(request) == 0 then
      db.buffer('ZREM', key('index'), LIVE_REQUESTS .. '\t' .. request)
    end
  end
end

-- Moves the entries of every task that this call has changed.
function hooks.save_index()
  local watched = current.memo.watched
  if not watched[1] then return end
  local removed, added, changes, entering, leaving, stored = db.buffer('ZREM', key('index')), {}, {}, {}, {}, nil
  local removals, additions = #removed, 0
  for i = 1, #watched, 4 do
    local task, old, was_unlisted, old_seq = watched[i], watched[i + 1], watched[i + 2], watched[i + 3]
    local new, is_unlisted = false, false
    if task.state then new, is_unlisted = groups_of(task) end
    if is_unlisted and not was_unlisted then
      stored = stored or call('SCARD', key('unlisted'))
      if stored + #entering - #leaving < MOST_UNLISTED then
        entering[#entering + 1] = task.id
      else
        task.is_listed = '1'
        new = groups_of(task)
      end
    elseif was_unlisted and not is_unlisted then
      leaving[#leaving + 1] = task.id
    end
    if old ~= new or (new and old_seq ~= task.seq) then
      local tail = padded(task.seq) .. '\t' .. task.id
      if old then
        local old_tail = old_seq == task.seq and tail or padded(old_seq) .. '\t' .. task.id
        for scope = 1, #old do removed[removals + scope] = old[scope] .. old_tail end
        removals = removals + #old
      end
      for scope = 1, new and #new or 0 do
        additions = additions + 2
        added[additions - 1], added[additions] = '0', new[scope] .. tail
      end
      local mark = not (old and new) and time_mark(task)
      if mark and new then
        additions = additions + 2
        added[additions - 1], added[additions] = '0', mark
      elseif mark then
        removals = removals + 1
        removed[removals] = mark
      end
      local was_live, is_live = old and old.is_live, new and new.is_live
      if was_live ~= is_live then changes[task.request] = changes[task.request] or is_live end
    end
  end
  db.buffer_list('ZADD', key('index'), added)
  if leaving[1] then db.buffer_list('SREM', key('unlisted'), leaving) end
  if entering[1] then db.buffer_list('SADD', key('unlisted'), entering) end
  list_live_requests(changes)
  current.memo.watched = {}
end

-- Indexes every running task as running. Call it before telling running from pending, and change no task afterwards.
function index.catch_up()
  for _, id in ipairs(call('SPOP', key('unlisted'), MOST_UNLISTED)) do
    local task = tasks.get(id)
    if task then task.is_listed = '1' end
  end
  hooks.save_index()
end

-- === Reading ===

-- Returns the ZRANGEBYLEX bounds of the entries that begin with `prefix`. A line feed is the character after a tab.
local function range(prefix)
  return '[' .. prefix .. '\t', '(' .. prefix .. '\n'
end

function index.count(prefix)
  return call('ZLEXCOUNT', key('index'), range(prefix))
end

function index.count_stored()
  return index.count(FLEET)
end

function index.count_failed(request)
  return index.count(REQUEST .. request .. '\t' .. FAILED)
end

function index.count_stored_in(request)
  return index.count(REQUEST .. request)
end

function index.count_live(tenant)
  return index.count(TENANT .. tenant .. '\t' .. LIVE)
end

function index.count_live_in(request)
  return index.count(REQUEST .. request .. '\t' .. LIVE)
end

-- Returns the first `count` tenants, by name, that begin with `start`, come after `after` and have a stored task.
-- `after` must begin with `start` too.
function index.tenants(start, after, count)
  local found = {}
  while #found < count do
    local from = '[' .. TENANT .. (after and after .. '\n' or start)
    local member = call('ZRANGEBYLEX', key('index'), from, '+', 'LIMIT', 0, 1)[1]
    after = member and member:match('^' .. TENANT .. '([^\t]*)')
    if not after or after:sub(1, #start) ~= start then break end
    found[#found + 1] = after
  end
  return found
end

-- Returns the first `count` requests, by name, that have a stored task and a name that is `start` and then some more.
function index.requests_beyond(start, count)
  local found, after, to = {}, start, '(' .. REQUEST .. start .. '\255'
  while #found < count do
    local member = call('ZRANGEBYLEX', key('index'), '[' .. REQUEST .. after .. '\n', to, 'LIMIT', 0, 1)[1]
    if not member then break end
    after = member:match('^.([^\t]*)')
    found[#found + 1] = after
  end
  return found
end

function index.count_live_requests()
  return index.count(LIVE_REQUESTS)
end

-- Returns a page of the requests that have a live task, by name.
function index.live_requests(offset, count)
  local first = call('ZLEXCOUNT', key('index'), '-', '(' .. LIVE_REQUESTS .. '\t') + offset
  local found = {}
  for _, member in ipairs(call('ZRANGE', key('index'), first, first + count - 1)) do
    found[#found + 1] = member:match('^' .. LIVE_REQUESTS .. '\t(.*)$')
  end
  return found
end

-- Returns the prefix to search under: the filter's narrowest scope, and its class if only one class can match.
local function prefix_of(filter)
  local request = filter.parent or filter.request
  local scope = filter.child_of and PARENT .. filter.child_of or request and REQUEST .. request
    or filter.tenant and TENANT .. filter.tenant or filter.below and ABOVE .. filter.below or FLEET
  local class = CLASS_OF_FILTER[filter.state or ''] or (filter.waiting_on and LIVE)
  return class and scope .. '\t' .. class or scope
end

-- Returns the group that an entry belongs to, and the task's id.
local function parse(member)
  local prefix, class, state, reason, subagent, model, nested, id =
    member:match('^([^\t]*\t(.)\t([^\t]*)\t([^\t]*)\t([^\t]*)\t([^\t]*)\t(1?))\t%d+\t(.*)$')
  local function given(text) return text ~= '' and text or nil end
  local code, exception = reason:match('^([^\1]*)\1?(.*)$')
  return {
    prefix = prefix, state = state, subagent = given(subagent), model = given(model), nested = nested ~= '',
    code = class ~= LIVE and given(code) or nil, waiting_on = class == LIVE and given(reason) or nil,
    exception = given(exception), failed = class == FAILED, retried = class == RETRIED,
  }, id
end

local function matches(group, filter)
  local state = (filter.state ~= 'live' and filter.state ~= 'failed') and filter.state or group.state
  return group.state == state
    and not (filter.parent and group.nested)
    and (filter.retried == nil or filter.retried == group.retried)
    and (not filter.code or indexed_code(filter.code) == group.code)
    and (not filter.exception or filter.exception == group.exception)
    and (not filter.waiting_on or filter.waiting_on == group.waiting_on)
    and (not filter.subagent or filter.subagent == group.subagent)
    and (not filter.model or filter.model == group.model)
end

-- Checks the filter's request and tenant, when the search is in a narrower scope. One task answers for all, since the
-- tasks of a parent share their request, and those of a request share their tenant.
local function is_in_wider_scopes(id, filter)
  local narrower = filter.child_of or filter.parent
  if not ((filter.request and narrower) or (filter.tenant and (narrower or filter.request))) then return true end
  local task = tasks.record.get(id)
  return (filter.request or task.request) == task.request and (filter.tenant or task.tenant) == task.tenant
end

-- Returns the groups that match the filter. If there were too many to look at, also returns a cursor to go on from.
function index.groups(filter, cursor)
  local groups, in_scope = {}, nil
  local from, to = range(prefix_of(filter))
  for _ = 1, GROUPS_A_CALL do
    local member = call('ZRANGEBYLEX', key('index'), cursor and '[' .. cursor .. '\n' or from, to, 'LIMIT', 0, 1)[1]
    if not member then return groups end
    local group, id = parse(member)
    in_scope = in_scope or is_in_wider_scopes(id, filter)
    if not in_scope then return groups end
    if matches(group, filter) then groups[#groups + 1] = group end
    cursor = group.prefix
  end
  return groups, cursor
end

-- Returns the ZRANGEBYLEX bounds of a group's entries with sequence numbers from `low` on, and below `high`.
local function between(group, low, high)
  return '[' .. group.prefix .. '\t' .. padded(low or 0), '(' .. group.prefix .. '\t' .. padded(high or NO_SEQUENCE)
end

-- Counts a group's tasks, within the times that `index.narrow` has given it.
function index.count_in(group)
  return call('ZLEXCOUNT', key('index'), between(group, group.low, group.high))
end

local function entry_of(group, member)
  local sequence, id = member:match('^(%d+)\t(.*)$', #group.prefix + 2)
  return { sequence = tonumber(sequence), id = id, member = member }
end

-- Returns the newest `count` tasks of the groups, as {sequence, id}. With `before`, only those with a lower sequence.
function index.newest(groups, count, before)
  local best = {}
  for _, group in ipairs(groups) do
    local high = math.min(before or NO_SEQUENCE, group.high or NO_SEQUENCE)
    local oldest, newest = between(group, best[count] and best[count].sequence or group.low, high)
    for _, member in ipairs(call('ZREVRANGEBYLEX', key('index'), newest, oldest, 'LIMIT', 0, count)) do
      best[#best + 1] = entry_of(group, member)
    end
    table.sort(best, function(a, b) return a.sequence > b.sequence end)
    for i = #best, count + 1, -1 do best[i] = nil end
  end
  return best
end

-- Returns a sequence number that divides the tasks of the groups: those below it were submitted before `time`. It reads
-- the tasks from the next time mark backwards, which nearly always takes one page.
local function sequence_at(groups, time)
  local from = '[' .. TIME_MARKS .. '\t' .. padded(math.min(time, LATEST_TIME))
  local mark = call('ZRANGEBYLEX', key('index'), from, '(' .. TIME_MARKS .. '\n', 'LIMIT', 0, 1)[1]
  local before = mark and tonumber(mark:match('%d+$')) + 1
  repeat
    local page, names = index.newest(groups, VISITS_A_PAGE, before), {}
    for i, each in ipairs(page) do names[i] = key('task', each.id) end
    for i, text in ipairs(names[1] and call('MGET', unpack(names)) or {}) do
      local task = text and cjson.decode(text)
      before = page[i].sequence
      if task and (task.rerun_at or task.created_at) < time then return before + 1 end
    end
  until #page < VISITS_A_PAGE
  return 0
end

-- Limits groups to the tasks that were submitted from `since` on, and before `till`. Returns those that still have one.
function index.narrow(groups, since, till)
  local low, high, left = since and sequence_at(groups, since), till and sequence_at(groups, till), {}
  for _, group in ipairs(groups) do
    group.low, group.high = low, high
    if index.count_in(group) > 0 then left[#left + 1] = group end
  end
  return left
end

-- Returns every group that matches the filter.
function index.all_groups(filter)
  local all, cursor = index.groups(filter)
  while cursor do
    local more
    more, cursor = index.groups(filter, cursor)
    for _, group in ipairs(more) do all[#all + 1] = group end
  end
  return all
end

-- Calls `visit` with the tasks of the groups, oldest first, starting after the sequence number `after`. It stops when
-- `visit` returns true. If it has to stop at the call's limit instead, it returns the `after` to go on from.
function index.visit(groups, after, visit)
  after = after or 0
  repeat
    local page = {}
    for _, group in ipairs(groups) do
      local from, _, to = '[' .. group.prefix .. '\t' .. padded(after + 1), range(group.prefix)
      for _, member in ipairs(call('ZRANGEBYLEX', key('index'), from, to, 'LIMIT', 0, VISITS_A_PAGE)) do
        page[#page + 1] = entry_of(group, member)
      end
    end
    table.sort(page, function(a, b) return a.sequence < b.sequence end)
    for i = 1, math.min(#page, VISITS_A_PAGE) do
      if i > 1 and deferred.over_limit() then return after end
      local task = tasks.get(page[i].id)
      if not task then call('ZREM', key('index'), page[i].member) end -- it was deleted by hand
      if task and visit(task) then return nil end
      after = page[i].sequence
    end
  until #page < VISITS_A_PAGE
end

return index
