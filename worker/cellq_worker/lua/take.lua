-- Takes a lease, if it is still as the contender saw it.
-- KEYS: state. ARGV: the holder and beat that were seen, the new holder, the new epoch.

local lease = redis.call('HMGET', KEYS[1], 'holder', 'beat')
if (lease[1] or '') ~= ARGV[1] or (lease[2] or '0') ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'holder', ARGV[3], 'epoch', ARGV[4])
redis.call('HDEL', KEYS[1], 'released')
return 1
