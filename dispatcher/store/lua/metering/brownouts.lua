-- Brown-outs: a model loses calls, as with a 504 or a reset, and each leaves its whole bound unconfirmed. These rules
-- keep that from taking more than a tenth of any limit.
--
-- Each lost call adds to the model's `debt`, and each answer takes 1 off, so the debt stays low unless about one call
-- in ten is lost. While the debt is high, a call may start freely only if it could be lost, with every open call,
-- within half of that tenth. Any other call first tests the model: one at a time, with trivial requests until the debt
-- is down to DEBT_ALLOWED, and then as itself. The other half of the tenth pays for the tests that are lost.
--
-- The fields are those of the model's provider record (metering/providers.lua).

local db = require('lib.db')
local accounts = require('metering.accounts')

local current, plus = db.current, db.plus

local brownouts = {}

local SHARE = 0.1
local DEBT_A_LOSS, DEBT_ALLOWED, MOST_DEBT = 9, 8, 20
local TEST_PATIENCE_MS = 120000 -- after this long, the next test starts beside one that hangs
local LONGEST_REST_MS = 3600000
local FORGOTTEN_MS = 2 * LONGEST_REST_MS
-- A rest is this many times the age of the brown-out, times the part of what is left of the tenth that the last loss
-- took. The rests thus grow with the age, and a brown-out of a day uses two thirds of what was left.
local REST_FACTOR = 12

local function is_on(provider)
  return (provider.debt or 0) >= DEBT_ALLOWED and current.now < provider.lost_at + FORGOTTEN_MS
end

-- Returns the largest part that `amounts` are of what any account may still lose, which is `share` of its limit less
-- what is unconfirmed. With `granted`, that and the account's open reservations count as lost already.
local function part_at_risk(limiting, amounts, share, granted)
  local largest = 0
  for _, account in ipairs(limiting) do
    for amount, limit in pairs(account.limits) do
      if (amounts[amount] or 0) > 0 then
        local open = granted and granted[amount] + accounts.get(account, amount, 'reserved') or 0
        local losable = limit * share - accounts.get(account, amount, 'unconfirmed') - open
        largest = math.max(largest, losable > 0 and amounts[amount] / losable or math.huge)
      end
    end
  end
  return largest
end

-- Returns whether losing a call that reserves `amounts`, and every open call, would take more than half of a tenth of
-- some limit. `allowed` is the survey of the call's accounts (metering/calls.lua).
function brownouts.is_risky(allowed, amounts)
  return part_at_risk(allowed.accounts, amounts, SHARE / 2, allowed.granted) > 1
end

-- Returns how much longer the model must rest after its latest loss, before these accounts pay for another test.
local function rest_ms(provider, allowed)
  if not provider.last_loss then return 0 end
  local part = part_at_risk(allowed.accounts, accounts.unpack(provider.last_loss), SHARE)
  local age_ms = provider.lost_at - provider.losing_since
  return provider.lost_at + math.min(age_ms * math.min(REST_FACTOR * part, 1), LONGEST_REST_MS) - current.now
end

-- Decides what a model call that reserves `amounts` must do about a brown-out. Returns one of:
--   nil          it may start
--   'trivial'    it must test the model with a trivial request first
--   'test'       it may start as the model's test
--   'wait', ms   it must wait for the model's rest to end, or without `ms` for another call's test
function brownouts.next_step(provider, allowed, amounts, is_trivial)
  if not (is_on(provider) and (is_trivial or brownouts.is_risky(allowed, amounts))) then return nil end
  if provider.test and current.now < provider.test_at + TEST_PATIENCE_MS then return 'wait' end
  local wait_ms = rest_ms(provider, allowed)
  if wait_ms > 0 then return 'wait', math.ceil(wait_ms) end
  return (is_trivial or provider.debt == DEBT_ALLOWED) and 'test' or 'trivial'
end

function brownouts.start_test(provider, reservation_id)
  provider.test, provider.test_at = reservation_id, current.now
end

-- Notes that a call has ended. `loss` is what it left unconfirmed, if the provider lost it.
function brownouts.end_call(provider, reservation_id, loss)
  if provider.test == reservation_id then provider.test, provider.test_at = nil, nil end
  if not loss then return end
  if not is_on(provider) then provider.losing_since = current.now end
  local debt = current.now < (provider.lost_at or 0) + FORGOTTEN_MS and provider.debt or 0
  provider.debt, provider.lost_at = math.min(debt + DEBT_A_LOSS, MOST_DEBT), current.now
  provider.last_loss = accounts.pack(loss)
end

-- Notes that the model has answered a call, or has refused it for a reason of the call's own.
function brownouts.note_answer(provider)
  if not provider.debt then return end
  provider.debt, provider.last_loss = plus(provider.debt, -1), nil
  if not provider.debt then provider.lost_at, provider.losing_since = nil, nil end
end

return brownouts
