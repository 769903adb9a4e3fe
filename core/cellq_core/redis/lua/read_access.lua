-- KEYS: cluster, keys, revoked. ARGV: the connection's run.
-- Returns the cluster's id and secret, its keys and the revoked ids, or nothing if they are from another run.

local cluster = redis.call('HMGET', KEYS[1], 'run', 'id', 'secret')
if cluster[1] ~= ARGV[1] then return false end
return {cluster[2], cluster[3], redis.call('HVALS', KEYS[2]), redis.call('SMEMBERS', KEYS[3])}
