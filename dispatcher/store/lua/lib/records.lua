-- A record is a hash, read into a table once in a call. Code assigns to the table, and the changes are written at the
-- end of the call. Each kind of record declares its fields, and writing any other field is an error.

local current = require('lib.current')
local db = require('lib.db')
local values = require('lib.values')

local call, key = db.call, db.key
local digits = values.digits

local records = {}

-- The records that this call has read, in that order: {kind, id, name, value, flat}. `flat` is the hash as it was
-- read: names and values in turn. A record that was dropped has none.
local entries = {}

-- Tables with room for 8 and for 32 fields. Growing one to that size takes Lua longer than reading the hash.
-- luacheck: push ignore 314
local function small(id)
  return { id = id, _ = nil, _ = nil, _ = nil, _ = nil }
end

local function large(id)
  return {
    id = id, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil,
    _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil, _ = nil,
  }
end
-- luacheck: pop

local function load(kind, id)
  local name, fields = key(kind.name, id), kind.fields
  local flat = call('HGETALL', name)
  local value = flat[15] and large(id) or flat[1] and small(id) or { id = id }
  for i = 1, #flat, 2 do
    local field, item = flat[i], flat[i + 1]
    if fields[field] == 'number' then
      item = item + 0
      flat[i + 1] = item
    end
    value[field] = item
  end
  return { kind = kind, id = id or '', name = name, value = value, flat = flat }
end

-- One table serves for all records, since making and collecting one for each would be much of a call's work.
local stored, stored_from = {}, {}

-- The record as it was read. It is valid until this is next called.
local function as_stored(entry)
  for i = 1, #stored_from, 2 do stored[stored_from[i]] = nil end
  local flat = entry.flat
  stored_from, stored.id = flat, entry.value.id
  for i = 1, #flat, 2 do stored[flat[i]] = flat[i + 1] end
  return stored
end

-- `fields` maps each name to 'text', 'number' or 'flag'. A flag is '1' or absent. Returns the kind's functions.
-- If the kind is given an `on_change(before, after)`, that is called for each record that is saved or dropped.
function records.declare(name, fields)
  local loaded = {} -- id -> its entry
  local kind = { name = name, fields = fields, loaded = loaded }

  -- A hash that does not exist is an empty table. The field `id` is never stored.
  function kind.get(id)
    local entry = loaded[id or '']
    if entry then return entry.value end
    entry = load(kind, id)
    loaded[entry.id] = entry -- first, so that `begin` never meets an id that cannot be a table's key
    entries[#entries + 1] = entry
    return entry.value
  end

  -- Assigns a number to one field, without reading the record if this call has no other need of it.
  function kind.set(id, field, number)
    if loaded[id] then loaded[id].value[field] = number else db.gather('HSET', key(name, id), field, digits(number)) end
  end

  function kind.drop(id)
    local entry = loaded[id or '']
    if entry then
      if kind.on_change then kind.on_change(as_stored(entry), {}) end
      entry.flat, loaded[id or ''] = nil, nil
    end
    call('UNLINK', key(name, id))
  end

  return kind
end

-- A copy of a record, which is not saved.
function records.copy(value)
  local copy = large(value.id)
  for field, item in pairs(value) do copy[field] = item end
  return copy
end

-- Forgets what the last call read.
function records.begin()
  for at = 1, #entries do
    local entry = entries[at]
    entry.kind.loaded[entry.id] = nil
  end
  entries = {}
end

-- They are used again for each record, since new tables would have to grow each time.
local set, unset = {}, {}

local function save(entry)
  local kind, value, flat, before, sets, unsets = entry.kind, entry.value, entry.flat, as_stored(entry), 0, 0
  local fields = kind.fields
  for field, item in pairs(value) do
    if item ~= before[field] then
      local form = fields[field] or error(entry.name .. ' has no declared field ' .. field)
      if form == 'number' then item = item == current.now and current.now_text or string.format('%d', item) end
      sets = sets + 2
      set[sets - 1] = field
      set[sets] = item
    end
  end
  for i = 1, #flat, 2 do
    if not value[flat[i]] then
      unsets = unsets + 1
      unset[unsets] = flat[i]
    end
  end
  if sets > 0 then call('HSET', entry.name, unpack(set, 1, sets)) end
  if unsets > 0 then call('HDEL', entry.name, unpack(unset, 1, unsets)) end
  if kind.on_change and sets + unsets > 0 then kind.on_change(before, value) end
end

function records.save()
  for at = 1, #entries do
    if entries[at].flat then save(entries[at]) end
  end
end

return records
