-- The settings in force. Python validates and merges them; each field of the config hash is JSON.

-- Decoded once a revision, not once a call. A revision is random, so a flushed or replaced server cannot match it.
local decoded = {}

local function decode_config(revision)
  local fields = { revision = revision }
  for field, text in pairs(hash(key('config'))) do
    if field ~= 'revision' and field ~= 'published' and text ~= 'null' then fields[field] = cjson.decode(text) end
  end
  return fields
end

function settings.load(works_unconfigured)
  local stored = call('HMGET', key('config'), 'revision', 'format', 'clockOffsetMs')
  local time = call('TIME')
  -- Tests set the offset to move the store's clock.
  now = time[1] * 1000 + math.floor(time[2] / 1000) + (tonumber(stored[3]) or 0)
  if (tonumber(stored[2]) or 0) > FORMAT then
    refuse('CONFIG', 'namespace ' .. ns .. ' is stored in format ' .. stored[2] .. ', and this version reads format '
      .. FORMAT .. ': upgrade dispatcher')
  end
  if stored[1] then
    if not decoded[ns] or decoded[ns].revision ~= stored[1] then decoded[ns] = decode_config(stored[1]) end
    config = decoded[ns]
  elseif not works_unconfigured then
    refuse('UNPUBLISHED', 'namespace ' .. ns .. ' has no settings yet: start a worker or run `dispatcher config apply`')
  end
end

function settings.limits(model)
  return config.pools[model] or config.pools['*']
end

local UNROUTED = {
  ['@planner'] = 'the role has no model, so it cannot plan: give it one, or pass --model',
  ['@delegate'] = 'an unnamed subagent needs the settings workerProvider and workerModel',
}

-- The {id, model, kind} that a subagent's name stands for.
function settings.route(name)
  check.id('subagent', name)
  local route = config.routes[name] or config.routes[(name:lower():gsub('%s+', '-'))]
  if route and route.ambiguous then
    refuse('INVALID', 'subagent ' .. quote(name) .. ' is ambiguous: say ' .. table.concat(route.ambiguous, ' or '))
  end
  if route then return route end
  if UNROUTED[name] then refuse('CONFIG', UNROUTED[name]) end
  local known = {}
  for alias, other in pairs(config.routes) do
    if alias == other.id and not UNROUTED[alias] then known[#known + 1] = alias end
  end
  table.sort(known)
  refuse('INVALID', 'unknown subagent ' .. quote(name) .. '; the role has: ' .. clip(table.concat(known, ', '), 500))
end

define('settings', READ, function(unless)
  if not config or config.revision == unless then return false end
  local stored = call('HMGET', key('config'), 'revision', 'published', 'live')
  return { revision = stored[1], published = stored[2], live = stored[3] }
end, true)

-- Replaces the settings, if they are still at revision `over`. A starting `worker` takes its lease in the same step,
-- and may replace them only if it is alone. Replies "done", "stale" or "not_alone".
define_json('configure', ACCEPTED, function(a)
  local revision = config and config.revision
  if a.fields and revision == a.revision then return 'done' end
  if revision ~= a.over then return 'stale' end
  if a.fields then
    if a.worker and config and leases.alive() > (leases.holds(a.worker) and 1 or 0) then return 'not_alone' end
    for field, text in pairs(a.fields) do call('HSET', key('config'), field, text) end
    call('HSET', key('config'), 'revision', a.revision, 'format', FORMAT)
    settings.load()
    for _, model in ipairs(call('SMEMBERS', key('models'))) do chores.defer('promote', model) end
    chores.defer('fill_teams', '0')
    signal('fleet')
  end
  if a.worker then leases.renew(a.worker) end
  return 'done'
end, true)
