"""The fixed limits of the public contract. Those that an operator may change are settings."""

REQUEST_BYTES = 16 * 2**20
BATCH_EVENTS = 10_000
# Labels, vectors, names and keys in the lists of one request. Each takes ten times the bytes that it came in.
REQUEST_ITEMS = 1_000_000
# The payloads of earlier events that one write's result shows, for events whose key was taken.
ECHO_BYTES = 2 * REQUEST_BYTES
NESTING_LEVELS = 200
CELL_BYTES = 4 * 2**30
ID_BYTES = 512
KV_KEY_BYTES = 1024
EVENT_TYPE_CHARACTERS = 128
IDEMPOTENCY_KEY_BYTES = 255
# What a listing shows of a cell is copied into its shard's catalog, so it has to stay small.
METADATA_BYTES = 4 * 2**20
QUERY_BYTES = 1024
TEXT_BYTES = 64 * 2**10
TTL_SECONDS = 100 * 365 * 86_400
# The end of the year 9999, after which a time cannot be written as RFC 3339.
LAST_MS = 253_402_300_799_000
LOCK_SECONDS = 86_400
# Of one long poll.
WAIT_SECONDS = 60
# A cell's wake-ups travel with its header, in every round that it changes in.
CELL_WAKES, CELL_QUEUES = 256, 16
# SQLite's largest integer: the bound on sequences, versions and limits in a request.
INTEGER = 2**63 - 1

RECEIPT_MS = 24 * 3_600_000
