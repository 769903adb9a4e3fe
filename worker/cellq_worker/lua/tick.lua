-- Logs an entry that means nothing, and returns its ID. It moves an idle shard's watermark up to the present.
--
-- Redis frees trimmed entries only with the whole node that holds them, and writes nodes to its AOF as they
-- are. A tick is larger than a node, so no entry before it shares a node with one after it.
-- KEYS: state, log, cluster. ARGV: run, holder, the cluster's time as the worker knows it.

if not holds_open(KEYS[1], ARGV[2], ARGV[1]) then return false end
if not believes_clock(KEYS[3], now_ms(), ARGV[3]) then return false end
return redis.call('XADD', KEYS[2], '*', '', string.rep(' ', 8192))
