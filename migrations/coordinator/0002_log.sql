CREATE TYPE order_status AS ENUM ('pending', 'committed', 'aborted');

-- One row for each running coordinator. Only this database's clock is ever consulted.
CREATE TABLE coordinators (
    id          uuid PRIMARY KEY,
    lease_until timestamptz NOT NULL
);

-- Every list of participants that an order has started with.
CREATE TABLE flows (
    id         bigint PRIMARY KEY,
    definition text NOT NULL
);

-- Unfinished orders. The table stays small, so recovery can read all of it at every tick.
CREATE TABLE open_orders (
    id              uuid PRIMARY KEY,
    owner           uuid NOT NULL,
    flow_id         bigint NOT NULL,
    logged_at       timestamptz NOT NULL DEFAULT now(),
    accepted_at     timestamptz NOT NULL,
    mode            tx_mode NOT NULL,
    timeout_ms      integer NOT NULL,
    customer        text COLLATE "C" NOT NULL,
    items           json NOT NULL,
    faults          text,
    traceparent     text,
    -- Set once, and never changed.
    decision        order_status,
    decided_at      timestamptz,
    reason_code     text,
    reason_detail   text,
    total_cents     bigint,
    timeline        text,
    attempts        integer,
    last_error      text,
    next_retry_at   timestamptz,
    retry_requested boolean NOT NULL DEFAULT false
);

-- Finished orders. A row moves here from open_orders in one statement.
CREATE TABLE orders (
    id            uuid PRIMARY KEY,
    accepted_at   timestamptz NOT NULL,
    decided_at    timestamptz NOT NULL,
    settled_at    timestamptz NOT NULL,
    total_cents   bigint,
    mode          tx_mode NOT NULL,
    status        order_status NOT NULL,
    customer      text COLLATE "C" NOT NULL,
    items         json NOT NULL,
    reason_code   text,
    reason_detail text,
    timeline      text
);

CREATE INDEX orders_by_kind ON orders (mode, status, id);
CREATE INDEX orders_by_customer ON orders (customer, mode, status, id);

CREATE VIEW all_orders AS
SELECT id, mode, 'pending'::order_status AS status, decision, customer, items, total_cents, reason_code, reason_detail,
       accepted_at, decided_at, NULL::timestamptz AS settled_at, timeline, attempts, last_error, next_retry_at,
       flow_id, timeout_ms, logged_at, faults, traceparent
FROM open_orders
UNION ALL
SELECT id, mode, status, status, customer, items, total_cents, reason_code, reason_detail,
       accepted_at, decided_at, settled_at, timeline, NULL::integer, NULL::text, NULL::timestamptz,
       NULL::bigint, NULL::integer, NULL::timestamptz, NULL::text, NULL::text
FROM orders;

CREATE TABLE idempotency_keys (
    -- 128 bits of the SHA-256 of the customer and the key.
    key_hash    uuid PRIMARY KEY,
    order_id    uuid NOT NULL,
    fingerprint bigint NOT NULL
);

-- Timelines up to this order have been purged.
CREATE TABLE purge_cursor (through uuid NOT NULL);
INSERT INTO purge_cursor VALUES ('00000000-0000-0000-0000-000000000000');

-- The broker of mode mq. A row holds all the messages of one local transaction, until its verdict.
CREATE TABLE half_messages (
    id           uuid PRIMARY KEY,
    created_at   timestamptz NOT NULL DEFAULT now(),
    check_at     timestamptz NOT NULL DEFAULT now() + interval '1 second',
    checks       integer NOT NULL DEFAULT 0,
    producer     shop_role NOT NULL,
    destinations shop_role[] NOT NULL,
    tx_ids       uuid[] NOT NULL,
    alone        boolean[] NOT NULL,
    calls        text[] NOT NULL
);

-- They live for milliseconds: lz4 is quick enough to pay off, and the default compression is not.
DO $$
BEGIN
    ALTER TABLE half_messages
        ALTER destinations SET COMPRESSION lz4, ALTER tx_ids SET COMPRESSION lz4,
        ALTER alone SET COMPRESSION lz4, ALTER calls SET COMPRESSION lz4, SET (toast_tuple_target = 8160);
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE half_messages ALTER calls SET STORAGE EXTERNAL;
END
$$;
