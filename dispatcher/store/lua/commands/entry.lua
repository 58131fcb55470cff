-- Registers the functions that clients call, and frames each call: load the settings, run, save what changed.
--
-- Each entry point states its contract: `in` (its arguments; braces mean one JSON object), `reply` and `refuses`.
-- Any of them can also refuse with INVALID (a bad argument), CONFIG, UNPUBLISHED or OUTDATED. Another client's call can
-- get TRYAGAIN while a cluster moves the namespace.
--
-- cjson takes tens of milliseconds for a mebibyte, so text that can be long travels beside the JSON: inward as further
-- arguments (`check.fields`), and outward as a reply's `texts` (`entry.with_texts`).

local check = require('lib.check')
local constants = require('lib.constants')
local counters = require('lib.counters')
local current = require('lib.current')
local db = require('lib.db')
local deferred = require('lib.deferred')
local errors = require('lib.errors')
local records = require('lib.records')
local telemetry = require('lib.telemetry')
local index = require('model.index')
local settings = require('model.settings')
local jobs = require('scheduling.jobs')
local queues = require('scheduling.queues')

local refuse = errors.refuse

local entry = {}

-- They register the deferred steps, which any call may have to run.
require('lifecycle.promotion')
require('lifecycle.seating')
require('lifecycle.stopping')

-- A full server refuses NEW work and lets ACCEPTED work go on. READ works with FCALL_RO.
entry.NEW, entry.ACCEPTED, entry.READ = {}, { 'allow-oom' }, { 'no-writes' }

-- The functions that docs/redis.md offers to any client. The others serve only this package, of this release.
local PUBLIC = { submit = true, get = true, output = true, cancel = true, status = true }
-- The functions that work on a namespace of an older format.
local MIGRATING = { settings = true, migrate = true }

local function check_release(name, format)
  if format == constants.FORMAT or (not format and PUBLIC[name]) then return end
  refuse('CONFIG', 'this Redis server has been upgraded to a newer release of dispatcher (stored format '
    .. constants.FORMAT .. '): stop this process, and upgrade it')
end

local function commit()
  if not current.outdated then deferred.run() end
  deferred.save()
  jobs.wake_workers()
  queues.save()
  records.save()
  index.save()
  telemetry.save()
  counters.save()
  db.save()
end

local TEXTS = {} -- a key that no other reply can have

-- A reply that is sent as [the JSON of `fields`, `texts`].
function entry.with_texts(fields, texts)
  return { fields = fields, [TEXTS] = texts }
end

local function encode(reply)
  if type(reply) == 'table' and reply[TEXTS] then return { cjson.encode(reply.fields), reply[TEXTS] } end
  return cjson.encode(reply == nil and true or reply)
end

local function register(name, flags, body, works_unconfigured)
  local function run(keys, args)
    local namespace, given, format = check.namespace(keys)
    current.ns, current.prefix, current.sharded = namespace, given .. ':', given ~= namespace
    current.from_outside = not format
    db.begin()
    records.begin()
    check_release(name, format)
    if not format then check.all_keys_here() end -- this package waits until a move is over
    if flags ~= entry.READ then check.permissions() end
    settings.load(works_unconfigured)
    if current.outdated and not MIGRATING[name] then
      refuse('OUTDATED', 'namespace ' .. namespace .. ' is stored in an older format: start a worker, or run '
        .. '`dispatcher status`, to migrate it')
    end
    return body(args)
  end

  local function callback(keys, args)
    current.ns, current.config, current.outdated, current.commands = nil, nil, nil, 0
    current.memo = { counts = {}, pools = {}, accounts = {}, touched = {}, deferred = {}, is_deferred = {} }
    local ok, reply = pcall(run, keys, args)
    if (ok or errors.is_refusal(reply)) and current.config and flags ~= entry.READ then
      local saved, failure = pcall(commit)
      if not saved then ok, reply = false, failure end
    end
    current.memo = nil
    if ok then return encode(reply) end
    return { err = errors.is_refusal(reply) and reply.refusal or errors.locate(reply) }
  end

  redis.register_function({ function_name = 'dispatch_' .. name, flags = flags, callback = callback })
end

-- Registers `dispatch_NAME`. Its one key is the namespace, and it replies with the JSON of what `body` returns.
function entry.define(name, flags, body, works_unconfigured)
  register(name, flags, function(args) return body(unpack(args)) end, works_unconfigured)
end

-- `define`, for a function that takes a JSON object.
function entry.define_json(name, flags, body, works_unconfigured)
  register(name, flags, function(args) return body(check.fields(args)) end, works_unconfigured)
end

-- Takes no key and no argument, and replies with the library's version.
redis.register_function({
  function_name = 'dispatch_version', flags = entry.READ, callback = function() return constants.VERSION end,
})

return entry
