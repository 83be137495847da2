//! XA, as a participant sees it: a prepare is an ordinary first phase that ends in `PREPARE TRANSACTION`
//! instead of `COMMIT`. From then on its rows stay locked, through any crash, until it is resolved.
//!
//! A prepared transaction's record is invisible, so its id carries what a repeated prepare must be answered
//! with: `txshop:DATABASE:BRANCH:TX_ID:FINGERPRINT:OUTPUT`. The last is `=` and JSON, or `#` and the hash of an
//! output that is stored apart. With anything else there, the table holds the record as `tried`.

use std::sync::OnceLock;

use sqlx::{AssertSqlSafe, Executor, PgConnection};
use txshop_protocol::{
    Answer, Code, Mode, Outcome, Output, Problem,
    barrier::{Record, Ruling, State, rule},
    digest, json, sql_state,
};
use txshop_runtime::{
    db::{Pool, Writes},
    recent::Recent,
    with_connection,
};
use uuid::Uuid;

use crate::{
    records::{Key, Records},
    task::Task,
};

/// Each lost race takes another duplicate prepare.
const MAX_ROLLBACK_ROUNDS: usize = 8;
const MAX_ID_BYTES: usize = 199;
const RECENT_IDS_BYTES: usize = 16 << 10;

/// Under whatever name the database had then. Nobody else's is ever touched.
const FIND: &str = "
    SELECT current_database()::text, (
        SELECT gid FROM pg_prepared_xact()
        WHERE starts_with(gid, 'txshop:' || split_part(gid, ':', 2) || $1)
          AND dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
        LIMIT 1
    )";

/// A prepared transaction of ours.
struct Prepared {
    id: String,
    fingerprint: i64,
    output: String,
}

impl Prepared {
    fn read(id: String, key: &Key) -> Option<Self> {
        let (fingerprint, output) = id.split_once(&middle(key)).filter(|_| is_quotable(&id))?.1.split_once(':')?;
        Some(Self { fingerprint: fingerprint.parse().ok()?, output: output.to_owned(), id })
    }
}

pub struct PhaseTwo {
    /// Resolving a prepared transaction frees locks, so these never serve calls that wait for one.
    connections: Pool,
    database: OnceLock<String>,
    /// The ids that were prepared here lately, which spare a search.
    recent: Recent<Option<(Key, String)>>,
}

/// The right to prepare one call.
pub struct Preparing<'a> {
    /// Nobody has looked for its prepared transaction. If there is one, the write of its record meets a lock.
    pub may_be_a_repeat: bool,
    database: &'a str,
    phase_two: &'a PhaseTwo,
}

impl Preparing<'_> {
    pub async fn prepare<P>(&self, tx: &mut PgConnection, task: &Task<P>, output: &Output) -> Result<(), Problem> {
        // Ids are unique across the server, and cannot be bound as parameters: nothing here needs quoting.
        let database: String = self.database.chars().filter(|character| is_plain(*character)).collect();
        let start = format!("txshop:{database}{}{}:", middle(&task.key), task.fingerprint.unwrap_or_default());
        let output = json::text(output);
        let mut id = format!("{start}={output}");
        if id.len() > MAX_ID_BYTES || !is_quotable(&id) {
            let hash = Uuid::from_u128(digest(&output));
            let store = sqlx::query("INSERT INTO txshop_barrier_outputs VALUES ($1, $2) ON CONFLICT DO NOTHING");
            store.bind(hash).bind(&output).execute(&self.phase_two.connections).await?;
            id = format!("{start}#{}", hash.simple());
        }
        // The empty transaction that follows is for sqlx to end.
        let prepared = tx.execute(AssertSqlSafe(format!("PREPARE TRANSACTION '{id}'; BEGIN"))).await;
        let server = format!("the Postgres server of {}", task.key.1);
        prepared.map_err(|error| match &*sql_state(&error) {
            "55000" => Code::XaDisabled.because(format!("mode xa needs max_prepared_transactions above 0 on {server}")),
            "53200" => Code::Overloaded.because(format!("{server} has reached its max_prepared_transactions")),
            _ => error.into(),
        })?;
        self.phase_two.recent.keep(Some((task.key.clone(), id)), MAX_ID_BYTES);
        Ok(())
    }
}

impl PhaseTwo {
    pub fn new(connections: Pool) -> Self {
        Self { connections, database: OnceLock::new(), recent: Recent::new(RECENT_IDS_BYTES) }
    }

    /// Spares [`Self::check_unprepared`], once that has found the database's name.
    pub fn assume_unprepared(&self) -> Option<Preparing<'_>> {
        Some(Preparing { may_be_a_repeat: true, database: self.database.get()?, phase_two: self })
    }

    /// For a prepare or a status call: `Err` is its answer, if its prepared transaction is there.
    pub async fn check_unprepared<P>(
        &self,
        connection: &mut PgConnection,
        task: &Task<P>,
    ) -> Result<Result<Preparing<'_>, Answer>, Problem> {
        let (database, prepared) = find(connection, &task.key).await?;
        let output = match prepared.as_ref().and_then(|prepared| prepared.output.split_at_checked(1)) {
            Some(("=", output)) => output.to_owned(),
            Some(("#", hash)) => {
                let select = sqlx::query_scalar("SELECT output FROM txshop_barrier_outputs WHERE hash = $1::uuid");
                select.bind(hash).fetch_one(connection).await?
            }
            _ => {
                let database = self.database.get_or_init(|| database);
                return Ok(Ok(Preparing { may_be_a_repeat: false, database, phase_two: self }));
            }
        };
        let mut record = Record::new(Mode::Xa, State::Tried, prepared.map(|prepared| prepared.fingerprint));
        record.output = json::parse_text(&output)?;
        Ok(Err(reply(rule(Some(&record), task.call.op, task.fingerprint))))
    }

    /// The prepared transaction first: one that commits in between is then found in the table.
    pub async fn status<P: Sync>(&self, task: &Task<P>) -> Result<Answer, Problem> {
        with_connection!(self.connections, |connection| async {
            match self.check_unprepared(connection, task).await? {
                Err(answer) => Ok(answer),
                Ok(_) => record_end(connection, task, None).await,
            }
        })
        .await
    }

    pub async fn commit<P: Sync>(&self, task: &Task<P>) -> Result<Answer, Problem> {
        with_connection!(self.connections, |connection| async {
            match self.resolve(connection, &task.key, "COMMIT").await? {
                Some(prepared) if prepared.output.starts_with(['=', '#']) => Ok(Outcome::Applied.into()),
                // That none is left does not say which way it went. The record does.
                _ => record_end(connection, task, None).await,
            }
        })
        .await
    }

    /// `ROLLBACK PREPARED` erases the record too, and a duplicate prepare that was waiting then
    /// prepares again. So this repeats until its fence is committed.
    pub async fn rollback<P: Sync>(&self, task: &Task<P>) -> Result<Answer, Problem> {
        let mut undone = None;
        for _ in 0..MAX_ROLLBACK_ROUNDS {
            let round = with_connection!(self.connections, |connection| async {
                undone = self
                    .resolve(connection, &task.key, "ROLLBACK")
                    .await?
                    .map(|prepared| prepared.fingerprint)
                    .or(undone);
                // A crash here leaves nothing prepared and no fence. The caller has no answer, so it asks again.
                record_end(connection, task, undone).await
            });
            match round.await {
                Err(lost) if matches!(lost.code, Code::Busy | Code::AlreadyExists) => {}
                result => return result,
            }
        }
        Err(Code::Busy.because("duplicates of the prepare keep arriving"))
    }

    /// Commits or rolls back the prepared transaction, if there is one.
    async fn resolve(&self, connection: &mut PgConnection, key: &Key, verb: &str) -> Result<Option<Prepared>, Problem> {
        let recalled = self.recent.find(|kept| kept.take_if(|(own, _)| own == key));
        // Another replica may have ended that one, and a duplicate have prepared again since.
        if let Some(ended) = end(connection, recalled.and_then(|(_, id)| Prepared::read(id, key)), verb).await? {
            return Ok(Some(ended));
        }
        let (_, found) = find(connection, key).await?;
        end(connection, found, verb).await
    }
}

/// Gives it back if it was still there.
async fn end(
    connection: &mut PgConnection,
    prepared: Option<Prepared>,
    verb: &str,
) -> Result<Option<Prepared>, Problem> {
    let Some(prepared) = prepared else { return Ok(None) };
    match connection.execute(AssertSqlSafe(format!("{verb} PREPARED '{}'", prepared.id))).await {
        Ok(_) => Ok(Some(prepared)),
        Err(error) if sql_state(&error) == "42704" => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Answers from the record, and changes it if the call asks for that. `undone` is the fingerprint of what was rolled back.
async fn record_end<P>(connection: &mut PgConnection, task: &Task<P>, undone: Option<i64>) -> Result<Answer, Problem> {
    let mut records = Records::read(connection, &[task.key.0]).await?;
    let old = records.get(&task.key).map(|entry| entry.record.clone());
    let (new, outcome) = match (rule(old.as_ref(), task.call.op, None), old) {
        (Ruling::Fence, _) => {
            (Record::new(Mode::Xa, State::Cancelled, undone), undone.map_or(Outcome::EmptyCancel, |_| Outcome::Applied))
        }
        (Ruling::Advance(state, _), Some(old)) => (Record { state, ..old }, Outcome::Applied),
        (ruling, _) => return Ok(reply(ruling)),
    };
    records.put(task.key.clone(), new, None);
    let mut writes = Writes::default();
    records.write(&mut writes);
    writes.send(connection).await.map(|()| outcome.into())
}

fn reply(ruling: Ruling) -> Answer {
    match ruling {
        Ruling::Reply(answer) => answer,
        _ => Code::Internal.because("an XA record is in a state that XA never writes").into(),
    }
}

/// Gives the database's name too.
async fn find(connection: &mut PgConnection, key: &Key) -> sqlx::Result<(String, Option<Prepared>)> {
    let (database, id): (String, Option<String>) = sqlx::query_as(FIND).bind(middle(key)).fetch_one(connection).await?;
    Ok((database, id.and_then(|id| Prepared::read(id, key))))
}

fn middle((tx_id, branch): &Key) -> String {
    if branch.len() < 32 && branch.chars().all(is_plain) {
        format!(":{branch}:{tx_id}:")
    } else {
        format!(":{:032x}:{tx_id}:", digest(branch))
    }
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn is_quotable(id: &str) -> bool {
    id.bytes().all(|byte| byte.is_ascii_graphic() && !b"'\\".contains(&byte))
}
