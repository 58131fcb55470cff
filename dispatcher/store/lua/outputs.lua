-- Results, as lists of chunks of PAGE_CHARS characters, so that any page costs the same to read.
--   result:TASK   the result;  raw:TASK   the whole output, when the result is a fence inside it

function outputs.delete(task)
  call('UNLINK', key('result', task.id), key('raw', task.id))
end

-- A failover can lose part of an upload that was acknowledged.
function outputs.whole(task, outcome)
  local function has(list, chars) return call('LLEN', key(list, task.id)) == math.ceil((chars or 0) / PAGE_CHARS) end
  return not outcome.uploaded or (has('result', outcome.chars) and has('raw', outcome.raw_chars))
end

-- A short output comes with the outcome; a long one has been uploaded.
function outputs.store(task, outcome)
  if not outcome.uploaded then
    if task.uploading then outputs.delete(task) end
    if outcome.result then call('RPUSH', key('result', task.id), outcome.result) end
    if outcome.raw then call('RPUSH', key('raw', task.id), outcome.raw) end
  end
  task.chars, task.raw_chars, task.uploading = outcome.chars, outcome.raw_chars, nil
  task.file, task.stamp = outcome.file, outcome.stamp
  if task.file then call('SADD', key('sidecars'), task.file:match('[^/]*$')) end
end

define('upload', ACCEPTED, function(id, token, list, start, ...)
  tasks.need_claim(id, token, true).uploading = '1'
  local name = key(list == 'raw' and 'raw' or 'result', id)
  -- Chunks that are there already were sent before, and their reply was lost.
  if call('LLEN', name) == tonumber(start) then call('RPUSH', name, ...) end
end)

local function ended_task(id)
  local task = tasks.need(id)
  if tasks.live(task) then refuse('STILL_RUNNING', 'Task still running: ' .. quote(id) .. ' is ' .. task.state) end
  return task
end

-- The chunks that hold `count` characters from `offset` (negative: from the end), and where in them that is.
local function read_chunks(task, raw, offset, count)
  raw = raw and task.raw_chars
  local total = raw or task.chars or 0
  offset = offset < 0 and math.max(total + offset, 0) or math.min(offset, total)
  local from, to = math.floor(offset / PAGE_CHARS), math.floor((math.min(offset + count, total) - 1) / PAGE_CHARS)
  local chunks = offset < total and call('LRANGE', key(raw and 'raw' or 'result', task.id), from, to) or {}
  return { chunks = chunks, skip = offset - from * PAGE_CHARS, offset = offset, total = total }
end

-- The client's read, which starts the result's retention unless it only `peek`s.
define_json('read', ACCEPTED, function(a)
  local task = ended_task(a.id)
  if not a.peek then retention.mark_read(task) end
  local page = read_chunks(task, a.raw, a.offset, a.count)
  page.had_fence, page.file, page.stamp = task.raw_chars ~= nil, task.file, task.stamp
  return page
end)

-- For redis-cli: the result from character `offset` to the end of its chunk.
define('output', READ, function(id, offset)
  local task = ended_task(id)
  offset = offset and (tonumber(offset) or -1) or 0
  check.integer('offset', offset, 0, 1e13)
  local page = read_chunks(task, false, offset, 1)
  local text, start = page.chunks[1] or '', 1
  for _ = 1, page.skip do start = text:find('[^\128-\191]', start + 1) or #text + 1 end
  local next_offset = page.offset - page.skip + PAGE_CHARS
  return {
    id = id, state = task.state, text = text:sub(start), total_chars = page.total, had_fence = task.raw_chars ~= nil,
    next_offset = next_offset < page.total and next_offset or cjson.null,
    error = task.error_code and { code = task.error_code, message = task.error_message },
  }
end)

-- Which of these sidecar file names belong to no task.
define_json('orphans', READ, function(a)
  local orphans = {}
  for _, name in ipairs(a.names) do
    local owned = call('SISMEMBER', key('sidecars'), name) + call('EXISTS', key('task', (name:gsub('%.txt$', ''))))
    if owned == 0 then orphans[#orphans + 1] = name end
  end
  return orphans
end)
