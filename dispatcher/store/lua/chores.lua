-- Follow-up work, such as filling free slots or cancelling a tree. It runs at the end of the call that caused it, up
-- to a bound; the rest is stored for the next call of `tend`. So no function blocks the server, and nothing recurses.

local COMMANDS_A_CALL = 1000

-- kind -> function(argument, cursor). One that tires before it is done defers itself again.
chores.kinds = {}

function chores.tired()
  return commands > COMMANDS_A_CALL
end

function chores.defer(kind, argument, cursor)
  local chore = kind .. '\t' .. argument .. '\t' .. (cursor and digits(cursor) or '')
  if not memo.deferred[chore] then
    memo.deferred[chore] = true
    memo.chores[#memo.chores + 1] = chore
  end
end

-- The member of a sorted set that follows a chore's cursor, and its score, which is the next cursor.
function chores.next_after(zset, cursor)
  local entry = call('ZRANGEBYSCORE', zset, (cursor or 0) + 1, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
  return entry[1], entry[1] and tonumber(entry[2])
end

function chores.run()
  while memo.chores[1] and not chores.tired() do
    local chore = table.remove(memo.chores, 1)
    memo.deferred[chore] = nil
    local kind, argument, cursor = chore:match('^([^\t]*)\t(.*)\t([^\t]*)$')
    chores.kinds[kind](argument, tonumber(cursor))
  end
end

-- Gives what follows a bound of its own.
function chores.rest()
  commands = 0
end

function chores.save()
  for _, chore in ipairs(memo.chores) do call('SADD', key('chores'), chore) end
  if memo.chores[1] and not memo.tending then signal('fleet') end
end

-- Does some stored chores, and says whether more remain.
define('tend', ACCEPTED, function()
  memo.tending = true
  repeat
    local chore = call('SPOP', key('chores'))
    memo.chores[1] = chore or nil
    chores.run()
  until not chore or chores.tired()
  return memo.chores[1] ~= nil or call('EXISTS', key('chores')) == 1
end)
