-- A change here needs a new format, and a step in `upgrades/` that gives existing indexes the same columns.
PRAGMA page_size = 32768;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = 2;

CREATE TABLE state (
    revision INTEGER NOT NULL,  -- increases with every commit that changes a row
    needs_vacuum INTEGER NOT NULL DEFAULT 0  -- free space may still contain credentials from format 1
);
INSERT INTO state (revision) VALUES (0);

-- One model's encoding of the archive. Searches use the live one.
CREATE TABLE generations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    bundle TEXT NOT NULL,  -- the name of its directory in `bundles/`
    role TEXT UNIQUE CHECK (role IN ('live', 'next', 'previous')),  -- NULL while it is being deleted
    uid TEXT NOT NULL DEFAULT ''  -- random, so that generations of different indexes never compare equal
);

-- A directory or host. Other tables store a root and a relative path, so that a root can move.
CREATE TABLE roots (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    location TEXT NOT NULL UNIQUE
);

-- The locations that users named, with their read options, and those that they removed, with NULL.
CREATE TABLE selections (
    root INTEGER NOT NULL REFERENCES roots,
    path TEXT NOT NULL,
    options TEXT,
    PRIMARY KEY (root, path)
) WITHOUT ROWID;

CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    generation INTEGER NOT NULL REFERENCES generations,
    key TEXT NOT NULL,  -- the prefix of its tile ids; assigned once, and kept when the source moves
    root INTEGER NOT NULL REFERENCES roots,
    path TEXT NOT NULL,
    signature TEXT NOT NULL,
    recipe TEXT NOT NULL,  -- a SourceSpec
    options TEXT NOT NULL,
    catalogs TEXT,  -- JSON: the selections that list it without containing it
    mount TEXT,  -- the mount point that contained it
    rendering TEXT NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    acquired REAL,  -- Unix seconds
    tiles INTEGER NOT NULL,
    acquired_start REAL,  -- with acquired_end, the time range of a composite
    acquired_end REAL,
    files TEXT,  -- JSON: [reference, version] of each file; NULL if format 1 did not record them
    digests TEXT,  -- JSON: the XXH3-128 of each local file, by reference; NULL if not computed yet
    missing INTEGER NOT NULL DEFAULT 0,  -- the last update did not find it
    UNIQUE (key, generation)
);

-- Row ids only increase, so a FAISS segment covers exactly the rows up to its watermark.
CREATE TABLE tiles (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    generation INTEGER NOT NULL,
    source INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    col INTEGER NOT NULL,
    row INTEGER NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    footprint BLOB,
    vectors BLOB NOT NULL,
    UNIQUE (source, col, row, width, height)
);

CREATE TABLE captions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    generation INTEGER NOT NULL REFERENCES generations,
    text TEXT NOT NULL,
    vectors BLOB NOT NULL,
    UNIQUE (generation, text)
);

-- The FAISS segment on disk of each gallery.
CREATE TABLE bases (
    generation INTEGER NOT NULL REFERENCES generations ON DELETE CASCADE,
    gallery TEXT NOT NULL CHECK (gallery IN ('tiles', 'captions')),
    name TEXT NOT NULL,
    kind TEXT NOT NULL,
    watermark INTEGER NOT NULL,
    size INTEGER NOT NULL,
    trained_on INTEGER NOT NULL,
    checksum TEXT NOT NULL,
    PRIMARY KEY (generation, gallery)
);
