-- Jobs: tasks that have their slot, and wait for a worker that can run their subagent.
--   jobs:LINE   a line of jobs, by rank. LINE is the subagent, one of its signatures (model/workers.lua), or
--               SUBAGENT<tab>suspects for tasks suspected of a crash
--   job-lines   the lines that are not empty
--   wake:LINE   a list with one wake token while the line has jobs. Workers with spare capacity wait on it with a
--               blocking pop. A worker that takes the token and leaves jobs behind puts the token back

local db = require('lib.db')
local entry = require('lib.entry')
local tasks = require('model.tasks')
local workers = require('model.workers')
local pools = require('scheduling.pools')

local current, call, key, plus, digits = db.current, db.call, db.key, db.plus, db.digits
local define_json, ACCEPTED, hooks = entry.define_json, entry.ACCEPTED, entry.hooks

local jobs = {}

local CHANGED, GROWN = 'changed', 'grown'

-- Notes a line whose wake token must be checked at the end of this call. A line that has GROWN is sure to have jobs.
local function note(line, change)
  current.memo.changed_lines[line] = change
end

-- Returns the lines that had jobs when this call began.
local function listed()
  current.memo.listed_lines = current.memo.listed_lines or call('SMEMBERS', key('job-lines'))
  return current.memo.listed_lines
end

local function line_of(task)
  return task.suspect and task.subagent .. '\tsuspects' or task.signature or task.subagent
end

-- Returns a line's subagent or signature, and whether its jobs are suspects.
function jobs.parse_line(line)
  local subagent = line:match('^(.*)\tsuspects$')
  return subagent or line, subagent ~= nil
end

-- Makes tasks jobs, for any able worker to claim.
function jobs.offer(list)
  local line, arguments
  for i = #list, 1, -1 do -- Redis keeps a short sorted set as a list, where adding at the head is quickest
    local task = list[i]
    if task.signature and workers.serving(task.signature) == 0 then task.signature = nil end
    if line ~= line_of(task) then
      line = line_of(task)
      arguments = db.buffer('ZADD', key('jobs', line))
      note(line, GROWN)
      if task.suspect then db.signal('suspects') end
    end
    local size = #arguments
    task.at, arguments[size + 1], arguments[size + 2] = 'job', digits(task.suspect or pools.rank(task)), task.id
  end
end

function jobs.is_offered(task)
  return call('ZSCORE', key('jobs', line_of(task)), task.id) and true or false
end

function jobs.withdraw(task)
  call('ZREM', key('jobs', line_of(task)), task.id)
  note(line_of(task), CHANGED)
end

-- Returns line -> true, for every line that may have jobs.
function jobs.lines()
  local lines = {}
  for _, line in ipairs(listed()) do lines[line] = true end
  for line in pairs(current.memo.changed_lines) do lines[line] = true end
  return lines
end

function jobs.size(line)
  return call('ZCARD', key('jobs', line))
end

-- Returns line -> how many jobs it has, for the lines that have any.
function jobs.sizes()
  local sizes = jobs.lines()
  for line in pairs(sizes) do sizes[line] = plus(jobs.size(line), 0) end
  return sizes
end

function jobs.count()
  local count = 0
  for _, size in pairs(jobs.sizes()) do count = count + size end
  return count
end

-- Puts back the wake token of each line that has jobs, in case a worker took the token and will not claim those jobs.
function jobs.restore_wake_tokens()
  for _, line in ipairs(listed()) do note(line, CHANGED) end
end

-- Removes the best jobs of these lines, for as long as `take(task)` returns true. It stops after `most` jobs, or when
-- none is left. Returns whether it found any.
function jobs.take(lines, most, take)
  local pages, keys, found = {}, {}, false
  for i, line in ipairs(lines) do
    keys[i] = key('jobs', line)
    -- With only one line there is nothing to compare, so its ranks are not read.
    pages[i] = lines[2] and call('ZRANGE', keys[i], '0', digits(most - 1), 'WITHSCORES')
      or call('ZRANGE', keys[i], '0', digits(most - 1))
    pages[i].at = 1
  end
  for _ = 1, lines[1] and most or 0 do
    local best, best_rank = 1, math.huge
    for i = 1, lines[2] and #lines or 0 do
      local rank = tonumber(pages[i][pages[i].at + 1])
      if rank and rank < best_rank then best, best_rank = i, rank end
    end
    local page = pages[best]
    local id = page[page.at]
    if not id then break end
    if page.at == 1 then note(lines[best], CHANGED) end
    page.at, found = page.at + (lines[2] and 2 or 1), true
    db.buffer('ZREM', keys[best], id)
    local task = tasks.get(id)
    if task and task.at == 'job' then -- or else it was deleted or changed by hand
      task.at = nil
      if not take(task) then break end
    end
  end
  return found
end

-- Gives each changed line a wake token if the line has jobs, and removes the token if not.
function hooks.save_wake_tokens()
  for line, change in pairs(current.memo.changed_lines) do
    if change ~= GROWN and call('EXISTS', key('jobs', line)) == 0 then
      if call('SREM', key('job-lines'), line) == 1 then call('DEL', key('wake', line)) end
    elseif call('SADD', key('job-lines'), line) == 1 or call('EXISTS', key('wake', line)) == 0 then
      call('RPUSH', key('wake', line), '1')
    end
  end
end

-- === Suspects of a crash ===
-- lifecycle/recovery.lua divides the suspects into groups. Their lines are scored by group, and a worker process takes
-- one group at a time.

-- Returns the lines of suspects that the worker can run.
local function lines_for(worker)
  local can_run, lines = workers.runnable_by(worker), {}
  for line in pairs(jobs.sizes()) do
    local subagent, of_suspects = jobs.parse_line(line)
    if of_suspects and can_run(subagent) then lines[#lines + 1] = line end
  end
  return lines
end

-- Returns the lowest group number in these lines that is above `group`.
local function group_after(lines, group)
  local oldest
  for _, line in ipairs(lines) do
    local head = call('ZRANGEBYSCORE', key('jobs', line), '(' .. digits(group), '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if head[1] then oldest = math.min(oldest or math.huge, tonumber(head[2])) end
  end
  return oldest
end

-- Returns the lines that the worker can take suspects from, and the size of the first group in them.
function jobs.next_suspects(worker)
  local lines, size = lines_for(worker), 0
  local group = group_after(lines, 0)
  for _, line in ipairs(group and lines or {}) do size = size + call('ZCOUNT', key('jobs', line), 0, digits(group)) end
  return lines, size
end

-- Counts the waiting groups that the worker could run, up to `most`.
local function count_suspect_groups(worker, most)
  local lines, group = lines_for(worker), 0
  for count = 0, most - 1 do
    group = group_after(lines, group)
    if not group then return count end
  end
  return most
end

local GROUPS_COUNTED = 8
-- Supervisors take turns, or every machine of the fleet would start processes for the same few groups.
local TURN_MS = 2000

function jobs.take_suspects_turn()
  workers.heartbeats().isolating_until = current.now + TURN_MS
end

-- Counts the waiting groups of suspects that the worker could run. A supervisor that `asks` gets the turn to start
-- processes for them, unless another has just got that turn.
--   in:      {worker, asks}
--   reply:   {groups, turn}
--   refuses: nothing
define_json('suspects', ACCEPTED, function(a)
  local groups = count_suspect_groups(a.worker, GROUPS_COUNTED)
  if groups == 0 or not a.asks then return { groups = groups, turn = false } end
  local left = (workers.heartbeats().isolating_until or 0) - current.now
  local turn = left <= 0 or left > TURN_MS -- the clock may have been set back
  if turn then jobs.take_suspects_turn() end
  return { groups = groups, turn = turn }
end)

return jobs
