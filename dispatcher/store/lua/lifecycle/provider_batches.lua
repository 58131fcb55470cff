-- Providers' batches, in which the steps of a batch that has a deadline (`map --by`) make their calls at half price.
--   provider-batch:NAME   its record. NAME is our own, and unique across fleets
--   lines:NAME            number -> the task, for each line that has yet to be settled
--   bodies:NAME           number -> the request, until the provider has the batch
--   provider-batches      the names, by when a worker should next look at each
--   provider-batches:TASK the names of those that one batch task has
--   senders               model -> the worker that is looking at one of that model's batches
--
-- A line is one model call. A step stores its request and reserves for it (`add_line`), and its worker hands it back.
-- It is then blocked, and holds only that reservation. Any worker with the model's key sends the batch, polls it and
-- collects it (workers/process/provider_batches.py). Each line is charged then, even if its step has been cancelled.
-- A live step then waits for its turn (lifecycle/batches.lua), and finds the answer in its journal (`plan_line`).
--
-- In this file `batch` is the batch task, and `remote` is a provider's batch. That goes through these states:
--   gathering   it takes more lines
--   creating    the intent to create it is stored. The provider may have it, so it is looked for before another try
--   sent        the provider has it
--   collected   every line is settled, and only its files at the provider are left to delete

local check = require('lib.check')
local db = require('lib.db')
local deferred = require('lib.deferred')
local entry = require('lib.entry')
local journal = require('model.journal')
local mail = require('model.mail')
local tasks = require('model.tasks')
local trees = require('model.trees')
local workers = require('model.workers')
local blocking = require('scheduling.blocking')
local pools = require('scheduling.pools')
local accounts = require('metering.accounts')
local allowances = require('metering.allowances')
local budgets = require('metering.budgets')
local calls = require('metering.calls')
local overruns = require('metering.overruns')
local providers = require('metering.providers')
local admission = require('lifecycle.admission')
local exits = require('lifecycle.exits')

local current, call, key, plus, digits = db.current, db.call, db.key, db.plus, db.digits
local define_json, with_texts, ACCEPTED = entry.define_json, entry.with_texts, entry.ACCEPTED

local provider_batches = {}

local record = db.declare_record('provider-batch', {
  state = 'text',
  batch = 'text', -- the task whose steps have its lines
  run = 'number', -- the run of that task in which it began
  request = 'text',
  model = 'text',
  endpoint = 'text', -- the path and the headers that its requests share, as the worker wrote them
  group = 'text', -- what a line must have in common with the others
  lines = 'number',
  bytes = 'number',
  ahead = 'number', -- how many other lines its request had open when it began
  added_at = 'number', -- when it got its latest line
  changed_at = 'number', -- when it entered its state
  warm_by = 'number', -- if its one line is to fill the provider's cache: until when other lines wait for it
  intent = 'text', -- what the worker needs to find it at the provider
  provider_id = 'text',
  done = 'number', -- how many lines the provider has finished, if it tells
  cancelled_at = 'number', -- when it was decided that it is to be cancelled
  looked_at = 'number', -- when the latest look at it began
  serial = 'number', -- goes up when a look begins, and with each of its calls that settle lines (`need_turn`)
  trouble = 'text', -- why the latest look at it failed
  trouble_at = 'number', -- since when all looks have failed
})

local SECOND, MINUTE = 1000, 60000
local MOST_LINES, MOST_BYTES = 10000, 32 * 2 ^ 20 -- far below the providers' limits, as Redis and a worker hold it all
local MOST_MISSES = 2 -- batches that may fail to answer a call before it is made in another way
local LISTED = 200

-- === The deadline ===

local CALL_MS = 5 * SECOND -- a guess at an ordinary call
local CANCEL_MS = 10 * MINUTE -- the longest that a provider takes to cancel a batch
local LEAST_BATCH_MS = 5 * MINUTE -- no batch is begun with less time than this

local function items_left(batch)
  return batch.total - (batch.done or 0) - (batch.failed or 0)
end

-- Returns two times: when a batch task's steps must stop using providers' batches, and when they must stop using the
-- flex tier. The flex stage and the last stage, of ordinary calls, each get the time that ordinary calls would need for
-- all the items that are left, but at most a quarter of the time to the deadline.
local function cutoffs(batch, model)
  local limits, given = pools.get(model).limits, cjson.decode(tasks.payload(batch, 'pace')).max_concurrency
  local cap = limits.softCap and math.huge or limits.maxActivePerParent
  local at_once = math.min(limits.maxConcurrent, cap, given or math.huge)
  local need = 5 * MINUTE + (items_left(batch) + batch.other_items) * batch.stages * CALL_MS / at_once
  local rest = math.floor(math.min(need, (batch.by - batch.by_from) / 4))
  return batch.by - 2 * rest - CANCEL_MS, batch.by - rest
end

local function is_stopped(batch, run)
  return not tasks.live(batch) or batch.run ~= run or batch.stopped_run == run
end

-- === Adding a line ===

local function schedule(remote, time)
  call('ZADD', key('provider-batches'), digits(time), remote.id)
  db.signal('provider-batches')
end

-- Returns the names of a batch task's provider batches, of which Redis or the provider may still have something.
function provider_batches.names_of(batch_id)
  local names = {}
  for _, name in ipairs(call('SMEMBERS', key('provider-batches', batch_id))) do
    if call('EXISTS', key('provider-batch', name)) == 1 then names[#names + 1] = name end -- or it was deleted by hand
  end
  return names
end

-- Makes a batch task's provider batches due at once, since the task has been stopped or has a new deadline.
function deferred.kinds.review_provider_batches(batch_id)
  for _, name in ipairs(provider_batches.names_of(batch_id)) do schedule({ id = name }, current.now) end
end

local function gathering_of(batch)
  return batch and batch.gathering and cjson.decode(batch.gathering) or {}
end

-- Lets a provider's batch take no more lines.
local function seal(remote, batch)
  local gathering = gathering_of(batch)
  if gathering[remote.group] ~= remote.id then return end
  gathering[remote.group] = nil
  batch.gathering = next(gathering) and cjson.encode(gathering) or nil
end

-- Returns the provider's batch that a step's line of this size should join.
local function batch_to_join(task, batch, endpoint, bytes)
  local group, gathering = task.subagent .. '\t' .. task.model .. '\t' .. endpoint, gathering_of(batch)
  local remote = gathering[group] and record.get(gathering[group])
  if remote and remote.run == batch.run and remote.lines < MOST_LINES and remote.bytes + bytes <= MOST_BYTES then
    return remote
  end
  remote = record.create('dispatcher-' .. redis.sha1hex(task.token .. admission.new_id()):sub(1, 24))
  remote.state, remote.changed_at, remote.batch, remote.run = 'gathering', current.now, batch.id, batch.run
  remote.model, remote.endpoint, remote.group, remote.request = task.model, endpoint, group, task.request
  remote.lines, remote.bytes, remote.ahead, gathering[group] = 0, 0, trees.request(task.request).lines or 0, remote.id
  batch.gathering = cjson.encode(gathering)
  call('SADD', key('provider-batches', batch.id), remote.id)
  schedule(remote, current.now)
  return remote
end

-- Wakes the steps that were held back because their request had too many lines open (`admission.hold_for`).
local function make_room(remote)
  local request = trees.request(remote.request)
  request.lines_full = nil
  blocking.wake('provider_batch', remote.batch)
  mail.signal_steps({ is_page = true, request = remote.request }) -- each other page of the job then wakes its own
end

-- Returns whether a line fits beside the open reservations. It would hold its own for hours, so it goes before no
-- waiting call, and leaves half of a day or a month to other requests.
local function fits(allowed, reserved)
  for _, account in ipairs(allowed.accounts) do
    accounts.wake_line(account) -- which also clears `has_line` if the line has emptied
    local half = account.period and accounts.left(account, 'cost') / 2 - accounts.get(account, 'cost', 'reserved')
    if account.record.has_line or not accounts.fits(account, reserved) or (half and reserved.cost > half) then
      return false
    end
  end
  return true
end

-- Returns what earlier attempts have noted about one of a step's calls:
-- {misses?, token?, version?, grant?, used?, estimated?}.
local function notes_on(task, name)
  return cjson.decode(journal.get(task, 'line:' .. name) or '{}')
end

local HAND_BACK, DIRECT = { way = 'hand_back' }, { way = 'direct' }

-- Returns the reply for a step that may add no line now, or nil if it may.
local function reply_if_barred(task, batch, name)
  if is_stopped(batch, task.run) then
    exits.cancel_with_batch(task)
    return HAND_BACK
  end
  local is_late = batch.is_late or current.now + LEAST_BATCH_MS > cutoffs(batch, task.model)
  if is_late or (notes_on(task, name).misses or 0) >= MOST_MISSES then return DIRECT end
  local request = trees.request(task.request)
  if request.most_lines and (request.lines or 0) >= request.most_lines then request.lines_full = '1' end
  if not (request.lines_full or pools.is_paused(task.model)) then return nil end
  task.has_answer = nil
  return HAND_BACK
end

local FEWEST_TO_SHARE = 20 -- for fewer items, the cache saves too little to pay for its writes and for another wave

local ANSWERS_FOR_TRIAL = 5 -- a trial cap that is only a guess could cut off, and so waste, a whole wave

local function note_length(task, batch, tokens)
  local lengths, stage = cjson.decode(batch.lengths or '{}'), digits(task.stage)
  local known = lengths[stage] or { count = 0, tokens = 0 }
  lengths[stage] = { count = known.count + 1, tokens = known.tokens + tokens }
  batch.lengths = cjson.encode(lengths)
end

-- Returns the trial cap that the worker `offered`, raised to three times the stage's average answer, which that worker
-- may not have seen. Returns nothing while the stage has too few answers.
local function trial_cap(task, batch, offered)
  local known = offered and cjson.decode(batch.lengths or '{}')[digits(task.stage)]
  return known and known.count >= ANSWERS_FOR_TRIAL and math.max(offered, math.ceil(3 * known.tokens / known.count))
end

-- Sizes a line. Where the lines of all the items that are left would not fit at once, a tighter bound means fewer
-- waves, so it asks for a count of the input, and takes the trial cap.
local function size_line(task, batch, bounds)
  local allowed, trial = calls.survey(task), trial_cap(task, batch, bounds.trial_output)
  bounds.trial_output = nil
  local size, is_tight = calls.size_call(allowed, task.model, bounds), false
  local copies = math.max(items_left(batch) - (batch.lines or 0), 1)
  for amount, bound in pairs(size.reserved or {}) do is_tight = is_tight or bound * copies > allowed.room[amount] end
  if bounds.can_count and (is_tight or size.input_matters) then return { way = 'count' } end
  if size.refusal then return DIRECT end -- the Meter refuses it, in its usual words
  local grant = { max_output = size.max_output, shrunk_by = size.shrunk_by, limited = size.limited and true }
  if is_tight and trial and size.max_output and 2 * trial <= size.max_output then
    grant = { max_output = trial, is_trial = true, limited = true }
  end
  return { way = 'batch', grant = grant, is_shared = batch.total >= FEWEST_TO_SHARE }
end

-- Says how a step with a deadline is to make the call `name`. `ways` lists the cheaper ways that are open to it, and
-- `bounds` is given if a batch is one of them. With `again`, the answer that it has was of no use.
--   in:      {id, token, name, ways, bounds?, again?}
--   reply:   {way, texts, flex_ms}, where `flex_ms` is for how long flex is worth waiting for, and `way` is one of
--              answered    with {grant, used, estimated?}, and the provider's reply in `texts`
--              batch       with {grant, is_shared}: write the request under that grant, and call `add_line`
--              count       count the input, and ask again
--              hand_back   the step is to wait
--              direct      make the call at once
--   refuses: CLAIM_LOST, CONFIG, INVALID
define_json('plan_line', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local batch, answer = trees.parent(task), not a.again and journal.get(task, 'answer-of:' .. a.name)
  task.ways = a.ways
  blocking.wake('provider_batch', batch.id)
  local reply = answer and notes_on(task, a.name)
    or a.bounds and (reply_if_barred(task, batch, a.name) or size_line(task, batch, a.bounds)) or DIRECT
  task.version = reply.version -- an answer is paid for, so it stands although its subagent may have changed since
  return with_texts({
    way = answer and 'answered' or reply.way, grant = reply.grant, used = reply.used, estimated = reply.estimated,
    is_shared = reply.is_shared, flex_ms = select(2, cutoffs(batch, task.model)) - current.now,
  }, { answer or nil })
end)

local WARM_MS = 15 * MINUTE

-- Sends the first line of a stage alone. Lines run side by side, so without that each could pay to write the cache.
local function send_first_alone(task, batch, remote)
  local stage = ' ' .. digits(task.stage) .. ' '
  if (batch.warmed or ''):find(stage, 1, true) then return end
  local wait_ms = math.min(WARM_MS, math.floor((cutoffs(batch, task.model) - current.now) / 4))
  batch.warmed, remote.warm_by = (batch.warmed or '') .. stage, current.now + wait_ms
  trees.request(task.request).lines_full = '1'
  seal(remote, batch)
end

-- Reserves for a step's call, and adds it to a provider's batch. `bounds` has the cap of the `grant`. `shares` says
-- that the provider can cache a part that the stage's requests share.
--   in:      {id, token, name, version, bounds, grant, endpoint, body, shares?}
--   reply:   {way}, which is hand_back, direct, or wait: ask `plan_line` again in a moment
--   refuses: CLAIM_LOST, CONFIG, INVALID
define_json('add_line', entry.NEW, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local batch, notes = trees.parent(task), notes_on(task, a.name)
  if notes.token == a.token then return HAND_BACK end -- a resend
  local barred = reply_if_barred(task, batch, a.name)
  if barred then return barred end
  local allowed, request = calls.survey(task), trees.request(task.request)
  local size = calls.size_call(allowed, task.model, a.bounds)
  task.has_answer = nil
  if size.max_output ~= a.grant.max_output and size.reserved then return HAND_BACK end -- a limit has just changed
  if not (size.reserved and fits(allowed, size.reserved)) then
    if not request.lines then return DIRECT end
    request.lines_full = '1'
    return HAND_BACK
  end
  if allowances.first_short(allowed.accounts, size.reserved.cost) then return { way = 'wait' } end

  local remote = batch_to_join(task, batch, a.endpoint, #a.body)
  if a.shares then send_first_alone(task, batch, remote) end
  remote.lines, remote.bytes, remote.added_at = remote.lines + 1, remote.bytes + #a.body, current.now
  batch.lines, request.lines = plus(batch.lines, 1), plus(request.lines, 1)
  call('HSET', key('lines', remote.id), digits(remote.lines), task.id)
  call('HSET', key('bodies', remote.id), digits(remote.lines), a.body)
  allowed.granted, allowed.last_cost = size.reserved, size.reserved.cost
  calls.record_grants(allowed)
  task.line = cjson.encode({
    name = a.name, grant = a.grant, at = current.now_text, held = allowed.labels, limited = size.limited,
    reserved = accounts.pack(size.reserved), plain = size.plain and accounts.pack(size.plain),
  })
  notes.token, notes.version = a.token, a.version
  journal.put(task, 'line:' .. a.name, cjson.encode(notes))
  return HAND_BACK
end)

-- === Settling lines ===

local ANSWERED_FIRST = 2 ^ 52 -- taken off a score, this gives one below any rank

-- Charges a line, frees its reservation, and lets its step go on. `outcome` is {used?, unconfirmed?, misses?, answer?}.
-- The shared accounts change only once the caller closes `billing.bill`. Returns the overrun, if it was one.
local function settle_line(billing, remote, number, outcome)
  local id = call('HGET', key('lines', remote.id), number)
  if not id then return nil end
  call('HDEL', key('lines', remote.id), number)
  local task, batch, request = tasks.get(id), tasks.get(remote.batch), trees.request(remote.request)
  request.lines = plus(request.lines, -1)
  if batch then batch.lines = plus(batch.lines, -1) end
  if not (task and task.line) then return nil end -- it was deleted by hand

  local line, used = cjson.decode(task.line), outcome.used or accounts.nothing()
  local bill, reserved = calls.bill_for(billing, task, remote.model, line), accounts.unpack(line.reserved)
  accounts.add_up(bill.reserved, reserved)
  budgets.add_to_bill(bill, task, used, outcome.unconfirmed and calls.unconfirmed_part(reserved, used) or nil)
  task.line = nil
  if tasks.live(task) then
    local notes = notes_on(task, line.name)
    if outcome.answer then
      notes.grant, notes.used, notes.estimated = line.grant, accounts.pack(used), outcome.unconfirmed
      task.has_answer, task.answered_by = '1', remote.model
      if batch then note_length(task, batch, used.output_tokens) end
      journal.put(task, 'answer-of:' .. line.name, outcome.answer)
    end
    notes.misses = plus(notes.misses, outcome.misses or 0)
    journal.put(task, 'line:' .. line.name, cjson.encode(notes))
    if not outcome.answer and is_stopped(batch, remote.run) then
      exits.cancel_with_batch(task)
    elseif task.at == 'provider_batch' then -- else its worker has yet to hand it back
      blocking.block(task, 'provider_batch', remote.batch, outcome.answer and task.seq - ANSWERED_FIRST or nil)
      blocking.wake('provider_batch', remote.batch)
    end
  end
  local plain = line.plain and accounts.unpack(line.plain) or reserved
  return line.limited and overruns.check(providers.get(remote.model), line.limited, used, reserved, plain) or nil
end

-- Returns a provider's batch, if the worker's look may go on. A `serial` above the record's means that Redis has lost
-- a write of this look. Going on could drop lines that are not settled, or store the id of a batch with other lines.
local function need_turn(a)
  local remote = record.get(a.name)
  local is_sender = remote.state and call('HGET', key('senders'), remote.model) == a.worker
  if is_sender and a.serial <= (remote.serial or 0) then return remote end
  check.refuse('CLAIM_LOST', 'the look at the batch ' .. check.quote(a.name) .. ' was taken over, or partly lost')
end

local LINES_A_CALL, BYTES_A_CALL = 50, 2 ^ 20

-- Settles lines by the provider's results. The lines that are `answered` take the `answers` in turn.
--   in:      {worker, name, serial, lines, answers[]}, where a line is
--            {number, used?, unconfirmed?, misses?, answered?}
--   reply:   the descriptions of any overruns
--   refuses: CLAIM_LOST
define_json('settle_lines', ACCEPTED, function(a)
  check.list('lines', a.lines, LINES_A_CALL)
  local remote, billing, answers, found = need_turn(a), {}, 0, {}
  remote.serial = math.max(remote.serial, a.serial + 1)
  for _, line in ipairs(a.lines) do
    if line.answered then answers, line.answer = answers + 1, a.answers[answers + 1] end
    found[#found + 1] = settle_line(billing, remote, digits(line.number), line)
  end
  if billing.bill then calls.close_bill(billing.bill) end
  return found
end)

-- Settles some of the lines that got no result, all alike. `too_many` says that the provider's queue had no room for
-- them, so the request keeps fewer lines open from now on.
--   in:      {worker, name, serial, unconfirmed?, misses?, too_many?}
--   reply:   whether more remain. If not, the batch is collected
--   refuses: CLAIM_LOST
define_json('settle_rest', ACCEPTED, function(a)
  local remote, billing = need_turn(a), {}
  remote.serial = math.max(remote.serial, a.serial + 1)
  if a.too_many and remote.lines + remote.ahead > 1 then
    local request = trees.request(remote.request)
    request.most_lines = math.min(request.most_lines or math.huge, remote.ahead + math.floor(remote.lines / 2))
    a.misses = nil
  end
  local numbers = call('HRANDFIELD', key('lines', remote.id), LINES_A_CALL)
  for _, number in ipairs(numbers) do settle_line(billing, remote, number, a) end
  if billing.bill then calls.close_bill(billing.bill) end
  if numbers[1] then return true end
  remote.state, remote.changed_at = 'collected', current.now
  call('UNLINK', key('bodies', remote.id))
  make_room(remote)
  return false
end)

-- === A worker's look at a provider's batch ===
-- A look is one turn of work on it: sending it, polling it, or collecting and deleting it.

local QUIET_MS, STALLED_MS, LONGEST_GATHER_MS, LOOK_AGAIN_MS = 500, 5 * SECOND, MINUTE, 250

-- Returns whether a gathering batch should be sent: it is full, or no other step is on its way to it.
local function is_ready(remote, batch)
  if pools.is_paused(remote.model) then return false end
  if gathering_of(batch)[remote.group] ~= remote.id or current.now - remote.changed_at >= LONGEST_GATHER_MS then
    return true
  end
  local lines, quiet_ms = batch.lines or 0, current.now - remote.added_at
  if trees.request(remote.request).lines_full or lines >= items_left(batch) then return quiet_ms >= QUIET_MS end
  return lines >= (batch.open or 0) and quiet_ms >= STALLED_MS
end

-- Marks a provider's batch to be cancelled if its task is stopped or late. Returns whether it needs a worker.
local function review(remote)
  local batch = tasks.get(remote.batch)
  if remote.warm_by and remote.warm_by <= current.now then
    remote.warm_by = nil
    make_room(remote)
  end
  if is_stopped(batch, remote.run) then
    remote.cancelled_at = remote.cancelled_at or current.now
  elseif remote.state ~= 'collected' and (batch.is_late or current.now >= cutoffs(batch, remote.model)) then
    remote.cancelled_at, batch.is_late = remote.cancelled_at or current.now, '1'
  end
  if remote.state == 'gathering' and not (remote.cancelled_at or is_ready(remote, batch)) then return false end
  seal(remote, batch)
  return true
end

local function describe(remote)
  return {
    name = remote.id, task_id = remote.batch, model = remote.model, lines = remote.lines, done = remote.done,
    state = remote.cancelled_at and remote.state ~= 'collected' and 'cancelling' or remote.state,
    provider_id = remote.provider_id, since = remote.changed_at, trouble = remote.trouble,
  }
end

-- Lists the providers' batches, for `status`.
function provider_batches.list()
  local found = {}
  for _, name in ipairs(call('ZRANGE', key('provider-batches'), 0, LISTED - 1)) do
    local remote = record.get(name)
    local batch = remote.lines and tasks.get(remote.batch)
    if batch then
      found[#found + 1] = describe(remote)
      found[#found].cancel_at = cutoffs(batch, remote.model)
    end
  end
  return found
end

-- Returns the provider's id of every batch that has one. A search for a lost batch must not take one of these for it.
local function provider_ids()
  local ids = {}
  for _, name in ipairs(call('ZRANGE', key('provider-batches'), 0, -1)) do
    ids[#ids + 1] = call('HGET', key('provider-batch', name), 'provider_id') or nil
  end
  return ids
end

-- Gives a worker the next provider's batch that is due, unless its model is among those to `skip`. One worker at a
-- time looks at a model's batches, until it calls `end_look` or loses its lease.
--   in:      {worker, skip}
--   reply:   {name, serial, model, state, endpoint, age_ms, trouble_ms, is_cancelling, intent?, provider_id?,
--            others?}; or {wait_ms?}, which is absent if there is no such batch at all
--   refuses: nothing
define_json('begin_look', ACCEPTED, function(a)
  local listed, wait_ms = call('ZRANGE', key('provider-batches'), 0, LISTED - 1, 'WITHSCORES'), nil
  for at = 1, #listed, 2 do
    local remote, left_ms = record.get(listed[at]), listed[at + 1] - current.now
    if left_ms > 0 then return { wait_ms = math.min(left_ms, wait_ms or left_ms) } end
    local sender = remote.state and call('HGET', key('senders'), remote.model)
    local is_taken = sender and sender ~= a.worker and workers.has_lease(sender)
    if not remote.state then -- it was deleted by hand
      call('ZREM', key('provider-batches'), remote.id)
    elseif is_taken or a.skip[remote.model] or not workers.has_lease(a.worker) then
      -- It stays due, but goes to the back. Otherwise batches that no worker can look at would hide all the others.
      if a.skip[remote.model] then call('ZADD', key('provider-batches'), current.now_text, remote.id) end
      wait_ms = wait_ms or SECOND
    elseif review(remote) then
      call('HSET', key('senders'), remote.model, a.worker)
      remote.looked_at, remote.serial = current.now, plus(remote.serial, 1)
      return {
        name = remote.id, model = remote.model, state = remote.state, endpoint = remote.endpoint,
        serial = remote.serial, age_ms = current.now - remote.changed_at, is_cancelling = remote.cancelled_at ~= nil,
        trouble_ms = current.now - (remote.trouble_at or current.now), intent = remote.intent,
        provider_id = remote.provider_id, others = remote.state == 'creating' and provider_ids() or nil,
      }
    else
      call('ZADD', key('provider-batches'), digits(current.now + LOOK_AGAIN_MS), remote.id)
      wait_ms = LOOK_AGAIN_MS
    end
  end
  return { wait_ms = wait_ms }
end)

-- Reads some requests of a batch that the provider does not have, after the line `after`. The line of a step that has
-- ended is settled instead.
--   in:      {worker, name, serial, after}
--   reply:   {texts, after?}: numbers and requests in turn, and where to go on if there are more
--   refuses: CLAIM_LOST
define_json('read_lines', ACCEPTED, function(a)
  local remote, texts, bytes, number, billing = need_turn(a), {}, 0, a.after, {}
  while number < remote.lines and bytes < BYTES_A_CALL and not deferred.over_limit() do
    number = number + 1
    local id = call('HGET', key('lines', remote.id), digits(number))
    local task = id and tasks.peek(id)
    if task and task.state and not task.ended_at then
      texts[#texts + 1], texts[#texts + 2] = digits(number), call('HGET', key('bodies', remote.id), digits(number))
      bytes = bytes + #texts[#texts]
    elseif task then
      settle_line(billing, remote, digits(number), {})
    end
  end
  if billing.bill then calls.close_bill(billing.bill) end
  return with_texts({ after = number < remote.lines and number or nil }, texts)
end)

-- Stores how far a batch's creation has got: the `intent`, or the `provider_id`. With neither, the provider lacks it.
--   in:      {worker, name, serial, intent?, provider_id?}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('note_creation', ACCEPTED, function(a)
  local remote = need_turn(a)
  remote.state = a.provider_id and 'sent' or a.intent and 'creating' or 'gathering'
  remote.intent, remote.provider_id, remote.changed_at = a.intent or remote.intent, a.provider_id, current.now
  if a.provider_id then call('UNLINK', key('bodies', remote.id)) end
end)

local LONGEST_WAIT_MS = 30 * SECOND

-- Ends a worker's look. The next is due after a tenth of the time since the batch last changed, within bounds.
--   in:      {worker, name, serial, is_over?, done?, trouble?}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('end_look', ACCEPTED, function(a)
  local remote = need_turn(a)
  call('HDEL', key('senders'), remote.model)
  if a.is_over then
    call('ZREM', key('provider-batches'), remote.id)
    call('SREM', key('provider-batches', remote.batch), remote.id)
    return record.drop(remote.id)
  end
  remote.done, remote.trouble = a.done or remote.done, a.trouble
  remote.trouble_at = a.trouble and (remote.trouble_at or current.now)
  local age_ms = remote.looked_at - math.max(remote.changed_at, remote.cancelled_at or 0)
  local wait_ms = math.min(math.max(math.floor(age_ms / 10), a.trouble and SECOND or LOOK_AGAIN_MS), LONGEST_WAIT_MS)
  local has_news = not remote.cancelled_at and is_stopped(tasks.get(remote.batch), remote.run)
  call('ZADD', key('provider-batches'), digits(remote.looked_at + (has_news and 0 or wait_ms)), remote.id)
end)

return provider_batches
