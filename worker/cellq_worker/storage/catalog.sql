-- A shard's catalog. With the replicas it names, it is all that the shard needs to start again.
-- A catalog of format 1 is brought up to date by catalog-from-1.sql and then this; one of format 2 by catalog-from-2.sql.

CREATE TABLE IF NOT EXISTS shard (
    number INTEGER NOT NULL,
    -- Every command up to here is in its cell's replica, or in `commands`.
    watermark INTEGER NOT NULL DEFAULT 0,
    -- No replica named here holds a later position.
    highest INTEGER NOT NULL DEFAULT 0,
    -- Cells scrubbed since the last purge, and the time of the first of them.
    scrubbed_cells INTEGER NOT NULL DEFAULT 0,
    scrubbed_ms INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE IF NOT EXISTS cells (
    name TEXT PRIMARY KEY,
    workspace TEXT NOT NULL,
    id TEXT NOT NULL,
    -- Restored at `txid`, the replica under `prefix` holds at least `position`.
    prefix TEXT NOT NULL,
    txid INTEGER NOT NULL,
    position INTEGER NOT NULL,
    -- The replica holds no byte that was erased at or below this position.
    scrubbed INTEGER NOT NULL,
    -- When to scrub what was erased since, or NULL if nothing was.
    scrub_ms INTEGER,
    -- The position that created the cell, or 0 for a tombstone.
    created INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS cells_to_scrub ON cells (scrub_ms) WHERE scrub_ms IS NOT NULL;
CREATE INDEX IF NOT EXISTS tombstones ON cells (position) WHERE created = 0;

-- What listings filter on and show, for each cell that callers can see. A deleted one has only its id, and
-- an `expires_ms` of 0, so that the feed alone shows it.
CREATE TABLE IF NOT EXISTS listed (
    name TEXT NOT NULL UNIQUE,
    workspace TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    id TEXT NOT NULL,
    kind TEXT NOT NULL,
    caller_id TEXT,
    outcome TEXT NOT NULL,
    forked_from TEXT,
    expires_ms INTEGER,
    cell BLOB NOT NULL,
    updated_ms INTEGER NOT NULL,
    -- The position of its last change, and its place in the feed.
    position INTEGER NOT NULL,
    stamp INTEGER NOT NULL,
    -- Since when it has been idle, if it follows its workspace's default.
    idle_ms INTEGER,
    -- When its TTL runs out. `expires_ms` may be sooner, by its idle time.
    ttl_ms INTEGER
);
CREATE INDEX IF NOT EXISTS listed_active ON listed (workspace, updated_ms, name);
CREATE INDEX IF NOT EXISTS listed_changes ON listed (workspace, stamp);
CREATE INDEX IF NOT EXISTS listed_deletions ON listed (expires_ms) WHERE expires_ms = 0;
CREATE INDEX IF NOT EXISTS listed_newest ON listed (workspace, created_ms, name);
CREATE INDEX IF NOT EXISTS listed_callers ON listed (workspace, caller_id, created_ms, name)
    WHERE caller_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS listed_forks ON listed (workspace, forked_from, created_ms, name)
    WHERE forked_from IS NOT NULL;
CREATE INDEX IF NOT EXISTS listed_stores ON listed (workspace, created_ms, name) WHERE kind = 'documents';

-- Deleted cells that are still in their files. An id may have several.
CREATE TABLE IF NOT EXISTS trash (
    name TEXT NOT NULL,
    workspace TEXT NOT NULL,
    id TEXT NOT NULL,
    caller_id TEXT,
    deleted_ms INTEGER NOT NULL,
    cell BLOB NOT NULL,
    -- A listing shows `ttl` in its place once `ttl_ms` has passed, unless it is `caller`.
    cause TEXT NOT NULL,
    ttl_ms INTEGER,
    kind TEXT NOT NULL,
    forked_from TEXT,
    -- As in `ancestors`, in a JSON array.
    ancestors TEXT NOT NULL,
    -- Whether no later cell has had its id.
    is_latest INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS trash_names ON trash (name);

-- The highest stamp of a row that has left `listed`. A reader of the feed that is below it has missed that.
CREATE TABLE IF NOT EXISTS forgotten (workspace TEXT PRIMARY KEY, stamp INTEGER NOT NULL) WITHOUT ROWID;

-- The cells that each fork's parent descends from.
CREATE TABLE IF NOT EXISTS ancestors (name TEXT, ancestor TEXT, PRIMARY KEY (name, ancestor)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS ancestors_descendants ON ancestors (ancestor);

-- The runs that each adopted LangGraph thread may have, as `cell.thread.runs` writes them.
CREATE TABLE IF NOT EXISTS runs (name TEXT PRIMARY KEY, runs BLOB NOT NULL);

-- Commands at or below the watermark. Those with no name are dead letters. One at or below its cell's position
-- in `cells` is covered, and stays only until the next rewrite. Rows are added at the end and have no index, so
-- that a round changes few pages.
CREATE TABLE IF NOT EXISTS commands (position INTEGER PRIMARY KEY, name TEXT NOT NULL, message BLOB NOT NULL);

-- Cells that are ahead of their replica or have none, and those that were live when they got it.
CREATE TABLE IF NOT EXISTS outlines (
    name TEXT NOT NULL UNIQUE,
    workspace TEXT NOT NULL,
    id TEXT NOT NULL,
    -- The cell's commands up to here have been answered.
    position INTEGER NOT NULL,
    -- When the cell must have a replica, because of an erasure or a seed.
    due_ms INTEGER,
    -- `cell.Outline` at that position, in msgpack; NULL if it is too long.
    outline BLOB
);

-- One row, once an owner has written it. A command up to here may have killed a worker.
CREATE TABLE IF NOT EXISTS doubts (position INTEGER NOT NULL);

-- Background work that cells ask for.
CREATE TABLE IF NOT EXISTS chores (
    name TEXT NOT NULL,
    chore TEXT NOT NULL,
    due_ms INTEGER NOT NULL,
    PRIMARY KEY (name, chore)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS chores_due ON chores (chore, due_ms);
INSERT OR IGNORE INTO chores SELECT name, 'adopt', created_ms FROM listed WHERE kind = 'langgraph';

-- What jobs may delete. `erasures` counts the erasures that are complete once this item is gone.
CREATE TABLE IF NOT EXISTS garbage (path TEXT PRIMARY KEY, erasures INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID;

-- The objects that are the shard's search index.
CREATE TABLE IF NOT EXISTS segments (path TEXT PRIMARY KEY) WITHOUT ROWID;

-- The cells that have wake-ups, a row for each of their queues. `cell.duty.Queued` explains the last columns.
CREATE TABLE IF NOT EXISTS queued (
    name TEXT NOT NULL,
    workspace TEXT NOT NULL,
    id TEXT NOT NULL,
    queue TEXT NOT NULL,
    ready_ms INTEGER,
    due_ms INTEGER,
    has_failed INTEGER NOT NULL,
    running_until_ms INTEGER NOT NULL,
    claim TEXT,
    PRIMARY KEY (name, queue)
) WITHOUT ROWID;
