-- Lets a prefix that many calls share be paid for once. A provider has it in its cache only once the answer of a call
-- that marked it has begun. So one call leads, and the others wait for that.
--   prefix:DIGEST        'seen', 'cached', or the leader as TIME CALL:TASK. It expires before the provider's entry does
--   prefix-line:DIGEST   the line of the calls that wait for the leader (metering/accounts.lua)

local db = require('lib.db')
local entry = require('lib.entry')
local index = require('model.index')
local accounts = require('metering.accounts')

local current, call, key = db.current, db.call, db.key

local prefixes = {}

local KEPT_MS = 280000 -- providers keep an entry for five minutes after its last use
local PATIENCE_MS = 30000 -- a leader whose answer has not begun by then is joined by another

-- Returns what this call knows of a prefix. It is also the owner of the prefix's line.
local function get(digest)
  local known = current.memo.prefixes or {}
  current.memo.prefixes = known
  if not known[digest] then
    local name = key('prefix', digest)
    known[digest] = { key = name, state = call('GET', name), line = key('prefix-line', digest), record = {} }
  end
  return known[digest]
end

local function set(prefix, state)
  if prefix.written ~= state then call('SET', prefix.key, state, 'PX', KEPT_MS) end
  prefix.state, prefix.written = state, state
end

-- Returns whether another task of the same subagent is running, waits only for a slot, or waits for what this
-- task has waited for. Call it before the task's wait is cleared.
local function has_peers(task)
  local count = 0
  for _, group in ipairs((index.groups({ state = 'live', subagent = task.subagent }))) do
    count = count + ((not group.waiting_on or group.waiting_on == task.waiting) and index.count(group.prefix) or 0)
  end
  return count > 1
end

-- Returns the owner of the line that a call must wait in, or nil if it may start. `open_calls` is its model's hash.
function prefixes.line_to_join(digest, open_calls)
  local prefix = get(digest)
  local since, leader = (prefix.state or ''):match('^(%d+) (.*)$')
  return leader and current.now < since + PATIENCE_MS and call('HEXISTS', open_calls, leader) == 1 and prefix or nil
end

-- Notes that a call starts. Returns 'follow' or 'lead', or nil for a lone call, which should not pay for a write.
function prefixes.start_call(digest, task, reservation_id)
  local prefix = get(digest)
  if prefix.state == 'cached' then
    set(prefix, 'cached')
    return 'follow'
  end
  local leads = prefix.state or has_peers(task)
  set(prefix, leads and current.now_text .. ' ' .. reservation_id or 'seen')
  return leads and 'lead' or nil
end

-- Wakes the followers, when a leader's answer has begun or its call has ended. Each wakes the next as it leaves.
function prefixes.release(digest, has_begun)
  local prefix = get(digest)
  if has_begun then set(prefix, 'cached') end
  prefix.record.has_line = '1'
  accounts.wake_line(prefix)
end

-- Notes that the answer of a prefix's leader has begun.
--   in:      digest
--   reply:   true
--   refuses: nothing
entry.define('prefix_cached', entry.ACCEPTED, function(digest)
  prefixes.release(digest, true)
end)

return prefixes
