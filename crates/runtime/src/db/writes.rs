//! Several writes as one statement. sqlx waits for each answer before it sends again, so this is how they share a
//! round trip. Outside a transaction the statement is its own commit too.

use std::fmt::Write;

use sqlx::{
    Arguments, AssertSqlSafe, Encode, PgConnection, Postgres, SqlSafeStr, Type, error::BoxDynError,
    postgres::PgArguments,
};
use txshop_protocol::{Code, Problem};

/// Only an error undoes a statement, and plain SQL has no `RAISE`. So this text is cast to a number.
const LOST_RACE: &str = "txshop lost a race for a row, and tries again after write";

/// Writes that have not been sent yet. They run in their order, and either all take effect or none does. None of them
/// sees another's changes, so no two may change the same row.
#[derive(Default)]
pub struct Writes {
    steps: Vec<Step>,
    arguments: PgArguments,
    unencodable: Option<BoxDynError>,
    is_impatient: bool,
}

struct Step {
    sql: String,
    /// The parameter that says how many rows it must change, and the error if it does not.
    check: Option<(usize, Code)>,
}

impl Writes {
    /// `sql` is one `INSERT`, `UPDATE` or `DELETE`, with no `RETURNING`, no semicolon and no `WITH` that writes.
    /// Each `$` in it starts a parameter, which [`Self::bind`] gives next.
    pub fn push(&mut self, sql: impl SqlSafeStr) -> &mut Self {
        self.steps.push(Step { sql: renumbered(sql.into_sql_str().as_str(), self.arguments.len()), check: None });
        self
    }

    pub fn bind<'v>(&mut self, value: impl Encode<'v, Postgres> + Type<Postgres>) -> &mut Self {
        if let Err(error) = self.arguments.add(value) {
            self.unencodable = Some(error);
        }
        self
    }

    /// After its parameters, makes the latest write a compare-and-set: unless it changes just so many rows, all fail with `code`.
    pub fn must_change(&mut self, rows: usize, code: Code) {
        let parameter = self.bind(rows as i64).arguments.len();
        self.steps.last_mut().into_iter().for_each(|step| step.check = Some((parameter, code)));
    }

    /// They fail with [`Code::Busy`] rather than wait for a locked row.
    pub fn wait_for_no_lock(&mut self) {
        self.is_impatient = true;
    }

    pub async fn send(self, connection: &mut PgConnection) -> Result<(), Problem> {
        if let Some(error) = self.unencodable {
            return Err(Code::Internal.because(format!("a parameter cannot be sent: {error}")));
        }
        if self.steps.is_empty() {
            return Ok(());
        }
        let query = sqlx::query_with(AssertSqlSafe(self.statement()), self.arguments);
        let Err(error) = query.execute(connection).await else { return Ok(()) };
        let said = error.as_database_error().map_or("", |error| error.message());
        let mut steps = self.steps.iter().enumerate();
        let lost =
            steps.find_map(|(index, step)| step.check.filter(|_| said.contains(&format!("{LOST_RACE} {index}."))));
        Err(lost.map_or_else(|| error.into(), |(_, code)| code.because("another transaction changed a row first")))
    }

    /// A write runs when its count is first read, which is what keeps them in order. One that is never read runs last.
    fn statement(&self) -> String {
        let (mut with, mut select) = (String::new(), String::new());
        select += if self.is_impatient { "set_config('lock_timeout', '2ms', true)" } else { "1" };
        for (index, Step { sql, check }) in self.steps.iter().enumerate() {
            let is_counted = check.is_some() || index + 1 < self.steps.len();
            let _ = write!(with, ", write_{index} AS ({sql}\n{})", if is_counted { "RETURNING 1" } else { "" });
            let count = format!("(SELECT count(*) FROM write_{index})");
            let _ = match check {
                Some((rows, _)) => {
                    write!(select, ", (CASE WHEN {count} <> ${rows} THEN '{LOST_RACE} {index}.' END)::int")
                }
                None if is_counted => write!(select, ", {count}"),
                None => Ok(()),
            };
        }
        format!("WITH{}\nSELECT {select}", &with[1..])
    }
}

/// `sql`, as it must read when `earlier` parameters come before its own.
fn renumbered(sql: &str, earlier: usize) -> String {
    let mut pieces = sql.split('$');
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |mut sql, piece| {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit());
        sql.push('$');
        sql.extend(piece[..piece.len() - rest.len()].parse().map(|number: usize| (earlier + number).to_string()));
        sql + rest
    })
}
