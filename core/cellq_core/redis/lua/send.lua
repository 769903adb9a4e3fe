-- Logs writes and publishes requests: all that one sender has waiting, for any shards.
--
-- KEYS: the cluster, then the state and the log of each shard in the batch.
-- ARGV: the connection's run, the sender's time, then four values a message: the index in KEYS of its shard's
--   state (0 for none), the channel of a request ('' for a write), the workspace and cell name of a write
--   joined by a NUL, and the message.
-- Returns a letter a message: (s)ent, the log is (c)losed, (n)obody listens, Redis is out of (m)emory,
--   the cluster (r)efuses writes, Redis has the wrong (t)ime, or the backlog is too long for the (f)ull shard,
--   this (w)orkspace or this (p)arked cell. After the letters comes the cluster's refusal, if it has one.

local shards, outcomes = {}, {}
local refusal = redis.call('HGET', KEYS[1], 'refusal')
local is_on_time = believes_clock(KEYS[1], now_ms(), ARGV[2])

local function shard_at(index)
  local shard = shards[index]
  if not shard then
    local state = redis.call('HMGET', KEYS[index], 'run', 'last', 'bytes', 'limit', 'share', 'blocked')
    shard = {
      open = state[1] == ARGV[1], last = state[2] or '0-0', bytes = tonumber(state[3]) or 0,
      limit = tonumber(state[4]), share = tonumber(state[5]), blocked = state[6] or '', used = {},
    }
    shards[index] = shard
  end
  return shard
end

local function write(index, target, message)
  if refusal then return 'r' end
  if not is_on_time then return 't' end
  local shard = shard_at(index)
  if not shard.open then return 'c' end
  local workspace = string.sub(target, 1, -34)
  local used = shard.used[workspace] or tonumber(redis.call('HGET', KEYS[index], 'of:' .. workspace)) or 0
  if shard.bytes >= shard.limit then return 'f' end
  if used >= shard.share then return 'w' end
  if shard.blocked ~= '' and string.find(shard.blocked, string.sub(target, -32), 1, true) then return 'p' end
  local id = redis.pcall('XADD', KEYS[index + 1], '*', workspace, message)
  if type(id) == 'table' then
    if string.sub(id.err, 1, 3) == 'OOM' then return 'm' end
    error(id)
  end
  shard.last = id
  shard.bytes, shard.used[workspace] = shard.bytes + #message, used + #message
  return 's'
end

for at = 3, #ARGV, 4 do
  local index, channel, message = tonumber(ARGV[at]), ARGV[at + 1], ARGV[at + 3]
  if channel == '' then
    outcomes[#outcomes + 1] = write(index, ARGV[at + 2], message)
  else
    -- A request to a shard carries the log's last position, so that its answer follows all before it.
    if index > 0 then message = shard_at(index).last .. ' ' .. message end
    outcomes[#outcomes + 1] = redis.call('PUBLISH', channel, message) > 0 and 's' or 'n'
  end
end

for index, shard in pairs(shards) do
  for workspace, used in pairs(shard.used) do
    redis.call('HSET', KEYS[index], 'last', shard.last, 'bytes', shard.bytes, 'of:' .. workspace, used)
  end
  -- While Redis's clock is behind the log, only the counter rises. A position has 20 bits for it.
  local dash = string.find(shard.last, '-', 1, true)
  if #shard.last - dash > 5 and next(shard.used) then
    redis.call('XSETID', KEYS[index + 1], string.format('%d-0', string.sub(shard.last, 1, dash - 1) + 1))
  end
end

return table.concat(outcomes) .. (refusal or '')
