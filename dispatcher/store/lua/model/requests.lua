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

  -- Spending (metering/accounts.lua).
  calls = 'number',
  sessions = 'number',
  input_tokens = 'number',
  output_tokens = 'number',
  cost = 'number',
  unpriced_tokens = 'number', -- those that `cost` leaves out, as their model has no price
  reserved_input_tokens = 'number',
  reserved_output_tokens = 'number',
  reserved_cost = 'number',
  unconfirmed_input_tokens = 'number',
  unconfirmed_output_tokens = 'number',
  unconfirmed_cost = 'number',
  has_line = 'flag',
  temporary = 'flag', -- its own limits go with its tasks
  limit_sessions = 'number',
  limit_input_tokens = 'number',
  limit_output_tokens = 'number',
  limit_cost = 'number',
  spent_at_input_tokens = 'number',
  spent_at_output_tokens = 'number',
  spent_at_cost = 'number',
})

requests.get, requests.drop = record.get, record.drop

-- Notes activity, from which the request's retention counts.
function requests.touch(request)
  local touched = current.memo.touched
  if touched[request] then return end
  touched[request] = true
  call('ZADD', key('requests'), current.now_text, request)
end

return requests
