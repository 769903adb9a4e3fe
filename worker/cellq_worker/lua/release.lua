-- KEYS: state. ARGV: holder, its latest epoch.

if redis.call('HGET', KEYS[1], 'holder') == ARGV[1] then
  redis.call('HSET', KEYS[1], 'released', 1, 'epoch', ARGV[2])
end
