-- The task record. `state` is what users see; `at` names the line that the task stands in, if any:
--   dependency, board, session, team   held by a gate (gates.lua)
--   queue                              waiting for a slot (pools.lua)
--   job                                has its slot, and waits for a worker (jobs.lua)
-- What can be large (a long prompt, the schema, inputs, the checkpoint) is in the payload hash, read only on a claim.

local BATCH = '@batch'
local PROMPT_PREVIEW_BYTES = 256

function tasks.get(id)
  local task = records.get('task', id)
  return task.state and task or nil
end

function tasks.need(id)
  check.id('task id', id)
  return tasks.get(id) or refuse('NOT_FOUND', 'task ' .. quote(id) .. ' is unknown or expired')
end

function tasks.live(task)
  return task ~= nil and task.ended_at == nil
end

function tasks.is_batch(task)
  return task.subagent == BATCH
end

-- The fence: the task, if `token` is still that of its claim.
function tasks.claimed(id, token)
  local task = tasks.get(id)
  return task and token and task.token == token and task or nil
end

-- A task that was stopped keeps its claim until its worker lets go. Until then it may only report (`even_stopped`).
function tasks.need_claim(id, token, even_stopped)
  local task = tasks.claimed(id, token)
  if task and (even_stopped or tasks.live(task)) then return task end
  refuse('CLAIM_LOST', 'task ' .. quote(id) .. ' was stopped or handed to another worker')
end

function tasks.set_prompt(task, prompt)
  task.prompt = clip(prompt, PROMPT_PREVIEW_BYTES)
  if #task.prompt < #prompt then tasks.set_payload(task, 'prompt', prompt) end
end

function tasks.set_payload(task, field, text)
  task.has_payload = '1'
  call('HSET', key('payload', task.id), field, text)
end

function tasks.payload(task, field)
  return task.has_payload and call('HGET', key('payload', task.id), field) or nil
end

local function waiting_on(task)
  if task.at == 'queue' then return pools.at_cap(task) and 'parent_cap' or 'model_full' end
  if task.at == 'job' then return leases.alive() == 0 and 'no_worker' or 'worker' end
  if task.at == 'board' then return teams.full(task.team) and 'team_cap' or 'member' end
  if task.at == 'team' then return 'team_cap' end
  if task.state == 'parked' then return 'children' end
  return task.at or (task.state == 'running' and task.waiting or nil)
end

-- The task as callers see it: without the token, which would let them write for it.
function tasks.describe(task)
  local view = {}
  for field, value in pairs(task) do view[field] = value end
  view.waiting_on, view.session, view.expires_at = waiting_on(task), sessions.id(task), exits.deadline(task)
  view.token, view.fingerprint, view.hold, view.job, view.supervised = nil, nil, nil, nil, nil
  return view
end

define('get', READ, function(id)
  return tasks.describe(tasks.need(id))
end)

-- The whole prompt, the schema, the inputs and the cwd.
define('payload', READ, function(id)
  local task = tasks.need(id)
  local payload = hash(key('payload', id))
  payload.prompt, payload.checkpoint = payload.prompt or task.prompt, nil
  return payload
end)
