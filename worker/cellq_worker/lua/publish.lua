-- Publishes results and live events, if the worker still holds open every shard that they come from.
-- KEYS: those shards' states. ARGV: run, the holder for each key, then channels and messages in turn.
-- Returns 0, or the index of a shard that failed the check.

for at = 1, #KEYS do
  local lease = redis.call('HMGET', KEYS[at], 'holder', 'run')
  if lease[1] ~= ARGV[at + 1] or lease[2] ~= ARGV[1] then return at end
end
for at = #KEYS + 2, #ARGV, 2 do redis.call('PUBLISH', ARGV[at], ARGV[at + 1]) end
return 0
