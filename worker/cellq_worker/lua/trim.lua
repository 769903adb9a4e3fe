-- Trims the log, if the caller still holds it open and it has lost no entry.
-- KEYS: state, log. ARGV: run, holder, the watermark, the ID after it.

if not holds_open(KEYS[1], ARGV[2], ARGV[1]) or close_if_damaged(KEYS[1], KEYS[2]) then return 0 end
redis.call('XTRIM', KEYS[2], 'MINID', ARGV[4])
redis.call('HSET', KEYS[1], 'trimmed', ARGV[3], 'confirmed', ARGV[1])
redis.call('HDEL', KEYS[1], 'damaged')
count_removed(KEYS[1], KEYS[2])
count_backlog(KEYS[1], KEYS[2])
return 1
