-- Caches the cluster's record and keys for this run of Redis.
--
-- The loader set `nonce` before it read the bucket. If that is gone, Redis was wiped meanwhile, and may have
-- forgotten a revocation that the loader did not see. Keys and revocations are only ever added.
-- KEYS: cluster, keys, revoked, nonce. ARGV: run, id, shards, secret, number of keys, ids and keys in turn,
--   revoked ids.
-- Returns 1, 0 to try again, or -1 if this Redis serves another cluster.

local id = redis.call('HGET', KEYS[1], 'id')
if id and id ~= ARGV[2] then return -1 end
if redis.call('DEL', KEYS[4]) == 0 then return 0 end
local revoked_from = 6 + 2 * ARGV[5]
for at = 6, revoked_from - 1, 2 do redis.call('HSET', KEYS[2], ARGV[at], ARGV[at + 1]) end
for at = revoked_from, #ARGV do redis.call('SADD', KEYS[3], ARGV[at]) end
redis.call('HSET', KEYS[1], 'run', ARGV[1], 'id', ARGV[2], 'shards', ARGV[3], 'secret', ARGV[4])
return 1
