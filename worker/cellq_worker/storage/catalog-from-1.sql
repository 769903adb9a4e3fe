-- What a catalog of format 1 needs, before catalog.sql gives it the new tables.
ALTER TABLE listed ADD COLUMN updated_ms INTEGER NOT NULL DEFAULT 0;
ALTER TABLE listed ADD COLUMN position INTEGER NOT NULL DEFAULT 0;
ALTER TABLE listed ADD COLUMN stamp INTEGER NOT NULL DEFAULT 0;
ALTER TABLE listed ADD COLUMN idle_ms INTEGER;
ALTER TABLE listed ADD COLUMN ttl_ms INTEGER;
UPDATE listed SET
    cell = CAST(substr(cell, 1, length(cell) - 1) || ',"idle_seconds":null}' AS BLOB),
    updated_ms = ifnull(round(1000 * unixepoch(CAST(cell AS TEXT) ->> 'updated_at', 'subsec')), created_ms),
    position = ifnull((SELECT position FROM cells WHERE cells.name = listed.name), 0),
    stamp = rowid,
    ttl_ms = expires_ms;
UPDATE listed SET idle_ms = max(updated_ms, ifnull((SELECT created >> 20 FROM cells WHERE name = listed.name), 0))
    WHERE kind != 'documents';
INSERT OR IGNORE INTO chores SELECT name, 'adopt', 0 FROM cells WHERE created AND id GLOB char(31) || 'memory/*';
