//! The rows that calls draw on, such as products or accounts. A batch is decided in memory, and its changes are added
//! to each row at once, so a hot row is one update a batch. That update checks whatever the decisions rested on. So a
//! row is read only if it is new here or may run short, and it is locked only while others are seen to use it too.

use std::collections::{BTreeMap, HashSet};

use foldhash::HashMap;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, PgConnection};
use txshop_barrier::{Applied, BatchTx, Effect, Wait, Work};
use txshop_protocol::{Answer, Code, Name, Outcome, Problem, Step};
use txshop_runtime::db::{column, sparse_column};

const MAX_ROWS_SEEN: usize = 14_000;

/// How much of which rows a call takes. No row may be named twice.
pub type Demand<'a> = Vec<(&'a Name, i64)>;

/// A service's statements about its rows, and what it has last seen of them.
pub struct Table {
    select: &'static str,
    update: &'static str,
    seen: Mutex<HashMap<Name, Seen>>,
}

#[derive(Clone, Copy)]
pub struct Seen {
    pub available: i64,
    /// Of one unit, for rows that are sold.
    pub price_cents: Option<i64>,
}

/// What a batch asks of a row, and does to it.
#[derive(Default)]
struct Row {
    /// The sum of its first phases. `None` if it has only second phases, which need not look at the row.
    wanted: Option<i64>,
    before: Option<Seen>,
    frozen: i64,
    taken: i64,
}

/// The rows of a batch, by name.
#[derive(Default)]
pub struct Rows<'a>(BTreeMap<&'a Name, Row>);

impl Rows<'_> {
    /// As the calls so far have left it. `None` if there is no such row.
    pub fn get(&self, name: &Name) -> Option<Seen> {
        self.0.get(name)?.now()
    }
}

impl Row {
    fn now(&self) -> Option<Seen> {
        let spent = self.frozen.saturating_add(self.taken);
        self.before.map(|before| Seen { available: before.available.saturating_sub(spent), ..before })
    }

    /// Whether it has enough for every call.
    fn suffices(&self, seen: &Seen) -> bool {
        self.wanted <= Some(seen.available)
    }

    /// The table's constraints reject whatever would go below zero.
    fn shift(&mut self, effect: Effect, amount: i64) {
        let (frozen, taken) = match effect {
            Effect::Hold => (amount, 0),
            Effect::Confirm => (-amount, amount),
            Effect::Release => (-amount, 0),
            Effect::Apply => (0, amount),
            Effect::Revert => (0, -amount),
        };
        (self.frozen, self.taken) = (self.frozen.saturating_add(frozen), self.taken.saturating_add(taken));
    }
}

impl Table {
    /// `select` gives name, available and price for the names in `$1`, sorted by name.
    ///
    /// `update` takes arrays of names, of what to move from available to frozen and to taken, and of the available amount
    /// and the price that a row must have. A null stands for any. It leaves out a row that has too little or does not match.
    pub fn new(select: &'static str, update: &'static str) -> Self {
        Self { select, update, seen: Mutex::default() }
    }

    /// `decide` answers a first phase or a quote.
    pub async fn apply<P: Sync>(
        &self,
        tx: &mut BatchTx<'_>,
        work: &[Work<'_, P>],
        wait: &Wait,
        demand: fn(&P) -> Demand<'_>,
        decide: fn(&Work<P>, &Demand, &Rows) -> Answer,
    ) -> Result<Vec<Applied>, Problem> {
        let is_open = |work: &Work<P>| matches!(work.call.op.step, Step::Forward | Step::Quote);
        let (demands, mut rows) = (column(work, |work| demand(work.payload)), Rows::default());
        for (work, demand) in work.iter().zip(&demands) {
            for &(name, amount) in demand {
                let row = rows.0.entry(name).or_default();
                if is_open(work) {
                    row.wanted = Some(row.wanted.unwrap_or_default().saturating_add(amount));
                }
            }
        }
        let locked = match tx.optimistic() {
            _ if rows.0.is_empty() => HashSet::new(),
            Some(connection) => self.recall(connection, &mut rows).await.map(|()| HashSet::new())?,
            None => self.lock(tx.connection().await?, &mut rows, wait).await?,
        };
        let mut results = Vec::with_capacity(work.len());
        for (work, demand) in work.iter().zip(&demands) {
            if let Some(name) = demand.iter().find_map(|(name, _)| locked.get(*name)) {
                results.push(Applied::Locked(name.clone()));
                continue;
            }
            let answer = if is_open(work) { decide(work, demand, &rows) } else { Outcome::Applied.into() };
            if let Some(effect) = work.effect.filter(|_| answer.is_yes()) {
                for &(name, amount) in demand {
                    rows.0.entry(name).or_default().shift(effect, amount);
                }
            }
            results.push(Applied::Answered(answer));
        }
        self.write(tx, &rows);
        self.remember(&rows);
        Ok(results)
    }

    /// Takes the rows as they were last seen, and reads the others with no lock.
    async fn recall(&self, connection: &mut PgConnection, rows: &mut Rows<'_>) -> sqlx::Result<()> {
        let mut unknown = Vec::new();
        {
            let seen = self.seen.lock();
            for (name, row) in &mut rows.0 {
                row.before = seen.get(*name).copied().filter(|seen| row.suffices(seen));
                unknown.extend((row.before.is_none() && row.wanted.is_some()).then_some(*name));
            }
        }
        rows.fill(self.read(connection, &unknown, "").await?);
        Ok(())
    }

    /// Gives the names of the rows that someone else has locked.
    async fn lock(&self, tx: &mut PgConnection, rows: &mut Rows<'_>, wait: &Wait) -> Result<HashSet<Name>, Problem> {
        const WAITING: &str = "FOR NO KEY UPDATE";
        if let Wait::For(name) = wait {
            self.read(tx, &[name], WAITING).await?;
        }
        let how = if *wait == Wait::Always { WAITING } else { "FOR NO KEY UPDATE SKIP LOCKED" };
        rows.fill(self.read(tx, &rows.unseen(), how).await?);
        // A skipped row looks just like a missing one, but it must never be called unknown.
        let locked: HashSet<Name> = self.read(tx, &rows.unseen(), "").await?.into_iter().map(|row| row.0).collect();
        match rows.unseen().into_iter().find(|name| rows.0[*name].wanted.is_none() && !locked.contains(*name)) {
            Some(name) => Err(Code::Internal.because(format!("{name} has vanished"))),
            None => Ok(locked),
        }
    }

    async fn read(&self, connection: &mut PgConnection, names: &[&Name], lock: &str) -> sqlx::Result<Vec<Stored>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        sqlx::query_as(AssertSqlSafe(format!("{} {lock}", self.select))).bind(names).fetch_all(connection).await
    }

    /// A row that is not locked is written even if nothing has changed, since a refusal rests on it too.
    fn write(&self, tx: &mut BatchTx<'_>, rows: &Rows) {
        let is_optimistic = tx.is_optimistic();
        let is_written = |row: &Row| (row.frozen, row.taken) != (0, 0) || (is_optimistic && row.before.is_some());
        let written: Vec<_> = rows.0.iter().filter(|(_, row)| is_written(row)).collect();
        if !written.is_empty() {
            let judged_by = |row: &Row| row.before.filter(|_| row.wanted.is_some());
            let if_short = |row: &Row| judged_by(row).filter(|seen| !row.suffices(seen));
            tx.writes()
                .push(self.update)
                .bind(column(&written, |(name, _)| **name))
                .bind(column(&written, |(_, row)| row.frozen))
                .bind(column(&written, |(_, row)| row.taken))
                .bind(sparse_column(&written, |(_, row)| Some(if_short(row)?.available)))
                .bind(sparse_column(&written, |(_, row)| judged_by(row)?.price_cents))
                .must_change(written.len(), Code::Busy);
        }
    }

    /// The batch may yet fail, so this is only ever a guess.
    fn remember(&self, rows: &Rows) {
        let mut seen = self.seen.lock();
        if seen.len() + rows.0.len() > MAX_ROWS_SEEN {
            seen.clear();
        }
        for (name, row) in rows.0.iter().take(MAX_ROWS_SEEN) {
            match row.now() {
                Some(now) => seen.insert((*name).clone(), now),
                None => seen.remove(*name),
            };
        }
    }
}

type Stored = (Name, i64, Option<i64>);

impl<'a> Rows<'a> {
    fn unseen(&self) -> Vec<&'a Name> {
        self.0.iter().filter(|(_, row)| row.before.is_none()).map(|(name, _)| *name).collect()
    }

    fn fill(&mut self, stored: Vec<Stored>) {
        for (name, available, price_cents) in stored {
            self.0.get_mut(&name).into_iter().for_each(|row| row.before = Some(Seen { available, price_cents }));
        }
    }
}
