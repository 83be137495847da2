//! Stock prices a basket and hands out its items.

mod routes;

use serde::{Deserialize, Serialize};
use sqlx::migrate::Migrator;
use txshop_barrier::{Answer, Applied, BatchService, BatchTx, Call, Problem, Wait, Work};
use txshop_common::{
    ShopService,
    counters::{Demand, Rows, Table},
    required,
};
use txshop_protocol::fingerprint;
use txshop_runtime::db::Pool;
use txshop_types::{
    Amount, Basket, Body, Role, Total,
    refusal::{AMOUNT_TOO_LARGE, OUT_OF_STOCK, UNKNOWN_SKU},
};
use utoipa_axum::router::OpenApiRouter;

const SELECT: &str = "SELECT sku, available, price_cents FROM products WHERE sku = ANY($1) ORDER BY sku";

const UPDATE: &str = "
    UPDATE products SET available = available - (held + taken), frozen = frozen + held, sold = sold + taken
    FROM (SELECT unnest($1::text[]), unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[]), unnest($5::int8[]))
        AS change (name, held, taken, seen, price)
    WHERE sku = ANY($1) AND sku = name AND available >= held + taken
      AND (available <> seen OR price_cents <> price) IS NOT TRUE";

#[derive(Serialize, Deserialize)]
pub struct Sale {
    items: Basket,
}

pub struct Stock(Table);

impl Default for Stock {
    fn default() -> Self {
        Self(Table::new(SELECT, UPDATE))
    }
}

impl BatchService for Stock {
    type Payload = Sale;
    type Pending = ();

    const BRANCH: &str = "stock";

    fn payload(&self, call: &Call) -> Result<(Sale, i64), Problem> {
        let items = required("items", call.body.parse::<Body>()?.items)?;
        let fingerprint = fingerprint(&((), items.totals(), ()));
        Ok((Sale { items }, fingerprint))
    }

    async fn apply(&self, tx: &mut BatchTx<'_>, work: &[Work<'_, Sale>], wait: &Wait) -> Result<Vec<Applied>, Problem> {
        self.0.apply(tx, work, wait, |sale| sale.items.totals(), sell).await
    }
}

fn sell(work: &Work<Sale>, wanted: &Demand, products: &Rows) -> Answer {
    let mut total = Some(0_i64);
    for item in work.payload.items.iter() {
        let Some(product) = products.get(&item.sku) else {
            return Answer::no(UNKNOWN_SKU, &format!("there is no product {}", item.sku));
        };
        total = total.and_then(|total| total.checked_add(product.price_cents?.checked_mul(item.quantity.get())?));
    }
    let Some(total_cents) = total.and_then(Amount::new) else {
        return Answer::no(AMOUNT_TOO_LARGE, &format!("the total is over {} cents", i64::MAX));
    };
    // A quote takes nothing.
    for &(sku, wanted) in wanted.iter().filter(|_| work.effect.is_some()) {
        let left = products.get(sku).map_or(0, |product| product.available);
        if left < wanted {
            return Answer::no(OUT_OF_STOCK, &format!("{sku}: wanted {wanted}, {left} left"));
        }
    }
    Answer::yes(Total { total_cents })
}

impl ShopService for Stock {
    const ROLE: Role = Role::Stock;
    const REFUSALS: &[&str] = &[OUT_OF_STOCK, UNKNOWN_SKU, AMOUNT_TOO_LARGE];

    const SEED: &str = "
        INSERT INTO products (sku, price_cents, supplied, available)
        SELECT sku, price_cents, quantity, quantity
        FROM (VALUES ('book', 1200, 1000000), ('pen', 150, 1000000), ('ticket', 2500, 10), ('unicorn', 9900, 0))
            AS seed (sku, price_cents, quantity)
        WHERE NOT EXISTS (SELECT FROM products WHERE products.sku = seed.sku)
        ON CONFLICT DO NOTHING";

    const CARRY_OVER: &str = "
        INSERT INTO forgotten
        SELECT line.sku, sum(line.quantity::numeric * times) FROM records, json_to_recordset(items) AS line (sku text, quantity int8)
        WHERE tx_id = ANY($1) AND state IN ('done', 'confirmed') GROUP BY 1
        ON CONFLICT (sku) DO UPDATE SET sold = forgotten.sold + excluded.sold";
    const IMBALANCES: &str = r#"
        WITH recorded AS (
            SELECT sku, sum(quantity) FILTER (WHERE is_held) AS frozen, sum(quantity) FILTER (WHERE NOT is_held) AS sold
            FROM (SELECT line.sku COLLATE "C", line.quantity::numeric * times, state = 'tried'
                  FROM records, json_to_recordset(items) AS line (sku text, quantity int8)
                  WHERE state IN ('tried', 'done', 'confirmed')
                  UNION ALL SELECT sku, sold, false FROM forgotten) AS taken (sku, quantity, is_held)
            GROUP BY sku
        )
        SELECT format('product %s has %s available, %s frozen and %s sold of %s supplied; its records say %s frozen and %s sold',
                      sku, available, products.frozen, products.sold, supplied,
                      coalesce(recorded.frozen, 0), coalesce(recorded.sold, 0))
        FROM products FULL JOIN recorded USING (sku)
        WHERE (products.frozen, products.sold, supplied) IS DISTINCT FROM
              (coalesce(recorded.frozen, 0), coalesce(recorded.sold, 0), available::numeric + products.frozen + products.sold)
           OR available < 0
        LIMIT 100"#;

    fn migrations() -> &'static Migrator {
        static MIGRATIONS: Migrator = sqlx::migrate!("../../migrations/stock");
        &MIGRATIONS
    }

    fn routes() -> OpenApiRouter<Pool> {
        routes::all()
    }
}
