-- Refusals, and checks of arguments. Any client can call the functions, so the checks are here and not in Python.
-- A refusal is an error that the caller expects, such as NOT_FOUND. Each `check.TYPE(name, value)` refuses a bad value
-- as INVALID, with `name` in the message.

local constants = require('lib.constants')
local db = require('lib.db')

local digits = db.digits

local check = {}

-- Ends the call with the error reply `CODE {"message": ...}`. Redis rolls nothing back, so refuse before writing.
local function refuse(code, message, details)
  details = details or {}
  details.message = message
  error({ refusal = code .. ' ' .. cjson.encode(details) })
end
check.refuse = refuse

function check.is_refusal(failure)
  return type(failure) == 'table' and failure.refusal ~= nil
end

-- Returns at most the first `size` bytes of a text, without cutting a UTF-8 character in two.
function check.clip(text, size)
  if #text <= size then return text end
  return (string.sub(text, 1, size + 1):gsub('[^\128-\191]?[\128-\191]*$', '', 1))
end

-- Returns a user's text in quotes, cut short, for use in a message.
function check.quote(text)
  return '"' .. check.clip(tostring(text), 80) .. '"'
end

local function check_size(bytes)
  if bytes > constants.MAX_SUBMISSION_BYTES then
    refuse('INVALID', 'the request is too large: a prompt is at most 1 MiB; send more as inputs')
  end
end

local UTF8_SEQUENCES = {
  '[\194-\223][\128-\191]',
  '\224[\160-\191][\128-\191]',
  '[\225-\236\238\239][\128-\191][\128-\191]',
  '\237[\128-\159][\128-\191]',
  '\240[\144-\191][\128-\191][\128-\191]',
  '[\241-\243][\128-\191][\128-\191][\128-\191]',
  '\244[\128-\143][\128-\191][\128-\191]',
}

-- Returns the text with an x for each UTF-8 character beyond ASCII. Any byte above 127 that is left is not UTF-8.
local function as_ascii(text)
  for _, sequence in ipairs(UTF8_SEQUENCES) do text = text:gsub(sequence, 'x') end
  return text
end

-- Refuses the arguments of `check.fields` unless they are UTF-8. ASCII takes one anchored match, which is the
-- quickest way through a text.
local function check_utf8(args)
  local bytes = 0
  for at, text in ipairs(args) do
    bytes = bytes + #text
    check_size(bytes)
    local _, ascii = text:find('^[\1-\127]*')
    if ascii < #text and as_ascii(text:sub(ascii + 1)):find('[\128-\255]') then
      local name = at > 1 and at % 2 == 1 and check.quote(args[at - 1]) or 'every field'
      refuse('INVALID', name .. ' must be UTF-8 text')
    end
  end
end

-- Decodes a JSON object, and drops its fields that are null.
function check.object(text)
  if type(text) == 'string' then check_size(#text) end
  local ok, value = pcall(cjson.decode, text)
  if not ok or type(value) ~= 'table' or value[1] ~= nil then
    refuse('INVALID', 'the argument must be a JSON object')
  end
  for field, item in pairs(value) do
    if item == cjson.null then value[field] = nil end
  end
  return value
end

-- Decodes the arguments of a call: a JSON object, and then more fields as pairs of a name and a text. A pair with the
-- name NAME[] adds its text to the list NAME. A worker's list does not count towards the limit on size: it carries
-- a conversation's entries, with their images and PDFs, which the worker bounds.
function check.fields(args)
  if db.current.from_outside then check_utf8(args) end -- the Python client sends nothing else
  local fields, bytes = check.object(args[1]), #args[1]
  if #args % 2 == 0 then refuse('INVALID', 'after the JSON object, give pairs of a field name and its text') end
  for at = 2, #args, 2 do
    local name, text = args[at], args[at + 1]
    local list = name:match('^(.*)%[%]$')
    if list then
      if type(fields[list]) ~= 'table' then fields[list] = {} end
      table.insert(fields[list], text)
    else
      fields[name] = text
    end
    if not list or db.current.from_outside then bytes = bytes + #text end
  end
  check_size(bytes)
  return fields
end

function check.text(name, value, max_bytes, advice)
  if type(value) ~= 'string' then refuse('INVALID', name .. (value == nil and ' is required' or ' must be text')) end
  if #value > max_bytes then
    refuse('INVALID', name .. ' has ' .. #value .. ' bytes, and the limit is ' .. max_bytes .. (advice or ''))
  end
end

-- Checks an id or a name. It must be valid UTF-8, so that a worker sends it back as the same bytes.
function check.id(name, value)
  if type(value) == 'string' and #value <= constants.MAX_ID_CHARS and value:find('^[\32-\126]+$') then return end
  check.text(name, value, math.huge)
  local plain = #value <= 4 * constants.MAX_ID_CHARS and as_ascii(value) or value
  if #plain == 0 or #plain > constants.MAX_ID_CHARS or plain:find('[^\32-\126]') then
    refuse('INVALID', name .. ' must be 1 to ' .. constants.MAX_ID_CHARS
      .. ' characters of UTF-8, with no control character')
  end
end

function check.boolean(name, value)
  if type(value) ~= 'boolean' then refuse('INVALID', name .. ' must be true or false') end
end

function check.integer(name, value, low, high)
  if type(value) ~= 'number' or value ~= math.floor(value) or value < low or value > high then
    refuse('INVALID', name .. ' must be a whole number from ' .. digits(low) .. ' to ' .. digits(high))
  end
end

function check.list(name, value, most)
  if type(value) ~= 'table' or (next(value) ~= nil and value[1] == nil) or #value > most then
    refuse('INVALID', name .. ' must be a list of at most ' .. most)
  end
end

-- Lets a caller check a target before it changes it, and still be sure that nobody came in between. `fields` lists the
-- values that matter. Returns nil if they are at the revision `over`. Otherwise it returns {revision, target}: the
-- function then replies with that and changes nothing, and the caller checks `target` and calls again.
function check.stale(over, target, fields)
  local revision = cjson.encode(fields)
  return over ~= revision and { revision = revision, target = target } or nil
end

return check
