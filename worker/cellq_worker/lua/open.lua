-- Opens the log in this run of Redis, so that new entries come above `floor`.
-- KEYS: state, log, cluster. ARGV: run, holder, cursor, floor, backlog limit, a workspace's share of it, '1' if
--   the holder has opened the log in this run before.
-- Returns {'whole', 'doubted' or 'damaged', the last entry's ID}, {'trimmed', the last trim's ID}, {'lost'} for
--   the lease, or {'unpaired'} while no pulse has been recorded in this run.

local state, log = KEYS[1], KEYS[2]
local lease = redis.call('HMGET', state, 'holder', 'released', 'trimmed', 'confirmed')
if lease[1] ~= ARGV[2] or lease[2] then return {'lost'} end
if redis.call('HGET', KEYS[3], 'pulse_run') ~= ARGV[1] then return {'unpaired'} end
if lease[3] and is_below(ARGV[3], lease[3]) then return {'trimmed', lease[3]} end

close_if_damaged(state, log)
-- The state has gone without a restart, as in a flush.
if ARGV[7] == '1' and redis.call('HEXISTS', state, 'removed') == 0 then redis.call('HSET', state, 'damaged', 1) end

if redis.call('EXISTS', log) == 0 then redis.call('XADD', log, 'MAXLEN', 0, '0-1', '', '') end
local info = describe(log)
local highest = is_below(info['last-generated-id'], ARGV[4]) and ARGV[4] or info['last-generated-id']
-- A log that a sender makes anew has had no entry removed. This one must differ from it.
redis.call('XSETID', log, highest, 'ENTRIESADDED', info.length + math.max(info.removed, 1))
count_removed(state, log)
local last = count_backlog(state, log) or '0-0'
redis.call('HSET', state, 'run', ARGV[1], 'last', last, 'limit', ARGV[5], 'share', ARGV[6])
if redis.call('HEXISTS', state, 'damaged') == 1 then return {'damaged', last} end
return {lease[4] and 'whole' or 'doubted', last}
