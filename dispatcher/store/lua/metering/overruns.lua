-- Overruns: calls under a limit that used more than was reserved for them. Each is counted and reported, and widens
-- the later bounds of its model for the whole fleet.
--
-- The field `overrun` of the model's provider record (metering/providers.lua) holds this JSON:
--   extra    the most by which a call has passed its plain bound, as text (`accounts.pack`). Each bound gets this added
--   factor   the most by which a call has passed its plain cost within its tokens, which shows a wrong price. Each
--            bound's cost is multiplied by this
--   latest   describes the latest overrun
--   ends_at  when the bounds go back to plain: a day after the last call that passed its plain bound
-- A plain bound is the one that the worker gave, before any widening.

local db = require('lib.db')
local telemetry = require('lib.telemetry')
local pools = require('scheduling.pools')
local accounts = require('metering.accounts')

local current = db.current

local overruns = {}

local WIDENED_MS = 86400000
-- A fixed fee on a tiny call looks like a huge factor, which would refuse every large call. `extra` covers such a fee.
local LARGEST_FACTOR = 4

local function widening_of(provider)
  local widening = provider.overrun and cjson.decode(provider.overrun)
  return widening and widening.ends_at > current.now and widening or nil
end

-- Returns a call's `bounds` (CallBounds in Python), or a widened copy if its model has had an overrun.
function overruns.widen(provider, bounds)
  local widening = widening_of(provider)
  if not widening then return bounds end
  local extra, wide = accounts.unpack(widening.extra), db.copy(bounds)
  wide.input_bound = bounds.input_bound + extra.input_tokens
  wide.uncapped_output = bounds.uncapped_output + extra.output_tokens
  if bounds.output_price then
    wide.bound_cost = math.max(math.ceil(bounds.bound_cost * widening.factor), bounds.bound_cost + extra.cost)
    wide.output_price = bounds.output_price * widening.factor
  end
  return wide
end

-- Compares what a call `used` with what was `reserved` and with its `plain` bound. `limited` is the set of the amounts
-- that a limit applied to. Returns a description if the call was an overrun.
function overruns.check(provider, limited, used, reserved, plain)
  local passed_plain, description
  for _, amount in ipairs(accounts.AMOUNTS) do
    passed_plain = passed_plain or (limited[amount] and used[amount] > plain[amount])
    if limited[amount] and used[amount] > reserved[amount] then
      local unit = amount == 'cost' and '' or ' ' .. amount:gsub('_', ' ')
      description = 'a call used ' .. accounts.format(amount, used[amount]) .. unit .. ', and only '
        .. accounts.format(amount, reserved[amount]) .. ' had been reserved'
    end
  end
  local widening = passed_plain and (widening_of(provider) or description and { extra = '0 0 0', factor = 1 })
  if not widening then return nil end

  local extra = accounts.unpack(widening.extra)
  for amount in pairs(limited) do extra[amount] = math.max(extra[amount], used[amount] - plain[amount]) end
  if plain.cost > 0 and used.input_tokens <= plain.input_tokens and used.output_tokens <= plain.output_tokens then
    widening.factor = math.max(widening.factor, math.min(used.cost / plain.cost, LARGEST_FACTOR))
  end
  widening.extra, widening.ends_at = accounts.pack(extra), current.now + WIDENED_MS
  widening.latest = description or widening.latest
  provider.overrun = cjson.encode(widening)
  if description then
    telemetry.count('overruns', provider.id)
    pools.add_model(provider.id) -- a program can call a model that no task runs on, and `status` must show it
  end
  return description
end

-- Describes the model's latest overrun, while its bounds are widened.
function overruns.describe(provider)
  local widening = widening_of(provider)
  return widening and widening.latest
end

return overruns
