-- Stores asks. An ask is what a running task wants of a person: to approve a tool call, or to answer a question. A task
-- has at most one open, and numbers them from 1, so that a decision can name one (lifecycle/messages.lua).
--   asked:TASK               KEY -> the ask as JSON;  #NUMBER -> the key of the ask with that number;
--                            last_call -> the key of the latest ask about a tool call;
--                            inherited -> a call that had started in the task that this task continues
--   asking, asking:REQUEST   the tasks that wait for a person, oldest first: all of them, and those of one request
-- The worker derives KEY from the tool call or the question, so that a later attempt finds the same ask. An answer
-- is also an entry of the journal, where a manual retry finds it. An approval is not, and never passes to another task.

local constants = require('lib.constants')
local db = require('lib.db')
local entry = require('lib.entry')
local journal = require('model.journal')
local mail = require('model.mail')
local tasks = require('model.tasks')
local trees = require('model.trees')

local current, call, key = db.current, db.call, db.key
local define_json, ACCEPTED, READ = entry.define_json, entry.ACCEPTED, entry.READ

local approvals = {}

local function get_ask(task, name)
  local text = name and call('HGET', key('asked', task.id), name)
  return text and cjson.decode(text) or nil
end

-- Returns the ask with this number, or nil if it has since been asked again under a new number.
function approvals.numbered(task, number)
  local ask = get_ask(task, call('HGET', key('asked', task.id), '#' .. number))
  return ask and ask.number == number and ask or nil
end

local function save(task, ask)
  call('HSET', key('asked', task.id), ask.key, cjson.encode(ask))
end

local function top_of(task)
  while trees.parent(task) do task = trees.parent(task) end
  return task
end

-- Returns whether a person may answer. The top task of the tree decides, by its option `attended`. Without that, nobody
-- answers while the caller of `run` is waiting for the top task.
local function is_attended(task)
  local top = top_of(task)
  if top.attended then return top.attended == 'yes' end
  return not (top.lane and tasks.live(top))
end

-- Returns whether the call `a` has the tool and the arguments that the ask showed. The path of an input differs in
-- each attempt, so the worker also sends a `digest` of the arguments that leaves that out.
local function shows_same_call(ask, a)
  return ask.tool == a.tool and (ask.arguments == a.arguments or (a.digest and ask.digest == a.digest))
end

local function was_started(ask)
  return ask and (ask.used_by or ask.may_have_run) and true or nil
end

-- Returns whether the call `a` was started before, in a lost attempt or in the task that this task continues.
local function may_have_run(task, a)
  local inherited = get_ask(task, 'inherited')
  if inherited and (inherited.key == a.key or shows_same_call(inherited, a)) then return true end
  return was_started(get_ask(task, a.key))
end

-- Returns a function that prepares the task that continues `earlier`, even if `earlier` has been purged by then. That
-- task inherits `attended`, and the fact that a tool call had started, but it must ask for every approval again.
function approvals.hand_over(earlier)
  local attended, id, count = top_of(earlier).attended, earlier.id, earlier.approvals
  local last_call = earlier.has_asked and get_ask(earlier, call('HGET', key('asked', id), 'last_call'))
  local started = was_started(last_call) and last_call or earlier.has_asked and get_ask(earlier, 'inherited')
  return function(task)
    task.attended = attended
    -- A batch's step is redone under the same id, so a number that a person was shown must not be used again.
    if task.id == id then task.approvals = count end
    if not started then return end
    call('HSET', key('asked', task.id), 'inherited', cjson.encode(started))
    task.has_asked = '1'
  end
end

-- Returns the ask that a person can still answer, if any.
function approvals.open_ask(task)
  local ask = get_ask(task, task.asking)
  return ask and ask.expires_at > current.now and ask or nil
end

-- Returns whether the task is parked on an approval. Such an agent runs nothing, so it cannot have crashed its worker.
function approvals.waits_for_approval(task)
  local ask = task.state == 'parked' and get_ask(task, task.asking)
  return ask and ask.tool ~= nil
end

function approvals.waits_for_answer(task)
  local ask = task.state == 'parked' and get_ask(task, task.asking)
  return ask and ask.tool == nil
end

-- Closes the open ask, if any, and returns it. `state` is approved, denied, answered, timed_out or withdrawn.
function approvals.close(task, state, text)
  local ask = get_ask(task, task.asking)
  if not ask then return end
  ask.state, ask.text = state, text
  if state == 'answered' then journal.put(task, 'answer:' .. ask.key, text) end
  save(task, ask)
  task.asking = nil
  call('ZREM', key('asking'), task.id)
  call('ZREM', key('asking', task.request), task.id)
  tasks.wake(task)
  return ask
end

-- Gives an ask the task's next number.
local function give_number(task, ask)
  task.approvals = (task.approvals or 0) + 1
  ask.number = task.approvals
  call('HSET', key('asked', task.id), '#' .. ask.number, ask.key)
end

-- Opens an ask, and withdraws any other.
local function open_new(task, ask)
  approvals.close(task, 'withdrawn')
  give_number(task, ask)
  if ask.tool then
    call('HSET', key('asked', task.id), 'last_call', ask.key)
    call('HDEL', key('asked', task.id), 'inherited')
  end
  ask.state, ask.asked_at = 'open', current.now
  save(task, ask)
  task.asking, task.has_asked = ask.key, '1'
  local order = db.next_number()
  call('ZADD', key('asking'), order, task.id)
  call('ZADD', key('asking', task.request), order, task.id)
end

-- Returns an ask as people see it.
function approvals.describe(task, ask)
  return {
    task_id = task.id, request = task.request, subagent = task.subagent, number = ask.number, tool = ask.tool,
    arguments = ask.arguments, question = ask.question, may_have_run = ask.may_have_run,
    asked_at = ask.asked_at, expires_at = ask.expires_at,
  }
end

-- Converts a task's asks from format 2, which numbered only those about tool calls.
function approvals.upgrade(task)
  local last_call = task.approvals and approvals.numbered(task, task.approvals)
  if last_call and last_call.tool then
    call('HSET', key('asked', task.id), 'last_call', last_call.key)
    call('HDEL', key('asked', task.id), 'inherited')
  end
  local open = get_ask(task, task.asking)
  if open and not open.number then
    give_number(task, open)
    save(task, open)
  end
end

-- === Entry points ===

local LISTED_A_CALL = 100

-- Returns whether the person must be asked again. An approval allows one start of the call that was shown, so it does
-- not count if a lost attempt has started that call, or if this attempt would run it with other arguments.
local function must_ask_again(ask, a)
  if ask.state == 'withdrawn' then return true end
  return ask.tool ~= nil and ((ask.used_by or a.token) ~= a.token or not shows_same_call(ask, a))
end

-- Opens an ask, unless one exists under `key`, and replies with its state. `use` says that the approved call is
-- about to start. With `unless_mail`, a task that has an unread message opens none, since that may hold the answer.
--   in:      {id, token, key, timeout_ms, tool, arguments and digest | question, use?, unless_mail?}
--   reply:   {state, text?, is_new, wait_ms}; `state` is `open`, `unattended`, `has_mail`, or one of `approvals.close`
--   refuses: CLAIM_LOST
define_json('ask_person', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local answer = a.question and journal.get(task, 'answer:' .. a.key)
  if answer then
    task.has_asked = '1'
    return { state = 'answered', text = answer, is_new = false, wait_ms = 0 }
  end
  local ask = get_ask(task, a.key)
  local is_new = not ask or must_ask_again(ask, a)
  if is_new then
    if a.unless_mail and mail.unread(task) > 0 then return { state = 'has_mail', is_new = false, wait_ms = 0 } end
    if not is_attended(task) then return { state = 'unattended', is_new = true, wait_ms = 0 } end
    ask = {
      key = a.key, tool = a.tool, arguments = a.arguments, digest = a.digest, question = a.question,
      expires_at = current.now + a.timeout_ms, may_have_run = a.tool and may_have_run(task, a),
    }
    open_new(task, ask)
    mail.notify_request(task, {
      kind = a.tool and 'approval' or 'question', task_id = task.id, description = task.description,
      message = a.question, approval = cjson.encode(approvals.describe(task, ask)),
    })
  elseif ask.state == 'open' and ask.expires_at <= current.now then
    ask = approvals.close(task, 'timed_out')
  elseif ask.state == 'approved' and a.use then
    ask.used_by = a.token
    save(task, ask)
  end
  return { state = ask.state, text = ask.text, is_new = is_new, wait_ms = ask.expires_at - current.now }
end)

-- Withdraws an ask that the task has stopped waiting for.
--   in:      {id, token, key}
--   reply:   true
--   refuses: CLAIM_LOST
define_json('withdraw_request', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  if task.asking == a.key then approvals.close(task, 'withdrawn') end
end)

-- Lists a page of the approvals and questions that wait for a person, oldest first.
--   in:      {request?, after?, offset?}
--   reply:   {approvals, after?}, where `after` leads to the next page
--   refuses: nothing
define_json('approvals', READ, function(a)
  local from = a.after and '(' .. a.after or '-inf'
  local set, offset = key('asking', a.request), a.offset or 0
  local page = call('ZRANGEBYSCORE', set, from, '+inf', 'WITHSCORES', 'LIMIT', offset, LISTED_A_CALL)
  local found, bytes, after = {}, 0, nil
  for i = 1, #page, 2 do
    local task = tasks.get(page[i])
    local ask = task and approvals.open_ask(task)
    if ask then
      found[#found + 1] = approvals.describe(task, ask)
      bytes = bytes + #(ask.arguments or ask.question)
    end
    after = page[i + 1]
    if bytes > constants.MAX_PROMPT_BYTES then break end
  end
  return { approvals = found, after = after }
end)

-- Reads what has become of the ask with this number.
--   in:      id, number
--   reply:   {state, text?, asked_at?}; `state` is `open`, or one of `approvals.close`
--   refuses: NOT_FOUND
entry.define('decision', READ, function(id, number)
  local ask = approvals.numbered(tasks.need(id), tonumber(number)) or { state = 'withdrawn' }
  local is_late = ask.state == 'open' and ask.expires_at <= current.now
  return { state = is_late and 'timed_out' or ask.state, text = ask.text, asked_at = ask.asked_at }
end)

return approvals
