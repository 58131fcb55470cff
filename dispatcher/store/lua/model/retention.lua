-- When ended tasks are forgotten. The sets hold when something happened, not when it is due, so a changed setting acts
-- on all of them.
--   unread   ended tasks, by their end;  read   those that a client has read, by the first read
--   kept     tasks that are due but still needed, by when to look again

local current = require('lib.current')
local db = require('lib.db')

local call, key = db.call, db.key

local retention = {}

-- A batch's steps go with the batch.
function retention.start(task)
  if not task.item then db.gather('ZADD', key('unread'), current.now_text, task.id) end
end

function retention.stop(task)
  for _, set in ipairs({ 'unread', 'read', 'kept' }) do call('ZREM', key(set), task.id) end
  task.read_at = nil
end

-- What did not complete stays as if unread, so that it can still be run again the next morning.
function retention.mark_read(task)
  if task.read_at or task.item or task.state ~= 'completed' or task.failed then return end
  retention.stop(task)
  task.read_at = current.now
  call('ZADD', key('read'), current.now, task.id)
end

return retention
