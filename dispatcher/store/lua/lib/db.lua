-- Access to Redis for every other module: commands, key names, signals, and records.
-- Most writes are buffered while a call runs, and sent at its end, so that a call needs few commands.
--   sequence   the latest sequence number that was given out

local db = {}

-- The state of the running call. lib/entry.lua and model/settings.lua set it anew for each call.
--   ns             the namespace
--   prefix         the start of every key: the namespace (in braces on a cluster) and a colon
--   sharded        whether the server is a cluster
--   from_outside   whether the caller is another client than this package, such as redis-cli
--   now, now_text  the time by Redis's clock, in milliseconds: as a number, and as digits
--   config         the settings in force
--   paused         model or '*' -> whether that model is paused
--   served         subagent -> how many workers can run that subagent
--   erasing        tenant<tab>NAME or request<tab>ID -> the sequence number up to which its tasks are being erased
--   outdated       whether the namespace has yet to be migrated (lifecycle/migration.lua)
--   writes         whether the call may write
--   work           about how many commands the call has made or buffered, which bounds it (lib/deferred.lua)
--   memo           a cache for any module, which is dropped at the end of the call
local current = {}
db.current = current

local ARGUMENTS_A_COMMAND = 2000 -- `unpack` fails near 8,000
local OF_MANY_KEYS = { DEL = true, EXISTS = true, UNLINK = true }

-- More state of the running call. These are locals for speed, since every command reads them.
local prefix -- a copy of `current.prefix`
local buffers -- key -> the arguments that `db.buffer` has yet to send
local buffered -- key -> the command that those arguments are for
local heads -- key -> the cached answer of `db.first`
local signals -- channel -> true, for the signals to publish at the end of the call
local sequence -- the latest sequence number that was given out
local stored_sequence -- the value of the key `sequence`, which catches up at the end of the call

-- Sends the arguments that are buffered for a key, in as few commands as `unpack` allows.
local function flush(name)
  local buffer, command = buffers[name], buffered[name]
  local size = #buffer
  buffers[name], buffered[name] = nil, nil
  for from = 1, size, ARGUMENTS_A_COMMAND do
    local to = from + ARGUMENTS_A_COMMAND - 1
    local reply = redis.pcall(command, name, unpack(buffer, from, to < size and to or size))
    if type(reply) == 'table' and reply.err then error(tostring(reply.err), 3) end
  end
end

local function flush_all(names)
  for _, name in ipairs(names) do
    if buffers[name] then flush(name) end
    heads[name] = nil
  end
end

-- Runs a command, after any buffered writes to its keys. `name` is its first key. An error names the caller's line.
local function call(command, name, ...)
  current.work = current.work + 1
  if buffers[name] then flush(name) elseif heads[name] then heads[name] = nil end
  if OF_MANY_KEYS[command] and ... then flush_all({ ... }) end
  local reply = redis.pcall(command, name, ...)
  if type(reply) == 'table' and reply.err then error(tostring(reply.err), 2) end
  return reply
end
db.call = call

-- Buffers a write whose reply does not matter, such as SREM of a member, or ZADD of a score and a member, as text.
-- Consecutive writes of one command to one key are sent as a single command, before anything else uses that key.
-- Returns the list of buffered arguments. A loop may append to it directly, until something else uses the key.
local function buffer(command, name, first, second)
  current.work = current.work + 1
  if buffered[name] ~= command then
    if buffers[name] then flush(name) elseif heads[name] then heads[name] = nil end
    buffers[name], buffered[name] = { first, second }, command
  elseif first then
    local arguments = buffers[name]
    local size = #arguments
    arguments[size + 1] = first
    if second then arguments[size + 2] = second end
  end
  return buffers[name]
end
db.buffer = buffer

-- Buffers a write with a whole list of arguments, which becomes the buffer.
function db.buffer_list(command, name, arguments)
  if buffers[name] then flush(name) elseif heads[name] then heads[name] = nil end
  buffers[name], buffered[name] = arguments, command
end

-- Buffers a write of the ids of some records. For ZADD, give the `score` that they all get.
function db.buffer_ids(command, name, list, score)
  local arguments = buffer(command, name)
  local size = #arguments
  for i = 1, #list do
    if score then size = size + 1; arguments[size] = score end
    size = size + 1
    arguments[size] = list[i].id
  end
end

-- Returns the full name of a key. The id comes last and a namespace has no colon, so no id can collide with another
-- key.
local function key(kind, id)
  if id then return prefix .. kind .. ':' .. id end
  return prefix .. kind
end
db.key = key

-- Returns the first member of a sorted set, and its score. The answer is cached until another command uses that key.
function db.first(zset)
  local head = heads[zset]
  if not head then
    head = call('ZRANGE', zset, '0', '0', 'WITHSCORES')
    heads[zset], head[2] = head, head[2] and tonumber(head[2])
  end
  return head[1], head[2]
end

-- Returns the first `count` members of a sorted set whose scores are at most `time`.
function db.due(zset, time, count)
  return call('ZRANGEBYSCORE', zset, '-inf', time, 'LIMIT', 0, count)
end

-- Returns a whole hash as a table.
function db.hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Returns the next sequence number. Tasks are ordered by these numbers, since several can arrive in one millisecond.
function db.next_number()
  if sequence then
    sequence = sequence + 1
  else
    sequence = call('INCR', prefix .. 'sequence')
    stored_sequence = sequence
  end
  return sequence
end

-- Publishes an empty message once the call's writes are done. It only tells subscribers to read the facts again.
function db.signal(topic, id)
  signals[id and prefix .. 'signal:' .. topic .. ':' .. id or prefix .. 'signal:' .. topic] = true
end

-- Returns the command that sends signals. A cluster copies a PUBLISH to every node, but keeps an SPUBLISH in one shard.
function db.publish_command()
  return current.sharded and 'SPUBLISH' or 'PUBLISH'
end

-- Returns a shallow copy of a table.
function db.copy(original)
  local copy = {}
  for name, value in pairs(original) do copy[name] = value end
  return copy
end

-- === Numbers and counters ===

-- Returns `count + change`, with nil for zero, so that a counter at zero is not stored.
function db.plus(count, change)
  local sum = (count or 0) + change
  return sum ~= 0 and sum or nil
end

local SMALL_NUMBERS = {} -- their digits, since formatting a number takes as long as half a command
for number = 0, 1000 do SMALL_NUMBERS[number] = number .. '' end

-- Formats a whole number exactly. Lua's `..` would round it to 14 digits.
local function digits(number)
  return SMALL_NUMBERS[number] or string.format('%d', number)
end
db.digits = digits

-- Adds to a field of a hash at the end of the call. However often a call adds, each hash takes at most two commands.
function db.increment(name, field, amount)
  if amount == 0 then return end
  local sums = current.memo.counters[name] or {}
  current.memo.counters[name], sums[field] = sums, (sums[field] or 0) + amount
end

local function save_counters()
  for name, sums in pairs(current.memo.counters) do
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

-- === Records ===
-- A record is a key that is read into a table once in a call. Code assigns to the table, and the changes are written at
-- the end of the call. A record is a hash, or one JSON object, which is smaller and is quicker if most fields change.

-- The records that this call has read, in order. These lists run in parallel, which saves a table for each record.
local kinds, names = {}, {}
local values = {} -- the table that code changes
local originals = {} -- what was read: a hash's names and values in turn, or JSON
local ids = {}
local count, dropped = 0, {}
local saved -- a JSON record -> its text, once it has been written

local NO_FIELDS = {}
local WORK_A_RECORD = 4 -- reading it, saving it, and indexing it if it is a task

local function read_hash(kind, name)
  local original, fields, spare = redis.call('HGETALL', name), kind.fields, kind.spare
  local value = spare[#spare]
  if value then spare[#spare] = nil else value = {} end
  for i = 1, #original, 2 do
    local field, item = original[i], original[i + 1]
    if fields[field] == 'number' then
      item = item + 0
      original[i + 1] = item
    end
    value[field] = item
  end
  return value, original
end

-- The arguments of HSET and HDEL. Every record reuses these two tables, since new ones would have to grow each time.
local set, unset = {}, {}

-- Writes the fields that have changed. Writing a field that is not declared is an error.
local function write_hash(kind, name, value, original)
  local fields, sets, unsets, now = kind.fields, 0, 0, current.now
  for i = 1, #original, 2 do
    local field = original[i]
    local item = value[field]
    if item == original[i + 1] then
      value[field] = nil
    elseif item == nil then
      unsets = unsets + 1
      unset[unsets] = field
    end
  end
  for field, item in pairs(value) do
    local form = fields[field] or error(name .. ' has no declared field ' .. field)
    if form == 'number' then
      item = item == now and current.now_text or SMALL_NUMBERS[item] or string.format('%d', item)
    end
    sets = sets + 2
    set[sets - 1], set[sets], value[field] = field, item, nil
  end
  if sets > 0 then redis.call('HSET', name, unpack(set, 1, sets)) end
  if unsets > 0 then redis.call('HDEL', name, unpack(unset, 1, unsets)) end
  kind.spare[#kind.spare + 1] = value
end

local function read_json(kind, name)
  local text = (current.outdated and redis.pcall or redis.call)('GET', name)
  if type(text) == 'table' then return (read_hash(kind, name)) end -- an older format stored it as a hash
  return text and cjson.decode(text) or {}, text
end

local function has_fields_of(value, other)
  for field, item in pairs(other) do
    if value[field] ~= item then return false end
  end
  return true
end

-- Writes the record if it has changed. The tests check its fields against the declaration, which would be slow here.
-- The same fields can be encoded in another order, but not to another length.
local function write_json(_, name, value, original)
  if not next(value) then return end
  local text = cjson.encode(value)
  local is_same = original and #text == #original and (text == original or has_fields_of(value, cjson.decode(original)))
  if not is_same then redis.call('SET', name, text) end
  saved[value] = text
end

local HASH = { read = read_hash, write = write_hash }
db.JSON = { read = read_json, write = write_json }

-- Declares a kind of record, whose keys are NAME:ID, and returns its functions `get`, `create` and `drop`. `fields`
-- maps each field's name to 'text', 'number' or 'flag'. A flag is '1' or absent. `form` is db.JSON, or nil for a hash.
-- If you give the kind an `on_load(record)`, that is called for each record that is read or created.
function db.declare_record(name, fields, form)
  local loaded = {} -- id -> the record
  local infix, read = name .. ':', (form or HASH).read
  local kind = {
    fields = fields, loaded = loaded, write = (form or HASH).write,
    spare = {}, -- tables that saving has emptied; reusing one is much quicker than growing a new one
  }

  local function track(id, full_name, value, original)
    loaded[id or ''] = value -- fails on an id such as NaN, before the lists have a record that would break `db.begin`
    value.id, count, current.work = id, count + 1, current.work + WORK_A_RECORD
    kinds[count], ids[count], names[count], values[count], originals[count] = kind, id or '', full_name, value, original
    if kind.on_load then kind.on_load(value) end
    return value
  end

  -- Returns the record. If the key does not exist, the table has only `id`, a field that is never stored.
  function kind.get(id)
    local value = loaded[id or '']
    if value then return value end
    local full_name = id and prefix .. infix .. id or prefix .. name
    return track(id, full_name, read(kind, full_name))
  end

  -- Returns an empty record without reading it, for an id that is known not to be in use.
  function kind.create(id)
    return loaded[id] or track(id, prefix .. infix .. id, {}, NO_FIELDS)
  end

  function kind.drop(id)
    local value = loaded[id or '']
    if value then dropped[value], loaded[id or ''] = true, nil end
    call('UNLINK', key(name, id))
  end

  return kind
end

-- Returns the JSON that `db.save` has stored for a record.
function db.saved(value)
  return saved[value]
end

-- === The start and end of a call ===

-- Forgets the previous call's buffers and records. `current.prefix` must be set first.
function db.begin()
  prefix, buffers, buffered, heads, signals, sequence = current.prefix, {}, {}, {}, {}, nil
  for i = 1, count do
    kinds[i].loaded[ids[i]] = nil
    values[i], originals[i] = false, false
  end
  count, dropped, saved = 0, {}, {}
end

-- Saves the records, sends what is still buffered, and then publishes the signals. No record can be used afterwards.
function db.save()
  for i = 1, count do
    local value, kind = values[i], kinds[i]
    if not dropped[value] then
      value.id = nil
      kind.write(kind, names[i], value, originals[i])
    end
  end
  save_counters()
  for name in pairs(buffers) do flush(name) end
  if sequence and sequence ~= stored_sequence then call('SET', prefix .. 'sequence', sequence) end
  local publish = db.publish_command()
  for channel in pairs(signals) do redis.call(publish, channel, '') end
end

return db
