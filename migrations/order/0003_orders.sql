-- An order is its barrier record, so the two cannot disagree.
CREATE VIEW orders AS
SELECT tx_id AS id, customer, items, total_cents, mode,
       CASE
           WHEN state IN ('refused', 'cancelled') THEN 'cancelled'
           WHEN state = 'confirmed' OR mode IN ('saga', 'none') THEN 'placed'
           ELSE 'pending'
       END AS status
FROM ledger
WHERE items IS NOT NULL;
