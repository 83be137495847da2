//! A throwaway Postgres primary with a synchronous standby, which can be made to fail over again and again.

use std::{fs, net::TcpListener, time::Duration};

use anyhow::{Context, ensure};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::timeout,
};
use url::Url;

use super::{
    Source,
    data_dir::DataDir,
    ports::claim_port,
    postgres::{Home, SETTINGS, accepts_connections},
    supervisor::Supervisor,
};
use crate::{own_shop::temporary_dir, shop::eventually};

const START_LIMIT: Duration = Duration::from_mins(2);

pub struct Pair {
    home: Home,
    password: String,
    ports: [u16; 2],
    /// Which of `ports` the primary has.
    primary: usize,
    servers: [Option<Child>; 2],
    supervisor: Supervisor,
    _dir: TempDir,
}

impl Pair {
    pub async fn start(source: &Source) -> anyhow::Result<Self> {
        let temporary = temporary_dir()?;
        let dir = DataDir::open(temporary.path())?;
        let (supervisor, password) = (Supervisor::new(dir.run_file())?, dir.secret_for("postgres"));
        let home = Home::prepare(dir.path.join("postgres"), source.locate(None).await?)?;
        home.initialise(&password, &supervisor).await?;
        fs::rename(home.path.join("data"), home.path.join("0"))?;
        // Below the ports of outgoing connections, one of which could take a dead server's.
        let is_free = |port: u16| [port, port + 1].iter().all(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
        let port = claim_port(5_500..6_000, 2, is_free).context("no port is free")?;
        let mut pair = Self {
            home,
            password,
            ports: [port, port + 1],
            primary: 0,
            servers: [None, None],
            supervisor,
            _dir: temporary,
        };
        pair.run(0).await?;
        pair.add_standby().await?;
        Ok(pair)
    }

    /// The superuser's, with both hosts.
    pub fn url(&self) -> String {
        let (Self { password, ports: [one, other], .. }, settings) =
            (self, "sslmode=disable&target_session_attrs=read-write");
        format!("postgres://postgres:{password}@127.0.0.1:{one},127.0.0.1:{other}/postgres?{settings}")
    }

    /// Kills the primary, and promotes the standby with `pg_ctl promote`. Until `add_standby`, there is only that one.
    pub async fn fail_over(&mut self) -> anyhow::Result<()> {
        self.servers[self.primary].take().context("there is no primary")?.kill().await?;
        self.primary = 1 - self.primary;
        let mut promote = self.home.command("pg_ctl");
        promote.args(["promote", "--wait", "-D"]).arg(self.home.inside.join(self.primary.to_string()));
        self.complete(promote).await
    }

    /// A new copy of the primary. Once this returns, no commit is answered before the standby has it.
    pub async fn add_standby(&mut self) -> anyhow::Result<()> {
        let standby = 1 - self.primary;
        let _ = fs::remove_dir_all(self.home.path.join(standby.to_string()));
        let mut copy = self.home.command("pg_basebackup");
        copy.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest", "--username=postgres"]);
        copy.args(["--host=127.0.0.1", &format!("--port={}", self.ports[self.primary])])
            .env("PGPASSWORD", &self.password);
        copy.arg("-D").arg(self.home.inside.join(standby.to_string()));
        let mut primary = PgConnection::connect(self.url_of(self.primary)?.as_str()).await?;
        // The copy must not inherit the wait for a standby, or it would commit nothing once it is promoted.
        set(&mut primary, "synchronous_standby_names = ''").await?;
        set(&mut primary, "wal_keep_size = '512MB'").await?;
        self.complete(copy).await?;
        self.run(standby).await?;
        set(&mut primary, "synchronous_standby_names = '*'").await?;
        let now: String = sqlx::query_scalar("SELECT pg_current_wal_lsn()::text").fetch_one(&mut primary).await?;
        let is_in_step = async || {
            let select =
                sqlx::query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= $1::pg_lsn");
            select.bind(&now).fetch_one(&mut primary).await.is_ok()
        };
        ensure!(eventually(START_LIMIT, is_in_step).await, "the standby never caught up");
        // The setting reaches each backend a moment apart, and this commit comes after all that did not wait.
        primary.execute("SELECT pg_sleep(0.5), pg_logical_emit_message(true, 'txshop', '')").await?;
        Ok(primary.close().await?)
    }

    fn url_of(&self, server: usize) -> Result<Url, url::ParseError> {
        format!("postgres://postgres:{}@127.0.0.1:{}/postgres?sslmode=disable", self.password, self.ports[server])
            .parse()
    }

    async fn run(&mut self, server: usize) -> anyhow::Result<()> {
        let (mut command, log_path) = (self.home.command("postgres"), self.home.path.join(format!("{server}.log")));
        command.arg("-D").arg(self.home.inside.join(server.to_string())).args(["-p", &self.ports[server].to_string()]);
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        let log = fs::File::create(&log_path)?;
        command.stdout(log.try_clone()?).stderr(log);
        self.supervisor.adopt(&mut command);
        self.servers[server] = Some(command.spawn()?);
        let started = timeout(START_LIMIT, accepts_connections(&self.url_of(server)?)).await;
        started
            .with_context(|| format!("Postgres did not start: {}", fs::read_to_string(log_path).unwrap_or_default()))?
    }

    async fn complete(&self, mut command: Command) -> anyhow::Result<()> {
        self.supervisor.adopt(&mut command);
        let (output, program) = (command.output().await?, command.as_std().get_program().display());
        ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}

async fn set(connection: &mut PgConnection, setting: &str) -> sqlx::Result<()> {
    connection.execute(AssertSqlSafe(format!("ALTER SYSTEM SET {setting}"))).await?;
    connection.execute("SELECT pg_reload_conf()").await.map(drop)
}
