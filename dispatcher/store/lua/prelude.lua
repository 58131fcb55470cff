-- What every other file uses. The files are joined into one chunk, this one first (see library.py).

-- One table a file, declared here so that files can call each other in any order.
local blobs, budgets, check, chores, exits, gates, jobs, leases, mail = {}, {}, {}, {}, {}, {}, {}, {}, {}
local notices, outputs, pools, rates, records, retention, sessions = {}, {}, {}, {}, {}, {}, {}
local settings, tasks, teams, telemetry, trees = {}, {}, {}, {}, {}

-- The state of the current call. `memo` holds whatever a file wants to work out only once a call.
local ns, now, config, memo
local commands = 0

local function call(...)
  commands = commands + 1
  return redis.call(...)
end

-- The id comes last and a namespace holds no colon, so no id can collide with another key.
local function key(kind, id)
  if id then return ns .. ':' .. kind .. ':' .. id end
  return ns .. ':' .. kind
end

local function first(zset)
  local head = call('ZRANGE', zset, 0, 0, 'WITHSCORES')
  return head[1], head[2]
end

local function due(zset, time, count)
  return call('ZRANGEBYSCORE', zset, '-inf', time, 'LIMIT', 0, count)
end

local function hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- Adds to a counter that is absent at zero.
local function plus(count, change)
  local sum = (count or 0) + change
  return sum ~= 0 and sum or nil
end

-- `..` would keep 14 digits.
local function digits(number)
  return string.format('%.0f', number)
end

-- The first `size` bytes, less a character that would be cut in two.
local function clip(text, size)
  if #text <= size then return text end
  return (string.sub(text, 1, size + 1):gsub('[^\128-\191]?[\128-\191]*$', '', 1))
end

local function quote(text)
  return '"' .. clip(tostring(text), 80) .. '"'
end

-- Ends the call with the error reply `CODE {"message": ...}`. Redis rolls nothing back, so refuse before writing.
local function refuse(code, message, details)
  details = details or {}
  details.message = message
  error({ refusal = code .. ' ' .. cjson.encode(details) })
end

-- Sequence numbers order tasks, since milliseconds tie.
local function next_number()
  memo.number = (memo.number or tonumber(call('GET', key('sequence'))) or 0) + 1
  return memo.number
end

-- A signal is only a hint to read again, sent once the call's writes are done.
local function signal(topic, id)
  memo.signals[key('signal:' .. topic, id)] = true
end

local function commit()
  chores.run()
  chores.save()
  jobs.wake_workers()
  records.save()
  telemetry.save()
  if memo.number then call('SET', key('sequence'), memo.number) end
  for channel in pairs(memo.signals) do call('PUBLISH', channel, '') end
end

-- NEW work is refused by a full server, ACCEPTED work goes on there, and READ works with FCALL_RO.
local NEW, ACCEPTED, READ = {}, { 'allow-oom' }, { 'no-writes' }

-- Registers `dispatch_NAME`. Its one key is the namespace, and it replies with the JSON of what `body` returns.
local function define(name, flags, body, works_unconfigured)
  local function run(keys, args)
    ns = check.namespace(keys)
    if flags ~= READ then check.permissions() end
    settings.load(works_unconfigured)
    return body(unpack(args))
  end
  redis.register_function({
    function_name = 'dispatch_' .. name,
    flags = flags,
    callback = function(keys, args)
      ns, config, commands = nil, nil, 0
      memo = { signals = {}, records = {}, counts = {}, pools = {}, touched = {}, chores = {}, deferred = {} }
      local ok, reply = pcall(run, keys, args)
      if not ok and not (type(reply) == 'table' and reply.refusal) then error(reply, 0) end
      if config and flags ~= READ then commit() end
      memo = nil
      if not ok then return { err = reply.refusal } end
      return cjson.encode(reply == nil and true or reply)
    end,
  })
end

redis.register_function({ function_name = 'dispatch_version', flags = READ, callback = function() return VERSION end })

-- `define`, for a function whose one argument is a JSON object.
local function define_json(name, flags, body, works_unconfigured)
  define(name, flags, function(text) return body(check.object(text)) end, works_unconfigured)
end
