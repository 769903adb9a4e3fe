-- A worker's heartbeat: renews its leases, and reports every lease and the live workers.
--
-- KEYS: workers, cluster, then every shard's state.
-- ARGV: run, worker, lease time in ms, '1' to stay a member, why writes must be refused or '', the machine's
--   time, the cluster's time or 0 if the worker does not know it, then for each lease held: shard, holder,
--   epoch, '1' if the holder has claimed that epoch, blocked cells, the most that the log may hold now, and
--   the workspaces that carry too much.
-- Returns: the run in which the cluster's record was loaded, the live workers, a Renewal for each lease held,
--   holder, epoch, beat and released for every shard, Redis's time, and 1 if that is believed.

local run, now = ARGV[1], now_ms()
local is_on_time = believes_clock(KEYS[2], now, ARGV[6]) or believes_clock(KEYS[2], now, ARGV[7])
if is_on_time or ARGV[7] ~= '0' then redis.call('HSET', KEYS[2], 'clock', is_on_time and now or ARGV[7]) end
if ARGV[5] ~= '' then
  redis.call('HSET', KEYS[2], 'refusal', ARGV[5])
elseif ARGV[4] == '1' then
  redis.call('HDEL', KEYS[2], 'refusal')
end
if ARGV[4] == '1' then redis.call('ZADD', KEYS[1], now, ARGV[2]) else redis.call('ZREM', KEYS[1], ARGV[2]) end
-- Both sides are cut, since Redis's clock may have been set back.
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[3])
redis.call('ZREMRANGEBYSCORE', KEYS[1], now + ARGV[3], '+inf')

local function renew(state, holder, epoch, claimed, blocked, limit, crowding)
  local lease = redis.call('HMGET', state, 'holder', 'epoch', 'run', 'released', 'crowding')
  local open = lease[3] == run
  if lease[1] == holder then
    if lease[4] then return 0 end
  elseif claimed == '1' and (tonumber(lease[2]) or 0) <= tonumber(epoch) then
    -- Redis has forgotten this lease, and so perhaps commands too. Write it back, with the log closed.
    -- Another holder of the same epoch is a contender whose claim is bound to fail.
    redis.call('HDEL', state, 'run', 'released')
    open = false
  else
    return 0
  end
  redis.call('HSET', state, 'holder', holder, 'epoch', epoch, 'blocked', blocked, 'limit', limit)
  redis.call('HINCRBY', state, 'beat', 1)
  if crowding ~= (lease[5] or '') then
    charge_crowding(state, '-')
    redis.call('HSET', state, 'crowding', crowding)
    charge_crowding(state, '')
  end
  return open and 2 or 1
end

local renewals, leases = {}, {}
for at = 8, #ARGV, 7 do
  renewals[#renewals + 1] = renew(KEYS[ARGV[at] + 3], unpack(ARGV, at + 1, at + 6))
end
for at = 3, #KEYS do
  leases[#leases + 1] = redis.call('HMGET', KEYS[at], 'holder', 'epoch', 'beat', 'released')
end
local workers = redis.call('ZRANGE', KEYS[1], 0, -1)
return {redis.call('HGET', KEYS[2], 'run'), workers, renewals, leases, now, is_on_time and 1 or 0}
