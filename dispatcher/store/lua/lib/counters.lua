-- Hashes of sums that a call only adds to. However often it adds, each hash takes at most two commands, at its end.

local current = require('lib.current')
local db = require('lib.db')
local values = require('lib.values')

local call = db.call
local digits = values.digits

local counters = {}

function counters.add(name, field, amount)
  if amount == 0 then return end
  local memo = current.memo
  memo.counters = memo.counters or {}
  local sums = memo.counters[name] or {}
  memo.counters[name], sums[field] = sums, (sums[field] or 0) + amount
end

function counters.save()
  for name, sums in pairs(current.memo.counters or {}) do
    local fields, updates = {}, {}
    for field in pairs(sums) do fields[#fields + 1] = field end
    if #fields == 1 then
      call('HINCRBY', name, fields[1], digits(sums[fields[1]]))
    else
      for i, stored in ipairs(call('HMGET', name, unpack(fields))) do
        updates[2 * i - 1], updates[2 * i] = fields[i], digits((tonumber(stored) or 0) + sums[fields[i]])
      end
      call('HSET', name, unpack(updates))
    end
  end
end

return counters
