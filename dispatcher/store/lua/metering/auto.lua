-- `maxConcurrent: auto`: finds how many calls a model takes, from how its calls end, for the whole fleet.
--   auto:MODEL   the record below, as JSON
--
-- It works like TCP's congestion control. The `window` is how many calls may be open, and the pool gets that many
-- slots. It doubles in each round of calls until there is a sign of a limit, which sets a `ceiling`:
--   on the window, after a 429 that names no time to wait, or when more calls only make each take longer
--   on the `rate` at which calls start, after a 429 that names a time. The window then follows the rate
-- The capped value drops a little below its ceiling, creeps back, and then probes beyond it ever faster, as in
-- CUBIC. Apart from all that, the provider's rate-limit headers set a pace that stops short of a 429.

local constants = require('lib.constants')
local db = require('lib.db')
local workers = require('model.workers')
local pools = require('scheduling.pools')

local current = db.current

local auto = {}

local record = db.declare_record('auto', {
  window = 'number',
  rate = 'number', -- in calls a millisecond; present only while the ceiling is on it
  call_ms = 'number', -- a moving average of how long a call takes
  quota_gap_ms = 'number', -- a moving average of the time between calls that the headers allow
  next_at = 'number', -- when the next call would start at an even pace
  capacity = 'number', -- how many tasks the workers can run, as of `capacity_at`
  capacity_at = 'number',
  lag_ms = 'number', -- a moving average of how long a call's grant and its settlement are on their way
  least_lag_ms = 'number', -- the part of that which is the network's

  -- The latest cut. Calls that began before it belong to its episode, and do not cut again.
  cut_at = 'number',
  ceiling = 'number',
  return_ms = 'number', -- how much busy time it takes to return to the ceiling
  busy_ms = 'number', -- how much of that has passed

  -- To measure a limit on the rate. Calls are numbered as they begin.
  calls = 'number',
  refused_call = 'number', -- the latest that was refused, and when it began; absent once the pace has not been used
  refused_at = 'number',

  -- To tell a server that only queues. A call's level is how many calls were open as it began.
  answers = 'number', -- since the latest cut
  level = 'number', -- a moving average
  best_level = 'number', -- the level at which the throughput last rose, and that throughput in calls a millisecond
  best_rate = 'number',
  queues = 'flag', -- the latest cut was for that reason
}, db.JSON)

local MARGIN = 0.04 -- how far below the ceiling a cut goes
local FIRST_RETURN_MS, LONGEST_RETURN_MS = 4000, 64000
local SMALL_WINDOW, FASTEST_DOUBLING_MS = 32, 4000 -- providers refuse a sharp ramp, even within the quota
local SPARE = 0.25 -- the share of the window that may wait for its turn, so that no turn is missed
local LONGEST_GAP_MS, TURNS_AHEAD_MS = 60000, 2000
local BUSY_LAG_MS = 80 -- workers that are this late have no CPU time for more calls
local CAPACITY_MS = 1000 -- how often the workers are counted

local function get(model)
  local state = record.get(model)
  state.window = state.window or constants.FIRST_AUTO_SLOTS
  return state
end

-- Returns the time between the starts of two calls, and whether a limit on the rate sets it. Otherwise it only keeps a
-- window's worth of calls from starting at once.
local function gap_ms(state)
  local spread = (state.call_ms or 0) / state.window / (state.ceiling and not state.rate and 1.1 or 2)
  local limited = math.max(state.quota_gap_ms or 0, state.rate and 1 / state.rate or 0)
  return math.min(math.max(spread, limited), LONGEST_GAP_MS), limited > spread
end

-- Returns how many calls may start ahead of an even pace. Calls end at uneven times, and slots should not stand idle.
-- But after a cut they come one by one, so that one refusal is enough to stop them.
local function early_calls(state)
  local most = 2 * math.sqrt(state.window)
  return state.rate and 0 or state.cut_at and math.min(state.answers / 2, most) or most
end

-- Returns whether the model is under `auto`, and an answer has shown how long its calls take.
function auto.is_paced(model)
  return pools.limits(model).auto and get(model).call_ms ~= nil
end

-- Returns the turn at which a call may start, as {at, given_at}. `turn` is the one that it already has, if any.
function auto.take_turn(model, turn)
  local state = get(model)
  if turn and turn.given_at > (state.cut_at or 0) then return turn end
  local gap, at = gap_ms(state), math.max(state.next_at or 0, current.now)
  if at - gap * early_calls(state) > current.now + math.max(state.call_ms or 0, TURNS_AHEAD_MS, 4 * gap) then
    return { at = current.now + TURNS_AHEAD_MS / 2, given_at = 0 } -- only a time to ask again: the pace may change
  end
  state.next_at = at + gap
  return { at = math.floor(at - gap * early_calls(state)), given_at = current.now }
end

-- Notes that a call begins, with `level` calls open. Returns the `call` for `refused` and `answered`.
function auto.begin(model, level)
  local state = get(model)
  state.calls = (state.calls or 0) + 1
  return { number = state.calls, level = level }
end

-- Puts a ceiling on the window, or with `on_rate` on the rate.
local function cut(state, ceiling, on_rate)
  -- The more often a ceiling is found again, the less often it is tested.
  local is_known = state.ceiling and state.busy_ms > state.return_ms and math.abs(ceiling / state.ceiling - 1) < 0.15
  state.return_ms = is_known and math.min(state.return_ms * (on_rate and 2 or 4), LONGEST_RETURN_MS) or FIRST_RETURN_MS
  state.cut_at, state.busy_ms, state.answers, state.next_at, state.queues = current.now, 0, 0, nil, nil
  state.ceiling = math.max(ceiling, on_rate and 1 / LONGEST_GAP_MS or 1)
  state.rate = on_rate and state.ceiling * (1 - MARGIN) or nil
  local window = on_rate and state.rate * state.call_ms * (1 + SPARE) + 1 or state.ceiling * (1 - MARGIN)
  state.window = math.min(window, state.window)
end

-- Returns the rate that the provider takes, given a call that it has refused. Its quota was also used up at the
-- previous refusal, so the calls that it accepted between the two show its rate.
local function rate_taken(state, call, began_at)
  local tried = math.min(state.window / state.call_ms, 1 / gap_ms(state))
  if not state.refused_call or began_at <= state.refused_at then return tried end
  local calls = call.number - state.refused_call - 1
  local least = tried / (calls + 2) -- a few calls are too little evidence for a deep cut
  return math.min(math.max(calls / (began_at - state.refused_at) * (1 + MARGIN), least), tried)
end

-- Notes a 429, while `open` calls are open. `names_a_time` is whether it said when to try again.
function auto.refused(model, call, began_at, open, names_a_time)
  local state = get(model)
  if began_at > (state.cut_at or 0) then
    if names_a_time and state.call_ms then
      cut(state, rate_taken(state, call, began_at), true)
    else
      local taken = open > call.level and call.level or call.level - 1 -- a later call may have overtaken this one
      cut(state, math.min(math.max(taken, state.window / 2), math.ceil(state.window)))
    end
    pools.set_auto_slots(model, math.ceil(state.window))
  end
  if call.number > (state.refused_call or 0) then state.refused_call, state.refused_at = call.number, began_at end
end

local function average(mean, sample, samples)
  return mean and mean + (sample - mean) / samples or sample
end

-- Returns whether three times as many open calls have brought no more throughput.
local function only_queues(state)
  local rate, best = state.level / state.call_ms, state.best_rate
  if not best or rate > best * math.max(1.2, (state.level / state.best_level) ^ 0.4) then
    state.best_level, state.best_rate = state.level, rate
  elseif rate < best / 1.5 and state.level < 2 * state.best_level then -- the calls have changed, or the server has
    state.best_level, state.best_rate = state.queues and state.best_level or state.level, rate
  end
  return state.level > 3 * state.best_level
end

-- Returns how far the window or the rate has come on its way back to the ceiling and past it, after `ms` more of use.
local function probe(state, ms)
  state.busy_ms = state.busy_ms + ms
  return state.ceiling * (1 + MARGIN * (state.busy_ms / math.max(state.return_ms, 2 * state.call_ms) - 1) ^ 3)
end

-- Widens the window after an answer, if it is in use: `open` calls, and `busy` calls or tasks, are under way.
local function grow(state, open, busy)
  if state.rate or not state.ceiling then
    -- A queue shows only once calls have waited in it, so the window must not run far ahead of what has proved useful.
    local proved = 4 * (state.best_level or 1) + constants.FIRST_AUTO_SLOTS + math.max(busy - open, 0)
    local step = state.window > SMALL_WINDOW and math.min(state.call_ms / FASTEST_DOUBLING_MS, 1) or 1
    state.window = math.max(math.min(state.window + step, 2 * busy, proved), state.window)
  elseif busy + 1 >= 0.75 * state.window then
    state.window = math.min(probe(state, state.call_ms / state.window), state.window + 1)
    if state.window > 1.5 * state.ceiling + 1 then state.ceiling = nil end -- the limit has gone
  end
end

-- Notes how late a worker was, and returns whether the workers have time for more calls.
local function workers_keep_up(state, lag_ms)
  state.lag_ms = average(state.lag_ms, math.min(lag_ms, 1000), 8)
  state.least_lag_ms = math.min((state.least_lag_ms or lag_ms) + 0.01, lag_ms)
  return state.window < SMALL_WINDOW or state.lag_ms - state.least_lag_ms < BUSY_LAG_MS
end

-- Notes an answer. `open` and `busy` are as for `grow`. The worker's `timing` is {call_ms, quota_gap_ms?}: how long it
-- saw the call take, and what the provider's headers allow for calls like this one.
function auto.answered(model, call, began_at, open, busy, timing)
  local state, took_ms = get(model), math.max(current.now - began_at, 1)
  local is_news = began_at > (state.cut_at or 0)
  if is_news then
    state.answers = (state.answers or 0) + 1
    local samples = math.min(state.answers + (state.cut_at and 3 or 0), math.max(math.min(state.window / 2, 64), 8))
    state.call_ms = average(state.call_ms, math.min(took_ms, 5 * (state.call_ms or took_ms)), samples)
    state.level = average(state.level, call.level, samples)
  end
  state.call_ms = state.call_ms or took_ms
  state.quota_gap_ms = timing.quota_gap_ms and average(state.quota_gap_ms, timing.quota_gap_ms, 8)
  local may_grow = workers_keep_up(state, math.max(took_ms - (timing.call_ms or took_ms), 0)) and is_news
  if 2 * busy < state.window then state.refused_call = nil end

  local gap, is_limited = gap_ms(state)
  local held = is_limited and ((state.next_at or 0) - current.now) / gap - early_calls(state) or 0 -- calls that wait
  if is_news and state.answers >= constants.FIRST_AUTO_SLOTS and only_queues(state) then
    cut(state, math.min(1.5 * state.best_level, state.window))
    state.queues = '1'
  elseif held > 2 + SPARE * state.window then -- more slots would only wait for their turns
    state.window = math.max(state.window - 0.5, state.call_ms / gap * (1 + SPARE / 2) + 1)
    if not state.rate then state.ceiling = nil end
  elseif may_grow and held < 2 and state.call_ms < current.config.backgroundStaleTimeoutMs / 4 then
    grow(state, open, busy)
  end
  if is_news and state.rate and 1 / state.rate >= gap and held > 0 then state.rate = probe(state, gap) end

  if current.now >= (state.capacity_at or 0) + CAPACITY_MS then
    state.capacity, state.capacity_at = workers.capacity(), current.now
  end
  state.window = math.min(state.window, state.capacity or math.huge)
  pools.set_auto_slots(model, math.ceil(state.window))
end

return auto
