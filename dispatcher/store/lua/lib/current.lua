-- The state of the call that is running. `commands.entry` sets it anew for each call, and resets what
-- `lib.db` and `lib.records` keep for themselves.
--   ns       the namespace
--   prefix   what its keys start with: the namespace, on a cluster in braces, and a colon
--   sharded  whether the server is a cluster
--   now      the time in milliseconds, by Redis's clock;  now_text   the same in digits
--   config   the settings in force
--   paused   model or '*' -> whether it is paused
--   served   subagent -> how many workers can run it
--   outdated whether the namespace has yet to be migrated (lifecycle/migration.lua)
--   from_outside   whether the caller is another client than this package, such as redis-cli
--   memo     whatever a module wants to work out only once in a call

return {}
