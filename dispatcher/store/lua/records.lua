-- A record is a hash, read once a call into a table. Code assigns to the table; the changes are written at the end.

local NUMBERS

local function number_fields()
  NUMBERS = {}
  for field in ([[
    active_at attempts blockers call calls cancelled_upto chars cost created_at depth done ended_at expires_at
    failed gap_ms inbox_read input_tokens item joined live mail_read next_at open order output_tokens paused_until
    pins priority progress_at raw_chars read_at refs reports run sampled_at seq sessions stage started_at supervised_at
    timeout_ms total ttl_ms limit_sessions
  ]]):gmatch('%S+') do NUMBERS[field] = true end
  for _, prefix in ipairs({ 'reserved_', 'limit_', 'spent_at_', 'reported_' }) do
    for _, amount in ipairs({ 'input_tokens', 'output_tokens', 'cost' }) do NUMBERS[prefix .. amount] = true end
  end
  return NUMBERS
end

-- A hash that does not exist is an empty table. The field `id` is never stored.
function records.get(kind, id)
  local name = key(kind, id)
  local entry = memo.records[name]
  if not entry then
    local flat, numbers = call('HGETALL', name), NUMBERS or number_fields()
    local value, stored = { id = id }, { id = id }
    for i = 1, #flat, 2 do
      local field, text = flat[i], flat[i + 1]
      if numbers[field] then text = tonumber(text) end
      value[field], stored[field] = text, text
    end
    entry = { value = value, stored = stored }
    memo.records[name] = entry
  end
  return entry.value
end

function records.drop(kind, id)
  memo.records[key(kind, id)] = nil
  call('UNLINK', key(kind, id))
end

function records.save()
  for name, entry in pairs(memo.records) do
    local value, stored, set, unset = entry.value, entry.stored, {}, {}
    for field, item in pairs(value) do
      if item ~= stored[field] then
        set[#set + 1] = field
        set[#set + 1] = type(item) == 'number' and digits(item) or item
      end
    end
    for field in pairs(stored) do
      if value[field] == nil then unset[#unset + 1] = field end
    end
    if #set > 0 then call('HSET', name, unpack(set)) end
    if #unset > 0 then call('HDEL', name, unpack(unset)) end
  end
end
