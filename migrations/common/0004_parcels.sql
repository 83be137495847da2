-- The messages of one transaction for one destination, as one row. Nearly every parcel is delivered
-- and deleted whole. What is left of one when it falls due is moved to `messages`, a row for each.
CREATE TABLE parcels (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at  timestamptz NOT NULL DEFAULT now(),
    due_at      timestamptz NOT NULL,
    destination shop_role NOT NULL,
    alone       boolean NOT NULL,
    -- Which of them have been delivered. Null until an attempt has left some behind.
    taken       boolean[],
    tx_ids      uuid[] NOT NULL,
    calls       text[] NOT NULL
) WITH (toast_tuple_target = 8160);

-- They live for milliseconds: lz4 is quick enough to pay off, and the default compression is not.
DO $$
BEGIN
    ALTER TABLE parcels ALTER tx_ids SET COMPRESSION lz4, ALTER calls SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE parcels ALTER calls SET STORAGE EXTERNAL;
END
$$;

CREATE VIEW undelivered_messages AS
SELECT tx_id, created_at, due_at, destination, attempts, call, last_error FROM messages
UNION ALL
SELECT tx_id, created_at, due_at, destination, 0, call, NULL
FROM parcels, unnest(tx_ids, calls, taken) AS packed (tx_id, call, is_taken)
WHERE is_taken IS NOT TRUE;
