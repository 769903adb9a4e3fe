-- Opens the log in this run of Redis, so that new entries come above `floor`.
-- KEYS: state, log, cluster. ARGV: run, holder, cursor, floor, backlog limit, a workspace's share of it.
-- Returns {'whole' or 'doubted', the last entry's ID}, {'trimmed', the last trim's ID}, {'lost'} for the lease,
--   or {'unpaired'} while no pulse has been recorded in this run.

local state, log = KEYS[1], KEYS[2]
local lease = redis.call('HMGET', state, 'holder', 'released', 'trimmed', 'confirmed')
if lease[1] ~= ARGV[2] or lease[2] then return {'lost'} end
if redis.call('HGET', KEYS[3], 'pulse_run') ~= ARGV[1] then return {'unpaired'} end
if lease[3] and is_below(ARGV[3], lease[3]) then return {'trimmed', lease[3]} end

if redis.call('EXISTS', log) == 0 then redis.call('XADD', log, 'MAXLEN', 0, '0-1', '', '') end
local info = redis.call('XINFO', 'STREAM', log)
for at = 1, #info, 2 do
  if info[at] == 'last-generated-id' and is_below(info[at + 1], ARGV[4]) then
    redis.call('XSETID', log, ARGV[4])
  end
end
local last = count_backlog(state, log) or '0-0'
redis.call('HSET', state, 'run', ARGV[1], 'last', last, 'limit', ARGV[5], 'share', ARGV[6])
return {lease[4] and 'whole' or 'doubted', last}
