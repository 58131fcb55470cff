-- requestsPerMinute and tokensPerMinute, over a sliding minute, for the whole fleet.
--   minute-calls:MODEL   TOKENS:TICKET of the calls of the last minute, by time
--   minute:MODEL         the sum of those `tokens`, and whose `turn` it is
-- Neither key has a TTL, so that no volatile eviction policy can take one and leave the other.

local current = require('lib.current')
local db = require('lib.db')
local records = require('lib.records')
local values = require('lib.values')
local settings = require('model.settings')

local call, key, first, due = db.call, db.key, db.first, db.due
local digits = values.digits

local rates = {}

local minutes = records.declare('minute', { tokens = 'number', turn = 'text', turn_until = 'number' })

-- A minute, and a second for the time that a call takes to reach the provider.
local WINDOW_MS = 61000
-- A worker asks again every second, so a turn that is not asked for in this long has been given up.
local TURN_MS = 3000

local function is_limited(model)
  local limits = settings.limits(model)
  return limits.requestsPerMinute or limits.tokensPerMinute
end

-- tokensPerMinute can hold only if a call's output has a bound, and one call should not take the whole minute.
function rates.output_cap(model, most)
  local limit = settings.limits(model).tokensPerMinute
  return limit and math.min(most, math.ceil(limit / 4))
end

-- Returns how many calls are left.
local function forget_old_calls(calls, minute)
  local old = due(calls, current.now - WINDOW_MS, 200)
  if old[1] then call('ZREM', calls, unpack(old)) end
  local count, tokens = call('ZCARD', calls), minute.tokens or 0
  for _, member in ipairs(old) do tokens = tokens - tonumber(member:match('^%d+')) end
  minute.tokens = count > 0 and math.max(tokens, 0) or 0 -- this repairs the sum if either key was lost
  return count
end

-- The first call that does not fit holds the others back, or smaller ones could take each token as it comes free.
local function takes_turn(minute, task, too_large)
  if minute.turn and minute.turn ~= task.id and minute.turn_until > current.now then return false end
  minute.turn, minute.turn_until = too_large and task.id or nil, too_large and current.now + TURN_MS or nil
  return true
end

-- How long a call of this size must wait, if at all, and whether its size is the cause.
function rates.delay(task, model, tokens)
  if not is_limited(model) then return nil end
  local limits, calls, minute = settings.limits(model), key('minute-calls', model), minutes.get(model)
  local too_many = forget_old_calls(calls, minute) >= (limits.requestsPerMinute or math.huge)
  -- A call that is larger than the limit by itself gets a minute of its own.
  local too_large = minute.tokens > 0 and minute.tokens + tokens > (limits.tokensPerMinute or math.huge)
  if not takes_turn(minute, task, too_large) then return TURN_MS end
  if too_many or too_large then
    local _, oldest = first(calls)
    return math.max(oldest + WINDOW_MS - current.now, 1), too_large
  end
end

-- Returns the call's entry, for `correct`, if the model has a rate limit.
function rates.record(model, ticket, tokens)
  if not is_limited(model) then return nil end
  local entry, minute = digits(tokens) .. ':' .. ticket, minutes.get(model)
  call('ZADD', key('minute-calls', model), current.now, entry)
  minute.tokens = (minute.tokens or 0) + tokens
  return entry
end

-- Replaces the worst case of a call that began at `time` with the tokens that the provider counted.
function rates.correct(model, entry, time, tokens)
  local counted, ticket = entry:match('^(%d+):(.*)$')
  if tokens == tonumber(counted) or call('ZREM', key('minute-calls', model), entry) == 0 then return end
  call('ZADD', key('minute-calls', model), time, digits(tokens) .. ':' .. ticket)
  local minute = minutes.get(model)
  minute.tokens = (minute.tokens or 0) + tokens - tonumber(counted)
end

return rates
