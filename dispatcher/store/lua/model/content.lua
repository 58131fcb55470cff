-- The large data of a task: its inputs, its output and its transcript.
--
-- Inputs are blobs, stored once under the digest of their content.
--   blob:DIGEST         the content. Clients write this key themselves, since Lua would copy megabytes
--   blob-refs           digest -> how many tasks and other blobs need that blob
--   blob-needs:DIGEST   the blobs that this blob points to
--   blobs               digest -> when the blob is deleted, if nothing needs it by then
--   staged, stagings    TENANT<tab>REQUEST<tab>TASK<tab>DIGEST for each blob that was staged for an owner, which counts
--                       as one reference. `staged` is ordered by that text, and `stagings` by when it expires
--
-- An output is a list of chunks of PAGE_CHARS characters, so that any page costs the same to read.
--   result:TASK   the result
--   raw:TASK      the whole output, if the result is a fence inside it
--   sidecars      the names of the sidecar files that belong to stored tasks
--
-- A transcript is made of marks, which only Python decodes.
--   record:TASK   a list of batches of marks, each batch as JSON. A task with no marks has no such key

local check = require('lib.check')
local constants = require('lib.constants')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local mail = require('model.mail')
local tasks = require('model.tasks')

local current, call, key, signal = db.current, db.call, db.key, db.signal
local refuse, quote = check.refuse, check.quote
local define, define_json, NEW, ACCEPTED, READ = entry.define, entry.define_json, entry.NEW, entry.ACCEPTED, entry.READ
local with_texts = entry.with_texts

local content = {}

-- === Inputs ===

local function check_digest(digest)
  if type(digest) ~= 'string' or #digest ~= 64 or digest:find('[^0-9a-f]') then
    refuse('INVALID', 'an input is {name, digest}, where digest is the SHA-256 of something staged')
  end
end

function content.check_inputs(name, inputs)
  check.list(name, inputs, constants.MAX_INPUTS)
  for _, input in ipairs(inputs) do
    check_digest(type(input) == 'table' and input.digest)
    check.text("an input's name", input.name, 4096)
  end
end

-- Refuses with MISSING_INPUTS unless Redis has the content of every input.
function content.need_inputs(inputs)
  local missing = {}
  for _, input in ipairs(inputs) do
    if call('EXISTS', key('blob', input.digest)) == 0 then missing[#missing + 1] = input.digest end
  end
  if missing[1] then
    refuse('MISSING_INPUTS', #missing .. ' inputs are unknown or expired: stage them again', { digests = missing })
  end
end

local function ref(digest)
  call('HINCRBY', key('blob-refs'), digest, 1)
  db.buffer('ZREM', key('blobs'), digest)
end

local function unref(digest)
  if call('HINCRBY', key('blob-refs'), digest, -1) > 0 then return end
  call('HDEL', key('blob-refs'), digest)
  call('ZADD', key('blobs'), 'GT', current.now, digest)
end

function content.attach_inputs(task, inputs)
  if not inputs[1] then return end
  for _, input in ipairs(inputs) do ref(input.digest) end
  tasks.set_payload(task, 'inputs', cjson.encode(inputs))
end

function content.detach_inputs(task)
  for _, input in ipairs(cjson.decode(tasks.payload(task, 'inputs') or '[]')) do unref(input.digest) end
end

-- Lets a task's inputs be deleted as soon as nothing needs them, even if they were staged only just now.
function content.expire_inputs(task)
  for _, input in ipairs(cjson.decode(tasks.payload(task, 'inputs') or '[]')) do
    db.buffer('ZADD', key('blobs'), current.now_text, input.digest)
  end
end

local STAGINGS_A_STEP = 20

local function staging_of(tenant, request, task_id, digest)
  return table.concat({ tenant or '', request or '', task_id or '', digest }, '\t')
end

local function end_stagings(list)
  for _, staging in ipairs(list) do
    db.buffer('ZREM', key('staged'), staging)
    db.buffer('ZREM', key('stagings'), staging)
    unref(staging:sub(-64))
  end
  return list[1] ~= nil
end

-- Lets go of some inputs that were staged for a tenant, one of its requests, or one task of that. Returns whether there
-- may be more.
function content.unstage(tenant, request, task_id)
  local owner = table.concat({ tenant or '', request, task_id }, '\t')
  local from, to = '[' .. owner .. '\t', '(' .. owner .. '\n'
  return end_stagings(call('ZRANGEBYLEX', key('staged'), from, to, 'LIMIT', 0, STAGINGS_A_STEP))
end

-- Lets go of a task's inputs, where they were staged for its tenant as a whole.
function content.unstage_inputs(task)
  for _, input in ipairs(cjson.decode(task.tenant and tasks.payload(task, 'inputs') or '[]')) do
    local staging = staging_of(task.tenant, nil, nil, input.digest)
    if call('ZSCORE', key('staged'), staging) then end_stagings({ staging }) end
  end
end

-- Deletes some blobs that nothing needs, and returns whether there may be more.
function content.sweep_blobs()
  while end_stagings(db.due(key('stagings'), current.now, STAGINGS_A_STEP)) do
    if deferred.over_limit() then return true end
  end
  while not deferred.over_limit() do
    local digest = db.due(key('blobs'), current.now, 1)[1]
    if not digest then return false end
    local unused = call('HEXISTS', key('blob-refs'), digest) == 0
    if unused then call('UNLINK', key('blob', digest)) end
    local needed = unused and call('SPOP', key('blob-needs', digest))
    if needed then unref(needed) else call('ZREM', key('blobs'), digest) end
  end
  return true
end

-- Announces a blob, and keeps it for a while together with the blobs in `needs`, which it points to. The client then
-- writes the content, if Redis lacks it. It is erased with the `tenant`, `request` or `task` that is given.
--   in:      {digest, needs, tenant?, request?, task?}
--   reply:   whether Redis has the content
--   refuses: MISSING_INPUTS
define_json('stage', NEW, function(a)
  local digest, needs = a.digest, a.needs
  check_digest(digest)
  check.list('needs', needs, constants.MAX_INPUTS)
  if a.tenant ~= nil then check.id('tenant', a.tenant) end
  local inputs = {}
  for i, needed in ipairs(needs) do inputs[i] = { digest = needed } end
  content.need_inputs(inputs)
  for _, needed in ipairs(needs) do
    if call('SADD', key('blob-needs', digest), needed) == 1 then ref(needed) end
  end
  local kept_ms = math.min(current.config.orphanRetentionMs, current.config.unreadRetentionMs)
  if a.tenant or a.request then
    local staging = staging_of(a.tenant, a.request, a.task, digest)
    if call('ZADD', key('staged'), 0, staging) == 1 then call('HINCRBY', key('blob-refs'), digest, 1) end
    call('ZADD', key('stagings'), current.now + kept_ms, staging)
    if a.task and tasks.get(a.task) then tasks.get(a.task).has_staged = '1' end
  else
    call('ZADD', key('blobs'), 'GT', current.now + kept_ms, digest)
  end
  return call('EXISTS', key('blob', digest)) == 1
end)

-- Lists the blobs that a blob points to.
--   in:      digest
--   reply:   the digests that it was staged as pointing to
--   refuses: nothing
define('staged_needs', READ, function(digest)
  return call('SMEMBERS', key('blob-needs', digest))
end)

-- === Output ===

local PAGE_CHARS = constants.PAGE_CHARS

function content.delete_output(task)
  call('UNLINK', key('result', task.id), key('raw', task.id))
end

-- Returns whether every chunk of an uploaded output is there. A failover can lose chunks that were acknowledged.
function content.output_is_whole(task, outcome)
  if not outcome.uploaded then return true end
  local function has(list, chars) return call('LLEN', key(list, task.id)) == math.ceil((chars or 0) / PAGE_CHARS) end
  return has('result', outcome.chars) and has('raw', outcome.raw_chars)
end

-- Stores a task's output. A short output comes inside the outcome, and a long one has been uploaded already.
function content.store_output(task, outcome)
  if not outcome.uploaded then
    if task.uploading then content.delete_output(task) end
    if outcome.result then call('RPUSH', key('result', task.id), outcome.result) end
    if outcome.raw then call('RPUSH', key('raw', task.id), outcome.raw) end
  end
  task.chars = outcome.chars
  if task.uploading or outcome.raw_chars then task.uploading, task.raw_chars = nil, outcome.raw_chars end
  if outcome.file then
    task.file, task.stamp = outcome.file, outcome.stamp
    call('SADD', key('sidecars'), task.file:match('[^/]*$'))
  end
end

-- Returns the chunks that contain `count` characters from `offset`, which counts from the end if it is negative. `skip`
-- in the answer is how many characters of the first chunk come before that offset.
local function read_output(task, raw, offset, count)
  raw = raw and task.raw_chars
  local total = raw or task.chars or 0
  offset = offset < 0 and math.max(total + offset, 0) or math.min(offset, total)
  local from, to = math.floor(offset / PAGE_CHARS), math.floor((math.min(offset + count, total) - 1) / PAGE_CHARS)
  local chunks = offset < total and call('LRANGE', key(raw and 'raw' or 'result', task.id), from, to) or {}
  return { chunks = chunks, skip = offset - from * PAGE_CHARS, offset = offset, total = total }
end

-- Appends chunks of a long output, from chunk number `start` on.
--   in:      id, token, list ("result" or "raw"), start, chunk...
--   reply:   true
--   refuses: CLAIM_LOST
define('upload', ACCEPTED, function(id, token, list, start, ...)
  tasks.need_claim(id, token, true).uploading = '1'
  local name = key(list == 'raw' and 'raw' or 'result', id)
  -- If the list is longer than `start`, this call is a resend, and its chunks are there already.
  if call('LLEN', name) == tonumber(start) then call('RPUSH', name, ...) end
end)

local function ended_task(id)
  local task = tasks.need(id)
  if tasks.live(task) then refuse('STILL_RUNNING', 'Task still running: ' .. quote(id) .. ' is ' .. task.state) end
  return task
end

-- Reads a part of an output for the Python client. Unless it only `peek`s, the result then counts as read. A `typed`
-- reader is told whether the payload has the result's exact form.
--   in:      {id, offset, count, raw, peek, typed?}
--   reply:   {texts, skip, offset, total, had_fence, file?, stamp?, has_exact?}, where `texts` are the chunks
--   refuses: NOT_FOUND, STILL_RUNNING
define_json('read', ACCEPTED, function(a)
  local task = ended_task(a.id)
  if not a.peek then
    tasks.mark_read(task)
    if task.lane then mail.withdraw_notices(task) end -- its caller needs no notice
  end
  local page = read_output(task, a.raw, a.offset, a.count)
  page.had_fence, page.file, page.stamp = task.raw_chars ~= nil, task.file, task.stamp
  page.has_exact = a.typed and task.has_exact ~= nil
  local chunks = page.chunks
  page.chunks = nil
  return with_texts(page, chunks)
end)

-- Reads a result for other clients, such as redis-cli: from character `offset` to the end of that chunk.
--   in:      id, offset?
--   reply:   {id, state, text, total_chars, had_fence, next_offset, error?}
--   refuses: NOT_FOUND, STILL_RUNNING
define('output', READ, function(id, offset)
  local task = ended_task(id)
  offset = offset and (tonumber(offset) or -1) or 0
  check.integer('offset', offset, 0, 1e13)
  local page = read_output(task, false, offset, 1)
  local text, start = page.chunks[1] or '', 1
  for _ = 1, page.skip do start = text:find('[^\128-\191]', start + 1) or #text + 1 end
  local next_offset = page.offset - page.skip + PAGE_CHARS
  return {
    id = id, state = task.state, text = text:sub(start), total_chars = page.total, had_fence = task.raw_chars ~= nil,
    next_offset = next_offset < page.total and next_offset or cjson.null,
    error = task.error_code and { code = task.error_code, message = task.error_message },
  }
end)

-- Picks out the sidecar files that belong to no stored task.
--   in:      {names}
--   reply:   some of the names
--   refuses: nothing
define_json('orphans', READ, function(a)
  local orphans = {}
  for _, name in ipairs(a.names) do
    local owned = call('SISMEMBER', key('sidecars'), name) + call('EXISTS', key('task', (name:gsub('%.txt$', ''))))
    if owned == 0 then orphans[#orphans + 1] = name end
  end
  return orphans
end)

-- === Transcripts ===

local BATCHES_A_RANGE, RANGES_A_READ, BYTES_A_READ = 8, 64, 262144

-- Appends a batch of marks to each of several tasks' transcripts. A batch that is resent, or whose claim is lost, is
-- dropped.
--   in:      (id, token, the batch's number in its attempt, batch)...
--   reply:   the ids of those tasks that someone follows
--   refuses: nothing
define('record', ACCEPTED, function(...)
  local args, followed = { ... }, {}
  for i = 1, #args, 4 do
    local task, token, number = tasks.get(args[i]), args[i + 1], tonumber(args[i + 2])
    if task and task.token == token then
      -- Store a digest of the token: callers see the task's fields, and the token itself would let them write for the
      -- task.
      local writer = redis.sha1hex(token):sub(1, 8)
      if task.record_writer ~= writer or number > task.record_batch then
        task.record_writer, task.record_batch = writer, number
        call('RPUSH', key('record', task.id), args[i + 3])
      end
      if task.followed then
        followed[#followed + 1] = task.id
        signal('task', task.id)
      end
    end
  end
  return followed
end)

-- Reads some batches of a transcript, from batch `start` on. With `follow`, the task's worker sends each new mark
-- without delay from then on.
--   in:      id, start, follow?
--   reply:   {texts, more}, where `texts` are the batches
--   refuses: NOT_FOUND
define('read_record', ACCEPTED, function(id, start, follow)
  local task, batches, size = tasks.need(id), {}, 0
  if follow and tasks.live(task) then task.followed = '1' end
  for _ = 1, RANGES_A_READ do
    local from = tonumber(start) + #batches
    local range = call('LRANGE', key('record', id), from, from + BATCHES_A_RANGE - 1)
    for _, batch in ipairs(range) do batches[#batches + 1], size = batch, size + #batch end
    if #range < BATCHES_A_RANGE then return with_texts({ more = false }, batches) end
    if size > BYTES_A_READ then break end
  end
  return with_texts({ more = true }, batches)
end)

return content
