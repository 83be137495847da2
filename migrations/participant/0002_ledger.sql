-- Every service: the barrier's records. They are never deleted, so a late call is fenced however late.

CREATE TYPE ledger_state AS ENUM ('refused', 'tried', 'done', 'confirmed', 'cancelled');

CREATE TABLE ledger (
    tx_id          uuid PRIMARY KEY,
    -- A hash of the first call's contents. Null after an empty cancel.
    fingerprint    bigint,
    total_cents    bigint,
    mode           tx_mode NOT NULL,
    state          ledger_state NOT NULL,
    -- How often it took effect. Only mode none gets past 1.
    times          integer NOT NULL,
    customer       text COLLATE "C",
    items          json,
    refusal_code   text,
    refusal_detail text,
    CONSTRAINT at_most_once CHECK (times <= 1 OR mode = 'none')
)
-- A second phase rewrites a page's records all at once. With room beside them, it touches no index.
WITH (fillfactor = 50);

-- Mode mq: how the local transaction behind a half message ended. Its producer and the broker's
-- check-back race for the primary key.
CREATE TABLE verdicts (
    message_id uuid PRIMARY KEY,
    committed  boolean NOT NULL
);

-- The idempotency keys of restocks and deposits.
CREATE TABLE supply_keys (
    key_hash uuid PRIMARY KEY,
    amount   bigint NOT NULL
);
