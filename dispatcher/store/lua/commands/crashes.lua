-- What a supervisor reports when one of its worker processes has died, and how it learns of suspects to run apart.

local current = require('lib.current')
local workers = require('model.workers')
local suspects = require('scheduling.suspects')
local recovery = require('lifecycle.recovery')
local entry = require('commands.entry')

local define_json, ACCEPTED = entry.define_json, entry.ACCEPTED

local GROUPS_COUNTED = 8
-- Supervisors take turns, or every machine of the fleet would start processes for the same few groups.
local TURN_MS = 2000

-- Takes back a dead worker's tasks without waiting for its lease to end. The worker stays listed until `retire`, so
-- that its subagents are not without a worker while its replacement starts. The reporter has the first turn.
--   in:      {worker, how, cause?}
--   reply:   whether it is done
--   refuses: nothing
define_json('crashed', ACCEPTED, function(a)
  workers.heartbeats().isolating_until = current.now + TURN_MS
  return recovery.take_back_all(a.worker, { how = a.how, cause = a.cause })
end)

-- The groups of suspects that wait, of those that the worker could run. If it `asks`, and no other supervisor has just
-- been told to start processes for them, it is its turn.
--   in:      {worker, asks}
--   reply:   {groups, turn}
--   refuses: nothing
define_json('suspects', ACCEPTED, function(a)
  local groups = suspects.count_groups(a.worker, GROUPS_COUNTED)
  if groups == 0 or not a.asks then return { groups = groups, turn = false } end
  local beats = workers.heartbeats()
  local left = (beats.isolating_until or 0) - current.now
  local turn = left <= 0 or left > TURN_MS -- the clock may have been set back
  if turn then beats.isolating_until = current.now + TURN_MS end
  return { groups = groups, turn = turn }
end)
