-- Half of each page is left free, so that updates stay on their page and touch no index.
CREATE TABLE products (
    price_cents bigint NOT NULL CHECK (price_cents >= 0),
    supplied    bigint NOT NULL,
    available   bigint NOT NULL,
    frozen      bigint NOT NULL DEFAULT 0,
    sold        bigint NOT NULL DEFAULT 0,
    sku         text COLLATE "C" PRIMARY KEY,
    CONSTRAINT never_oversold CHECK (least(available, frozen, sold) >= 0),
    CONSTRAINT nothing_lost CHECK (available + frozen + sold = supplied)
) WITH (fillfactor = 50);
