//! A batch's local transaction, which takes as few round trips as it can.

use std::mem::take;

use sqlx::{Connection, PgConnection, Postgres, Transaction};
use txshop_protocol::Problem;
use txshop_runtime::db::Writes;

/// It begins when [`Self::connection`] is first asked for. A batch that needs only [`Self::writes`] is one statement,
/// with the barrier's records and the commit.
pub struct BatchTx<'c> {
    idle: Option<&'c mut PgConnection>,
    open: Option<Transaction<'c, Postgres>>,
    writes: Writes,
    may_be_optimistic: bool,
    pub(crate) was_optimistic: bool,
}

impl<'c> BatchTx<'c> {
    pub(crate) fn new(connection: &'c mut PgConnection, may_be_optimistic: bool) -> Self {
        Self { idle: Some(connection), open: None, writes: Writes::default(), may_be_optimistic, was_optimistic: false }
    }

    /// Inside the transaction, and after every write so far.
    pub async fn connection(&mut self) -> Result<&mut PgConnection, Problem> {
        self.begin().await?;
        self.send().await?;
        Ok(self.as_it_is()?)
    }

    /// They are sent in one statement with the barrier's records. If one fails, the whole batch does.
    pub fn writes(&mut self) -> &mut Writes {
        &mut self.writes
    }

    /// For reading rows with no lock, which spares `BEGIN` and `COMMIT`. Write them back only if they are unchanged, with
    /// [`Writes::must_change`] and `Code::Busy`. After such a failure the batch runs again, and for a while this gives
    /// `None`: lock the rows then, through [`Self::connection`].
    pub fn optimistic(&mut self) -> Option<&mut PgConnection> {
        let connection = self.idle.as_deref_mut().filter(|_| self.may_be_optimistic)?;
        self.was_optimistic = true;
        self.writes.wait_for_no_lock();
        Some(connection)
    }

    /// Whether the batch holds no locks, and expects its writes to succeed since the latest ones have.
    pub fn is_optimistic(&self) -> bool {
        self.may_be_optimistic && self.idle.is_some()
    }

    pub(crate) async fn begin(&mut self) -> sqlx::Result<()> {
        if let Some(connection) = self.idle.take() {
            self.open = Some(connection.begin().await?);
        }
        Ok(())
    }

    /// In the transaction only if that has begun.
    pub(crate) fn as_it_is(&mut self) -> sqlx::Result<&mut PgConnection> {
        self.open.as_deref_mut().or(self.idle.as_deref_mut()).ok_or(sqlx::Error::BeginFailed)
    }

    async fn send(&mut self) -> Result<(), Problem> {
        take(&mut self.writes).send(self.as_it_is()?).await
    }

    /// After `PREPARE TRANSACTION`. The empty transaction that is left ends once the call has been answered.
    pub(crate) fn abandon(&mut self) {
        self.open = None;
    }

    pub(crate) async fn commit(&mut self) -> Result<(), Problem> {
        self.send().await?;
        if let Some(tx) = self.open.take() {
            tx.commit().await?;
        }
        Ok(())
    }
}
