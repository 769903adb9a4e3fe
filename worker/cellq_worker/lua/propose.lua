-- Agrees on the id of a new log, if Redis still holds the pulse that the caller saw.
-- KEYS: cluster, then every shard's state and log. ARGV: that pulse, an id, '1' to start afresh, run.
-- Returns the id of whoever was first in this run, or false.

if (redis.call('HGET', KEYS[1], 'pulse') or '') ~= ARGV[1] then return false end
if ARGV[3] == '1' then
  -- Another log has had the bucket. This one's positions, leases and copy of the API keys are out of date.
  for at = 3, #KEYS, 2 do
    if redis.call('XLEN', KEYS[at]) > 0 then return false end
  end
  for at = 2, #KEYS do redis.call('DEL', KEYS[at]) end
  redis.call('HDEL', KEYS[1], 'run', 'pulse_run')
end
if redis.call('HGET', KEYS[1], 'proposed_run') ~= ARGV[4] then
  redis.call('HSET', KEYS[1], 'proposed', ARGV[2], 'proposed_run', ARGV[4])
end
return redis.call('HGET', KEYS[1], 'proposed')
