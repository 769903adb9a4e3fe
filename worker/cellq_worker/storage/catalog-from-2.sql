-- Brings a catalog of format 2 to format 3. That did not say why a cell is in the trash, so one with an owner is
-- taken for a deleted user's, as in `cell.state.Trashed`.
ALTER TABLE listed ADD COLUMN ttl_ms INTEGER;
UPDATE listed SET ttl_ms = expires_ms WHERE expires_ms > 0 AND CAST(cell AS TEXT) ->> 'idle_seconds' IS NULL;
ALTER TABLE trash ADD COLUMN cause TEXT NOT NULL DEFAULT 'deleted';
ALTER TABLE trash ADD COLUMN ttl_ms INTEGER;
ALTER TABLE trash ADD COLUMN kind TEXT NOT NULL DEFAULT '';
ALTER TABLE trash ADD COLUMN forked_from TEXT;
ALTER TABLE trash ADD COLUMN ancestors TEXT NOT NULL DEFAULT '[]';
ALTER TABLE trash ADD COLUMN is_latest INTEGER NOT NULL DEFAULT 0;
UPDATE trash SET
    cause = CASE WHEN caller_id IS NOT NULL THEN 'caller' WHEN shown.expires_ms <= deleted_ms THEN 'idle' ELSE 'deleted' END,
    ttl_ms = iif(shown.json ->> 'idle_seconds' IS NULL, shown.expires_ms, NULL),
    kind = shown.json ->> 'kind',
    forked_from = shown.json ->> '$.forked_from.cell_id',
    is_latest = deleted_ms = (SELECT max(deleted_ms) FROM trash AS other WHERE other.name = trash.name)
        AND NOT EXISTS (SELECT 1 FROM listed WHERE listed.name = trash.name AND listed.expires_ms IS NOT 0)
FROM (
    SELECT rowid AS number, CAST(cell AS TEXT) AS json,
        round(1000 * unixepoch(CAST(cell AS TEXT) ->> 'expires_at', 'subsec')) AS expires_ms
    FROM trash) AS shown
WHERE shown.number = trash.rowid;
