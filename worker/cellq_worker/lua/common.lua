-- Shared by the scripts that write a shard's state. The state is a hash:
--   holder, epoch, beat, released   the lease
--   run                             the run of Redis in which the log was opened; missing while it is closed
--   confirmed                       the run of the last round; missing if entries may have been lost since
--   last, trimmed                   the IDs of the last entry and of the last trim
--   removed, removed_at             how many entries had left the log, and `trimmed` when that was counted
--   damaged                         set from when others are found to have removed entries until the next trim
--   bytes, of:<workspace>           the backlog, in all and by workspace
--   limit, share, blocked           the most that those may be, and the parked cells that take no more
--   crowding                        the workspaces that carry too much, a line each

-- A workspace that carries too much is charged more backlog than any share allows.
local CROWDING_BYTES = '1099511627776'

local function charge_crowding(state, sign)
  for workspace in string.gmatch(redis.call('HGET', state, 'crowding') or '', '[^\n]+') do
    redis.call('HINCRBY', state, 'of:' .. workspace, sign .. CROWDING_BYTES)
  end
end

local function is_below(id, other)
  local ms, counter = string.match(id, '(%d+)-(%d+)')
  local other_ms, other_counter = string.match(other, '(%d+)-(%d+)')
  if ms ~= other_ms then return tonumber(ms) < tonumber(other_ms) end
  return tonumber(counter) < tonumber(other_counter)
end

-- Counts the backlog afresh, so that no lost or repeated message can leave the counters wrong for long.
local function count_backlog(state, log)
  for _, field in ipairs(redis.call('HKEYS', state)) do
    if string.sub(field, 1, 3) == 'of:' then redis.call('HDEL', state, field) end
  end
  local total, used, last = 0, {}, nil
  repeat
    local entries = redis.call('XRANGE', log, last and '(' .. last or '-', '+', 'COUNT', 100)
    for _, entry in ipairs(entries) do
      local workspace, size = entry[2][1], #entry[2][2]
      total, used[workspace], last = total + size, (used[workspace] or 0) + size, entry[1]
    end
  until #entries < 100
  redis.call('HSET', state, 'bytes', total)
  for workspace, size in pairs(used) do redis.call('HSET', state, 'of:' .. workspace, size) end
  charge_crowding(state, '')
  return last
end

local function describe(log)
  local info, fields = {}, redis.call('XINFO', 'STREAM', log, 'FULL', 'COUNT', 1)
  for at = 1, #fields, 2 do info[fields[at]] = fields[at + 1] end
  info.removed = info['entries-added'] - info.length
  return info
end

local function count_removed(state, log)
  local trimmed = redis.call('HGET', state, 'trimmed') or ''
  redis.call('HSET', state, 'removed', describe(log).removed, 'removed_at', trimmed)
end

-- Closes the log and returns true, if it has lost entries other than by a trim. Its owner then opens it again.
local function close_if_damaged(state, log)
  local known = redis.call('HMGET', state, 'removed', 'removed_at', 'trimmed')
  -- Workers of 0.2.0 trim without counting.
  if known[2] ~= (known[3] or '') then return false end
  if redis.call('EXISTS', log) == 1 and describe(log).removed == tonumber(known[1]) then return false end
  redis.call('HSET', state, 'damaged', 1)
  redis.call('HDEL', state, 'run', 'confirmed')
  return true
end

local function holds_open(state, holder, run)
  local lease = redis.call('HMGET', state, 'holder', 'run', 'released')
  return lease[1] == holder and lease[2] == run and not lease[3]
end
