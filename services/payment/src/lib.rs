//! Payment charges a customer's account.

mod routes;

use serde::{Deserialize, Serialize};
use sqlx::migrate::Migrator;
use txshop_barrier::{Answer, Applied, BatchService, BatchTx, Call, Problem, Wait, Work};
use txshop_common::{
    ShopService,
    counters::{Demand, Rows, Table},
    required,
};
use txshop_protocol::{Name, Outcome, fingerprint};
use txshop_runtime::db::Pool;
use txshop_types::{
    Amount, Body, Role,
    refusal::{INSUFFICIENT_FUNDS, UNKNOWN_CUSTOMER},
};
use utoipa_axum::router::OpenApiRouter;

const SELECT: &str =
    "SELECT customer, balance_cents, NULL::int8 FROM accounts WHERE customer = ANY($1) ORDER BY customer";

const UPDATE: &str = "
    UPDATE accounts
    SET balance_cents = balance_cents - (held + taken), frozen_cents = frozen_cents + held, spent_cents = spent_cents + taken
    FROM (SELECT unnest($1::text[]), unnest($2::int8[]), unnest($3::int8[]), unnest($4::int8[])) AS change (name, held, taken, seen)
    WHERE customer = ANY($1) AND customer = name AND balance_cents >= held + taken AND (balance_cents <> seen) IS NOT TRUE";

#[derive(Serialize, Deserialize)]
pub struct Charge {
    customer: Name,
    total_cents: Amount,
}

pub struct Payment(Table);

impl Default for Payment {
    fn default() -> Self {
        Self(Table::new(SELECT, UPDATE))
    }
}

impl BatchService for Payment {
    type Payload = Charge;
    type Pending = ();

    const BRANCH: &str = "payment";

    fn payload(&self, call: &Call) -> Result<(Charge, i64), Problem> {
        let body: Body = call.body.parse()?;
        let (customer, total_cents) =
            (required("customer", body.customer)?, required("total_cents", body.total_cents)?);
        let fingerprint = fingerprint(&(&customer, (), total_cents));
        Ok((Charge { customer, total_cents }, fingerprint))
    }

    async fn apply(
        &self,
        tx: &mut BatchTx<'_>,
        work: &[Work<'_, Charge>],
        wait: &Wait,
    ) -> Result<Vec<Applied>, Problem> {
        self.0.apply(tx, work, wait, |charge| vec![(&charge.customer, charge.total_cents.get())], charge).await
    }
}

fn charge(work: &Work<Charge>, _: &Demand, accounts: &Rows) -> Answer {
    let (customer, total_cents) = (&work.payload.customer, work.payload.total_cents);
    match accounts.get(customer).map(|account| account.available) {
        None => Answer::no(UNKNOWN_CUSTOMER, &format!("there is no account {customer}")),
        Some(balance) if balance < total_cents.get() => {
            Answer::no(INSUFFICIENT_FUNDS, &format!("{customer}: needs {} cents, has {balance}", total_cents.get()))
        }
        Some(_) => Outcome::Applied.into(),
    }
}

impl ShopService for Payment {
    const ROLE: Role = Role::Payment;
    const REFUSALS: &[&str] = &[INSUFFICIENT_FUNDS, UNKNOWN_CUSTOMER];

    const SEED: &str = "
        INSERT INTO accounts (customer, supplied_cents, balance_cents)
        SELECT customer, cents, cents
        FROM (VALUES ('alice', 10000000000), ('bob', 5000), ('carol', 0)) AS seed (customer, cents)
        WHERE NOT EXISTS (SELECT FROM accounts WHERE accounts.customer = seed.customer)
        ON CONFLICT DO NOTHING";

    const CARRY_OVER: &str = "
        INSERT INTO forgotten
        SELECT customer, sum(total_cents::numeric * times) FROM records
        WHERE tx_id = ANY($1) AND state IN ('done', 'confirmed') GROUP BY customer
        ON CONFLICT (customer) DO UPDATE SET spent = forgotten.spent + excluded.spent";
    const IMBALANCES: &str = "
        WITH recorded AS (
            SELECT customer, sum(cents) FILTER (WHERE is_held) AS frozen, sum(cents) FILTER (WHERE NOT is_held) AS spent
            FROM (SELECT customer, total_cents::numeric * times, state = 'tried' FROM records
                  WHERE state IN ('tried', 'done', 'confirmed')
                  UNION ALL SELECT customer, spent, false FROM forgotten) AS taken (customer, cents, is_held)
            GROUP BY customer
        )
        SELECT format('account %s has %s cents, %s frozen and %s spent of %s supplied; its records say %s frozen and %s spent',
                      customer, balance_cents, frozen_cents, spent_cents, supplied_cents,
                      coalesce(frozen, 0), coalesce(spent, 0))
        FROM accounts FULL JOIN recorded USING (customer)
        WHERE (frozen_cents, spent_cents, supplied_cents) IS DISTINCT FROM
              (coalesce(frozen, 0), coalesce(spent, 0), balance_cents::numeric + frozen_cents + spent_cents)
           OR balance_cents < 0
        LIMIT 100";

    fn migrations() -> &'static Migrator {
        static MIGRATIONS: Migrator = sqlx::migrate!("../../migrations/payment");
        &MIGRATIONS
    }

    fn routes() -> OpenApiRouter<Pool> {
        routes::all()
    }
}
