-- Trims the log, if the caller still holds it open.
-- KEYS: state, log. ARGV: run, holder, the watermark, the ID after it.

if not holds_open(KEYS[1], ARGV[2], ARGV[1]) then return 0 end
redis.call('XTRIM', KEYS[2], 'MINID', ARGV[4])
redis.call('HSET', KEYS[1], 'trimmed', ARGV[3], 'confirmed', ARGV[1])
count_backlog(KEYS[1], KEYS[2])
return 1
