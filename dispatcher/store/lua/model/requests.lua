-- A request is a producer's parent id with all the tasks below it.
--   requests   every request, by its last activity

local current = require('lib.current')
local db = require('lib.db')
local records = require('lib.records')

local call, key = db.call, db.key

local requests = {}

local record = records.declare('budget:request', {
  open = 'number', -- its live top-level tasks
  cancelled_upto = 'number', -- its tasks up to this sequence number are cancelled
  supervised_at = 'number',
  tenant = 'text', -- '' once it has had a task with none

  -- Spending. metering/accounts.lua adds the sums and limits.
  calls = 'number',
  temporary = 'flag', -- its own limits go with its tasks
})

requests.get, requests.drop, requests.fields = record.get, record.drop, record.fields

-- Notes activity, from which the request's retention counts.
function requests.touch(request)
  local touched = current.memo.touched
  if touched[request] then return end
  touched[request] = true
  call('ZADD', key('requests'), current.now_text, request)
end

return requests
