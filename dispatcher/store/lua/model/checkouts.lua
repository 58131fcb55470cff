-- What tasks have changed in their checkouts of a git repository. A patch is compressed, and only Python reads it.
--   commits:REQUEST    a digest of a `repo` -> the commit that the request first saw there
--   checkout:SESSION   commit -> what the session's checkout starts from;  patch -> the changes that go with its saved
--                      conversation, from which the next attempt or task goes on
--   patch:TASK         the task's own latest patch. After a failure it can be ahead of the session's

local db = require('lib.db')
local entry = require('lib.entry')
local sessions = require('model.sessions')
local tasks = require('model.tasks')

local call, key = db.call, db.key
local define_json, ACCEPTED, with_texts = entry.define_json, entry.ACCEPTED, entry.with_texts

local checkouts = {}

-- Stores `a.patch`, a list of one patch, and `a.changes`, its summary as JSON. The session gets only a patch that comes
-- with a `checkpoint`, and not the one that an attempt ends with.
function checkouts.save(task, a)
  call('SET', key('patch', task.id), a.patch[1])
  task.changes = a.changes
  if a.checkpoint then call('HSET', key('checkout', sessions.id(task)), 'patch', a.patch[1]) end
end

-- Finds what a running task's checkout starts from: its session's commit, or else its request's, or else `head`.
--   in:      {id, token, repo, head?}
--   reply:   {commit?, texts}, where `texts` has the session's patch if there is one
--   refuses: CLAIM_LOST
define_json('open_checkout', ACCEPTED, function(a)
  local task = tasks.need_claim(a.id, a.token)
  local checkout, commits = key('checkout', sessions.id(task)), key('commits', task.request)
  local commit = call('HGET', checkout, 'commit')
  if not commit then
    if a.head then call('HSETNX', commits, a.repo, a.head) end
    commit = call('HGET', commits, a.repo)
    if commit then call('HSET', checkout, 'commit', commit) end
  end
  return with_texts({ commit = commit or nil }, { call('HGET', checkout, 'patch') or nil })
end)

-- Reads a task's patch.
--   in:      id
--   reply:   {texts}, which has the patch if there is one
--   refuses: NOT_FOUND
entry.define('read_patch', entry.READ, function(id)
  return with_texts({}, { call('GET', key('patch', tasks.need(id).id)) or nil })
end)

return checkouts
