-- Redis commands and key names.

local current = require('lib.current')

local db = {}

local ARGUMENTS_A_COMMAND = 2000 -- `unpack` fails near 8,000
local OF_MANY_KEYS = { DEL = true, EXISTS = true, UNLINK = true }

-- The state of the running call. It is kept in locals, since every command reads it.
local prefix -- of the namespace's keys
local runs -- key -> the arguments that `gather` has yet to send
local heads -- key -> what `first` has read
local signals -- channel -> true
local number -- the latest sequence number that was given out
local stored_number -- the one that Redis holds

-- Starts a call, once `current.prefix` is set.
function db.begin()
  prefix, runs, heads, signals, number = current.prefix, {}, {}, {}, nil
end

-- Sends a list of arguments in as few commands as will hold them.
local function send(command, name, arguments, size)
  for from = 1, size, ARGUMENTS_A_COMMAND do
    local to = from + ARGUMENTS_A_COMMAND - 1
    local reply = redis.pcall(command, name, unpack(arguments, from, to < size and to or size))
    if type(reply) == 'table' and reply.err then error(tostring(reply.err), 3) end
  end
end

local function flush(name)
  local run = runs[name]
  runs[name] = nil
  send(run.command, name, run, run.size)
end

local function flush_all(names)
  for _, name in ipairs(names) do
    if runs[name] then flush(name) end
    heads[name] = nil
  end
end

-- Runs a command. `name` is its key, or its first key. An error names the caller's line.
function db.call(command, name, ...)
  current.commands = current.commands + 1
  if runs[name] then flush(name) elseif heads[name] then heads[name] = nil end
  if OF_MANY_KEYS[command] and ... then flush_all({ ... }) end
  local reply = redis.pcall(command, name, ...)
  if type(reply) == 'table' and reply.err then error(tostring(reply.err), 2) end
  return reply
end

-- For SADD, SREM or ZREM of a member, ZADD of a score and a member, or HSET of a field and a value, all as text, when
-- the reply does not matter. A run of the same command on one key is sent as one, before anything else uses that key.
function db.gather(command, name, first, second)
  local run = runs[name]
  current.commands = current.commands + 1
  if not run or run.command ~= command then
    if run then flush(name) elseif heads[name] then heads[name] = nil end
    runs[name] = { first, second, command = command, size = second and 2 or 1 }
  elseif second then
    local size = run.size + 2
    run[size - 1], run[size], run.size = first, second, size
  else
    local size = run.size + 1
    run[size], run.size = first, size
  end
end

-- Runs such a command with a list of arguments of any length.
function db.call_with_all(command, name, arguments)
  if not arguments[1] then return end
  current.commands = current.commands + 1
  if runs[name] then flush(name) elseif heads[name] then heads[name] = nil end
  send(command, name, arguments, #arguments)
end

-- Adds members to a sorted set. `scores` is a list of texts, or one text for them all.
function db.add_all(zset, scores, members)
  local each, arguments = type(scores) == 'table', {}
  for at = 1, #members do
    arguments[2 * at - 1] = each and scores[at] or scores
    arguments[2 * at] = members[at]
  end
  db.call_with_all('ZADD', zset, arguments)
end

-- The id comes last and a namespace holds no colon, so no id can collide with another key.
function db.key(kind, id)
  if id then return prefix .. kind .. ':' .. id end
  return prefix .. kind
end

-- The first member of a sorted set, and its score. Asking again is free until another command names that key.
function db.first(zset)
  local head = heads[zset]
  if not head then
    head = db.call('ZRANGE', zset, '0', '0', 'WITHSCORES')
    heads[zset], head[2] = head, head[2] and tonumber(head[2])
  end
  return head[1], head[2]
end

function db.due(zset, time, count)
  return db.call('ZRANGEBYSCORE', zset, '-inf', time, 'LIMIT', 0, count)
end

function db.hash(name)
  local flat, fields = db.call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Sequence numbers order tasks, since milliseconds tie.
function db.next_number()
  if number then
    number = number + 1
  else
    number = db.call('INCR', prefix .. 'sequence')
    stored_number = number
  end
  return number
end

-- A signal is only a hint to read again, sent once the call's writes are done.
function db.signal(topic, id)
  signals[id and prefix .. 'signal:' .. topic .. ':' .. id or prefix .. 'signal:' .. topic] = true
end

-- A cluster copies a plain message to every node. SPUBLISH keeps it in the namespace's shard.
function db.publish_command()
  return current.sharded and 'SPUBLISH' or 'PUBLISH'
end

function db.save()
  for name in pairs(runs) do flush(name) end
  if number and number ~= stored_number then db.call('SET', prefix .. 'sequence', number) end
  local publish = db.publish_command()
  for channel in pairs(signals) do db.call(publish, channel, '') end
end

return db
