use std::{
    io::Write,
    net::TcpListener,
    ops::Deref,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use reqwest::{Client, Method, RequestBuilder, header::HeaderMap};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Postgres, Transaction};
use txshop_lab::{
    launcher::claim_port,
    own_shop::{OwnShop, clean_command},
    shop::eventually,
};
use uuid::Uuid;

pub const ROLES: [&str; 4] = ["coordinator", "order", "stock", "payment"];
pub const SAFE_MODES: [&str; 5] = ["tcc", "saga", "xa", "outbox", "mq"];
/// A first phase that no test outlasts.
pub const PATIENT: (&str, &str) = ("x-tx-timeout-ms", "600000");
pub const ASYNC: (&str, &str) = ("prefer", "respond-async");
/// How the statement with all of a batch's writes starts.
pub const WRITES: &str = "WITH write_0";
pub const PRICE: i64 = 100;
const LIMIT: Duration = Duration::from_secs(90);

pub fn txshop(arguments: &[&str]) -> Command {
    let mut command = clean_command(Path::new(env!("CARGO_BIN_EXE_txshop")));
    command.args(arguments).stdin(Stdio::null());
    command
}

/// Whether it succeeded, its output, and its errors.
pub async fn run(command: Command) -> (bool, String, String) {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output = tokio::time::timeout(3 * LIMIT, output).await.expect("the command never ended").unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// Past the test runner's capture, so that nobody takes it for a pass.
pub fn skip(what: &str) {
    assert!(std::env::var_os("TXSHOP_SKIP_NOTHING").is_none(), "would have skipped {what}");
    std::io::stderr().write_all(format!("\nSKIPPED: {what}\n").as_bytes()).unwrap();
}

pub fn client() -> Client {
    txshop_runtime::client::install_crypto();
    Client::builder().no_proxy().tls_certs_only([]).timeout(LIMIT).build().unwrap()
}

pub fn free_port() -> u16 {
    // Below the ports that shops pick, and those of outgoing connections.
    claim_port(9_000..11_000, 1, |port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub async fn until(what: &str, condition: impl AsyncFnMut() -> bool) {
    assert!(eventually(LIMIT, condition).await, "gave up waiting until {what}");
}

/// Runs `test` on a shop of its own, and fails if that leaves a violation or any work behind.
pub async fn with_shop(arguments: &[&str], test: impl AsyncFnOnce(&Shop)) {
    let mut up = txshop(&["up"]);
    up.args(arguments);
    let shop = Shop::start(up, None).await;
    test(&shop).await;
    shop.assert_at_rest().await;
}

pub struct Shop {
    own: OwnShop,
    pub client: Client,
}

impl Deref for Shop {
    type Target = OwnShop;

    fn deref(&self) -> &OwnShop {
        &self.own
    }
}

impl Drop for Shop {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

#[derive(Debug)]
pub struct Reply {
    /// 0 if the connection broke.
    pub status: u16,
    pub headers: HeaderMap,
    pub json: Value,
}

impl Reply {
    pub async fn of(request: RequestBuilder) -> Self {
        let Ok(response) = request.send().await else {
            return Self { status: 0, headers: HeaderMap::new(), json: Value::Null };
        };
        let (status, headers, text) =
            (response.status().as_u16(), response.headers().clone(), response.text().await.unwrap_or_default());
        Self { status, headers, json: serde_json::from_str(&text).unwrap_or(Value::String(text)) }
    }

    /// Such as "200 applied", "409 out_of_stock" or "201 committed".
    pub fn brief(&self) -> String {
        let json = &self.json;
        let word = [&json["outcome"], &json["code"], &json["reason"]["code"], &json["status"]]
            .into_iter()
            .find_map(Value::as_str);
        format!("{} {}", self.status, word.unwrap_or_default()).trim().to_owned()
    }

    pub fn id(&self) -> String {
        self.json["id"].as_str().unwrap_or_else(|| panic!("no order in {self:?}")).to_owned()
    }
}

/// A product and a customer that nothing else uses. Both are called `name`.
pub struct Goods {
    pub name: String,
}

impl Goods {
    pub fn basket(&self) -> Value {
        json!({"customer": self.name, "items": [{"sku": self.name, "quantity": 1}]})
    }

    /// A first-phase body that suits all three services.
    pub fn call(&self, tx_id: Uuid) -> Value {
        json!({"tx_id": tx_id, "customer": self.name, "items": self.basket()["items"], "total_cents": PRICE})
    }
}

/// An open transaction of the test's own, which holds whatever it has locked until it is opened.
pub struct Gate(Transaction<'static, Postgres>);

impl Gate {
    pub async fn open(self) {
        self.0.commit().await.unwrap();
    }
}

/// Killed when it is dropped.
pub struct Process {
    pub url: String,
    pub child: tokio::process::Child,
    log: tempfile::NamedTempFile,
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.url, self.log());
        }
    }
}

impl Process {
    pub async fn start(command: Command, port: u16) -> Self {
        let mut command = tokio::process::Command::from(command);
        let log = tempfile::NamedTempFile::new().unwrap();
        let child = command.stdout(Stdio::null()).stderr(log.reopen().unwrap()).kill_on_drop(true).spawn().unwrap();
        until("the process listens", async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Self { url: format!("http://127.0.0.1:{port}"), child, log }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }
}

impl Shop {
    pub async fn start(up: Command, token: Option<&str>) -> Self {
        let client = client();
        Self { own: OwnShop::start_with(up, token).await.unwrap(), client }
    }

    pub async fn assert_at_rest(&self) {
        let audit = self.shop.audit_at_rest(None, LIMIT).await.unwrap();
        assert!(audit.ok && audit.unfinished_count() == 0, "{audit:?}");
    }

    pub fn url(&self, part: &str) -> String {
        self.part(part).unwrap().url.unwrap()
    }

    /// `target` is a path on the coordinator, or a part's name or a URL followed by a path.
    pub fn request(&self, method: Method, target: &str) -> RequestBuilder {
        let url = match target.split_once('/').unwrap() {
            ("http:", _) => target.to_owned(),
            ("", path) => format!("{}{path}", self.shop.urls[0]),
            (part, path) => format!("{}/{path}", self.url(part)),
        };
        self.client.request(method, url)
    }

    pub async fn get(&self, target: &str) -> Reply {
        Reply::of(self.request(Method::GET, target)).await
    }

    pub async fn post(&self, target: &str, headers: &[(&str, &str)], body: &Value) -> Reply {
        let request = self.request(Method::POST, target).body(body.to_string());
        Reply::of(headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))).await
    }

    pub async fn order(&self, mode: &str, headers: &[(&str, &str)], body: &Value) -> Reply {
        self.post(
            "/orders",
            &[headers, &[("x-tx-mode", mode), ("prefer", "wait=60")][..if headers.contains(&ASYNC) { 1 } else { 2 }]]
                .concat(),
            body,
        )
        .await
    }

    pub async fn goods(&self, stock: i64, cents: i64) -> Goods {
        let name = Uuid::new_v4().to_string();
        assert_eq!(
            self.post("/products", &[], &json!({"sku": name, "price_cents": PRICE, "quantity": stock})).await.status,
            201
        );
        assert_eq!(self.post("/accounts", &[], &json!({"customer": name, "balance_cents": cents})).await.status, 201);
        Goods { name }
    }

    /// Frozen and sold stock, and frozen and spent money in units of the price.
    pub async fn held(&self, goods: &Goods) -> [i64; 4] {
        let (product, account) = (
            self.get(&format!("stock/products/{}", goods.name)).await,
            self.get(&format!("payment/accounts/{}", goods.name)).await,
        );
        let figure = |reply: &Reply, field: &str| reply.json[field].as_i64().unwrap_or_else(|| panic!("{reply:?}"));
        let prices = |field: &str| {
            assert_eq!(figure(&account, field) % PRICE, 0, "{account:?}");
            figure(&account, field) / PRICE
        };
        [figure(&product, "frozen"), figure(&product, "sold"), prices("frozen_cents"), prices("spent_cents")]
    }

    /// The order at `target`, once it is as `condition` wants it.
    pub async fn order_when(&self, target: &str, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let mut order = Value::Null;
        let came_true = eventually(LIMIT, async || {
            let reply = self.get(target).await;
            order = reply.json;
            reply.status == 200 && condition(&order)
        });
        assert!(came_true.await, "gave up waiting until {what}: {order}");
        order
    }

    pub async fn settled(&self, id: &str) -> Value {
        self.order_when(&format!("/orders/{id}"), "the order settles", |order| order["status"] != "pending").await
    }

    pub async fn stuck(&self, id: &str) -> Value {
        self.order_when(&format!("/orders/{id}"), "the order is stuck", |order| order["attempts"].is_number()).await
    }

    pub async fn sql(&self, part: &str, statements: &str) {
        sqlx::raw_sql(AssertSqlSafe(statements.to_owned())).execute(&self.database(part).unwrap()).await.unwrap();
    }

    pub async fn count(&self, part: &str, from: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {from}")));
        count.fetch_one(&self.database(part).unwrap()).await.unwrap()
    }

    pub async fn gate(&self, part: &str, statements: &str) -> Gate {
        let mut transaction = self.database(part).unwrap().begin().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(statements.to_owned())).execute(&mut *transaction).await.unwrap();
        Gate(transaction)
    }

    /// Holds every order of these goods up at payment.
    pub async fn gate_payment(&self, goods: &Goods) -> Gate {
        self.gate("payment", &format!("SELECT FROM accounts WHERE customer = '{}' FOR UPDATE", goods.name)).await
    }

    /// Holds every new account up just before it is inserted, for as long as it takes.
    pub async fn gate_creations(&self) -> Gate {
        self.gate_inserts("payment", "accounts", "true").await
    }

    /// Holds up each row that meets `condition`, just before it is inserted.
    pub async fn gate_inserts(&self, part: &str, table: &str, condition: &str) -> Gate {
        let hold = format!(
            "CREATE OR REPLACE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0 AS
                'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NEW; END';
            CREATE OR REPLACE TRIGGER held BEFORE INSERT ON {table} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION hold()"
        );
        self.sql(part, &hold).await;
        self.gate(part, "SELECT pg_advisory_xact_lock(1)").await
    }

    /// Until a statement of `part` that starts so is waiting for a lock.
    pub async fn until_blocked(&self, part: &str, start: &str) {
        let waiting = format!(
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' AND query ~ '^\\s*{start}'"
        );
        until(&format!("{part} waits at {start}"), async || self.count(part, &waiting).await > 0).await;
    }

    /// `txshop serve` as one more process of `role` in this shop. Arguments override that.
    pub fn serve(&self, role: &str, arguments: &[&str]) -> Command {
        let mut serve = txshop(&["serve", role]);
        serve.args(arguments).env("TXSHOP_LAB", "true").env("TXSHOP_DATABASE_URL", self.database_url(role));
        for peer in ROLES {
            serve.env(format!("TXSHOP_{}_URL", peer.to_uppercase()), self.url(peer));
        }
        serve
    }

    /// It listens, but may never be ready.
    pub async fn start_role(&self, role: &str, arguments: &[&str]) -> Process {
        let port = free_port();
        Process::start(self.serve(role, &[arguments, &["--port", &port.to_string()]].concat()), port).await
    }

    pub async fn replica(&self, role: &str, arguments: &[&str]) -> Process {
        let process = self.start_role(role, arguments).await;
        self.until_ready(&process.url).await;
        process
    }

    pub fn database_url(&self, part: &str) -> String {
        self.part(part).unwrap().database_url
    }

    pub async fn restart_postgres_with(&self, setting: &str) {
        self.sql("postgres", &format!("ALTER SYSTEM SET {setting}")).await;
        let pid = self.part("postgres").unwrap().pid;
        self.signal("postgres", nix::sys::signal::Signal::SIGINT).unwrap();
        until("Postgres restarts", async || self.part("postgres").unwrap().pid != pid).await;
        for role in ROLES {
            self.until_ready(role).await;
        }
    }

    /// The value of the series that starts so.
    pub async fn metric(&self, part_or_url: &str, series: &str) -> Option<f64> {
        let metrics = self.get(&format!("{part_or_url}/metrics")).await.json;
        metrics.as_str()?.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    /// The audit, once it is as `condition` wants it.
    pub async fn audit_when(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        self.order_when("/audit", what, condition).await
    }

    pub async fn until_not_ready(&self, part_or_url: &str, cause: &str) {
        let mut reply = None;
        let says_why = eventually(LIMIT, async || {
            let reply = reply.insert(self.get(&format!("{part_or_url}/readyz")).await);
            reply.status == 503 && reply.json["detail"].as_str().unwrap().contains(cause)
        });
        assert!(says_why.await, "it never said {cause:?}: {reply:?}");
    }

    pub async fn until_ready(&self, part_or_url: &str) {
        until("it is ready", async || self.get(&format!("{part_or_url}/readyz")).await.status == 200).await;
    }
}

/// One of the programs in `examples/`, on the database at `url`.
pub fn example(name: &str, url: &str) -> Command {
    let program = Path::new(env!("CARGO_BIN_EXE_txshop")).with_file_name(format!("examples/{name}"));
    assert!(program.exists(), "build the example first: cargo test does, unless it is given --test");
    let mut command = Command::new(program);
    command.env("DATABASE_URL", url);
    command
}

/// Serves `routes` until the test ends, and gives their URL.
pub async fn mock(routes: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

/// A flow in which `points` comes last, with these keys.
pub fn flow_with_points(keys: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let ours = "{name = 'stock'}, {name = 'order'}, {name = 'payment'}";
    std::fs::write(&file, format!("participant = [{ours}, {{name = 'points', {keys}}}]")).unwrap();
    file
}

/// Each event as "service op outcome".
pub fn steps(order: &Value) -> Vec<String> {
    let text = |event: &Value| ["service", "op", "outcome"].map(|field| event[field].as_str().unwrap()).join(" ");
    order["timeline"].as_array().unwrap().iter().map(text).collect()
}

pub fn has_step(order: &Value, step: &str) -> bool {
    steps(order).iter().any(|own| own == step)
}

pub fn with_open_file_limit(command: &Command, limit: u32) -> Command {
    let mut limited = clean_command(Path::new("sh"));
    limited.args(["-c", &format!(r#"ulimit -n {limit} && exec "$0" "$@""#)]).arg(command.get_program());
    limited.args(command.get_args()).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    limited
}
