CREATE TABLE IF NOT EXISTS points (
    customer text PRIMARY KEY,
    pending  bigint NOT NULL CHECK (pending >= 0),
    earned   bigint NOT NULL CHECK (earned >= 0)
);

-- One row for each transaction, kept for good: it is what fences a late try off.
CREATE TABLE IF NOT EXISTS barrier (
    tx_id    uuid PRIMARY KEY,
    state    text NOT NULL DEFAULT 'new',
    customer text NOT NULL DEFAULT '',
    points   bigint NOT NULL DEFAULT 0
);
