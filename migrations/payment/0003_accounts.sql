-- Half of each page is left free, so that updates stay on their page and touch no index.
CREATE TABLE accounts (
    supplied_cents bigint NOT NULL,
    balance_cents  bigint NOT NULL,
    frozen_cents   bigint NOT NULL DEFAULT 0,
    spent_cents    bigint NOT NULL DEFAULT 0,
    customer       text COLLATE "C" PRIMARY KEY,
    CONSTRAINT never_overdrawn CHECK (least(balance_cents, frozen_cents, spent_cents) >= 0),
    CONSTRAINT nothing_lost CHECK (balance_cents + frozen_cents + spent_cents = supplied_cents)
) WITH (fillfactor = 50);
