-- Looks over the workers and every shard at one moment, and closes each log that has lost entries.
-- KEYS: workers, cluster, then every shard's state and log. ARGV: run, lease time in ms.
-- Returns 1 or 0 for each of: a worker is alive, a log has entries, every shard has been confirmed in this
--   run, every lease is released. Then the time of the oldest entry, or with none the present; but 0 while
--   Redis's clock is not believed.

local now = now_ms()
local workers = redis.call('ZCOUNT', KEYS[1], now - ARGV[2], now + ARGV[2])
local entries, confirmed, released, oldest = 0, 1, 1, believes_clock(KEYS[2], now, 0) and now or 0
for at = 3, #KEYS, 2 do
  close_if_damaged(KEYS[at], KEYS[at + 1])
  local state = redis.call('HMGET', KEYS[at], 'confirmed', 'holder', 'released')
  if state[1] ~= ARGV[1] then confirmed = 0 end
  if state[2] and not state[3] then released = 0 end
  local first = redis.call('XRANGE', KEYS[at + 1], '-', '+', 'COUNT', 1)[1]
  if first then entries, oldest = 1, math.min(oldest, tonumber(string.match(first[1], '%d+'))) end
end
return {math.min(workers, 1), entries, confirmed, released, oldest}
