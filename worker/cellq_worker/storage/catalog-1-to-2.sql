-- What a catalog of format 1 needs, before catalog.sql gives it the new tables.
ALTER TABLE listed ADD COLUMN updated_ms INTEGER NOT NULL DEFAULT 0;
ALTER TABLE listed ADD COLUMN position INTEGER NOT NULL DEFAULT 0;
ALTER TABLE listed ADD COLUMN stamp INTEGER NOT NULL DEFAULT 0;
UPDATE listed SET
    updated_ms = ifnull(round(1000 * unixepoch(CAST(cell AS TEXT) ->> 'updated_at', 'subsec')), created_ms),
    position = ifnull((SELECT position FROM cells WHERE cells.name = listed.name), 0),
    stamp = rowid;
