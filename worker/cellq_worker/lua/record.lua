-- Records a pulse, if Redis still holds the one that the caller saw.
-- KEYS: cluster, then every shard's state.
-- ARGV: the pulse that was seen, the new pulse, its log, run, server, and what is known of the shards:
--   'whole' (nothing can be missing), 'doubted' (anything may be) or ''.

local cluster = redis.call('HMGET', KEYS[1], 'pulse', 'proposed')
if (cluster[1] or '') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'pulse', ARGV[2], 'pulse_run', ARGV[4], 'pulse_server', ARGV[5])
if cluster[2] == ARGV[3] then redis.call('HDEL', KEYS[1], 'proposed', 'proposed_run') end
for at = 2, ARGV[6] == '' and 1 or #KEYS do
  if ARGV[6] == 'whole' then
    redis.call('HSET', KEYS[at], 'confirmed', ARGV[4])
  else
    redis.call('HDEL', KEYS[at], 'confirmed')
  end
end
return 1
