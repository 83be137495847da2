//! The rows that calls draw on, such as products or accounts: locked for a batch, changed in memory,
//! and written back once. A hot row is therefore one update a batch.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use sqlx::{AssertSqlSafe, FromRow, PgConnection, postgres::PgRow};
use txshop_runtime::db::column;
use txshop_wire::{Code, Name, Problem};

use crate::barrier::Effect;

/// A service's statements about its rows.
#[derive(Clone, Copy)]
pub struct HoldingsSql {
    /// Gives name, available, frozen, taken and price for the names in `$1`, in order of name.
    pub select: &'static str,
    /// Takes arrays of name, available, frozen and taken.
    pub update: &'static str,
    /// Describes the first rows whose counters differ from the sums of the ledger.
    pub imbalances: &'static str,
}

#[derive(Debug)]
pub struct Holding {
    name: Name,
    pub available: i64,
    frozen: i64,
    taken: i64,
    /// Of one unit, for rows that are sold.
    pub price_cents: Option<i64>,
    changed: bool,
}

/// By position, since finding five columns by name for every row shows in a profile.
impl FromRow<'_, PgRow> for Holding {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let (name, available, frozen, taken, price_cents) = FromRow::from_row(row)?;
        Ok(Self { name, available, frozen, taken, price_cents, changed: false })
    }
}

/// What to do about rows that someone else has locked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Locking {
    Skip,
    /// Wait for this row while holding no other, and then skip.
    After(Name),
    /// Wait for each in turn. It holds up the users of the earlier rows, but it cannot starve.
    InOrder,
}

pub(crate) struct Table {
    pub sql: HoldingsSql,
    select_waiting: Arc<str>,
    select_skipping: Arc<str>,
}

#[derive(Default)]
pub struct Holdings {
    rows: HashMap<Name, Holding>,
    busy: HashSet<Name>,
}

impl Table {
    pub fn new(sql: HoldingsSql) -> Self {
        let select_waiting = format!("{} FOR NO KEY UPDATE", sql.select);
        Self {
            sql,
            select_skipping: format!("{select_waiting} SKIP LOCKED").into(),
            select_waiting: select_waiting.into(),
        }
    }

    pub async fn lock(
        &self,
        connection: &mut PgConnection,
        mut names: Vec<&Name>,
        locking: &Locking,
    ) -> sqlx::Result<Holdings> {
        if names.is_empty() {
            return Ok(Holdings::default());
        }
        names.sort_unstable();
        names.dedup();
        if let Locking::After(name) = locking {
            sqlx::query(AssertSqlSafe(Arc::clone(&self.select_waiting))).bind([name]).execute(&mut *connection).await?;
        }
        let select = if *locking == Locking::InOrder { &self.select_waiting } else { &self.select_skipping };
        let locked: Vec<Holding> =
            sqlx::query_as(AssertSqlSafe(Arc::clone(select))).bind(&names).fetch_all(&mut *connection).await?;
        let mut holdings = Holdings::default();
        holdings.rows.extend(locked.into_iter().map(|row| (row.name.clone(), row)));
        if holdings.rows.len() < names.len() {
            // A skipped row looks just like a missing one, but it must never be called unknown.
            names.retain(|name| !holdings.rows.contains_key(*name));
            let skipped: Vec<Holding> = sqlx::query_as(self.sql.select).bind(&names).fetch_all(connection).await?;
            holdings.busy.extend(skipped.into_iter().map(|row| row.name));
        }
        Ok(holdings)
    }

    pub async fn store(&self, connection: &mut PgConnection, holdings: &Holdings) -> sqlx::Result<()> {
        let changed: Vec<&Holding> = holdings.rows.values().filter(|row| row.changed).collect();
        if !changed.is_empty() {
            sqlx::query(self.sql.update)
                .bind(column(&changed, |row| &row.name))
                .bind(column(&changed, |row| row.available))
                .bind(column(&changed, |row| row.frozen))
                .bind(column(&changed, |row| row.taken))
                .execute(connection)
                .await?;
        }
        Ok(())
    }
}

impl Holdings {
    /// `None` if there is no such row.
    pub fn get(&self, name: &Name) -> Option<&Holding> {
        self.rows.get(name)
    }

    pub(crate) fn any_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub(crate) fn first_busy(&self, demands: &[(&Name, i64)]) -> Option<Name> {
        demands.iter().find_map(|(name, _)| self.busy.get(*name)).cloned()
    }

    /// The table's constraints reject whatever would go below zero.
    pub(crate) fn apply(&mut self, effect: Effect, demands: &[(&Name, i64)]) -> Result<(), Problem> {
        for &(name, amount) in demands {
            let row = self.rows.get_mut(name).ok_or_else(|| Code::Internal.because(format!("{name} has vanished")))?;
            let (from, to) = match effect {
                Effect::Freeze => (&mut row.available, &mut row.frozen),
                Effect::Capture => (&mut row.frozen, &mut row.taken),
                Effect::Release => (&mut row.frozen, &mut row.available),
                Effect::Take => (&mut row.available, &mut row.taken),
                Effect::Refund => (&mut row.taken, &mut row.available),
            };
            (*from, *to) = (from.saturating_sub(amount), to.saturating_add(amount));
            row.changed = true;
        }
        Ok(())
    }
}
