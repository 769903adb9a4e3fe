-- Redis's clock gives each log entry its time, and a log's time never goes back. So one entry that is logged
-- while the clock is wrong would upset locks, timers and expiry for as long as the clock was ahead.
--
-- The clock is believed while it is near the cluster's field `clock`, which heartbeats keep up to date. With no
-- workers, and after a correction, it is believed if the caller's own clock agrees with it.

local CLOCK_SLACK_MS = 60000

local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function believes_clock(cluster, now, caller_ms)
  if math.abs(now - (tonumber(redis.call('HGET', cluster, 'clock')) or 0)) <= CLOCK_SLACK_MS then return true end
  if math.abs(now - tonumber(caller_ms)) > CLOCK_SLACK_MS then return false end
  redis.pcall('HSET', cluster, 'clock', now)
  return true
end
