//! A running shop, through its public API.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use reqwest::{Client, Method, RequestBuilder};
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use txshop_protocol::{Mode, Page, Problem};
use txshop_runtime::peer::{Secret, join};
use txshop_server::guard::check_token;
use txshop_types::{
    Order,
    audit::Audit,
    catalog::{Account, NewAccount, NewProduct, Product},
};
use url::Url;
use uuid::Uuid;

use crate::http::client_for;

/// With the longest names, this many still fit in a request.
const ROWS_PER_REQUEST: usize = 2_000;

#[derive(Clone)]
pub struct Shop {
    /// Its coordinators. Everything but a workload uses the first.
    pub urls: Vec<Url>,
    pub token: Option<Secret>,
    client: Client,
}

#[derive(Deserialize)]
pub struct Abilities {
    pub lab: bool,
    pub modes: Vec<Mode>,
    pub brokers: Brokers,
}

#[derive(Deserialize)]
pub struct Brokers {
    pub outbox: String,
    pub mq: String,
}

impl Shop {
    pub fn new(urls: Vec<Url>, token: Option<Secret>) -> anyhow::Result<Self> {
        anyhow::ensure!(!urls.is_empty(), "a shop needs a URL");
        token.iter().try_for_each(check_token)?;
        Ok(Self { client: client_for(&urls).timeout(Duration::from_secs(900)).build()?, urls, token })
    }

    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let request = self.client.request(method, join(&self.urls[0], path));
        self.token.iter().fold(request, |request, token| request.bearer_auth(&token.0))
    }

    /// Fails on any status but 2xx, with the shop's own words.
    pub async fn text(&self, request: RequestBuilder) -> anyhow::Result<String> {
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow::anyhow!("no shop answers at {} ({cause}); start one with `txshop up`, or give --url", self.urls[0])
        })?;
        let (status, path) = (response.status(), response.url().path().to_owned());
        let body = response.text().await?;
        match serde_json::from_str::<Problem>(&body) {
            _ if status.is_success() => Ok(body),
            Ok(problem) => bail!("{path} answered {status}: {problem}"),
            Err(_) => bail!("{path} answered {status}; is {} a txshop coordinator?", self.urls[0]),
        }
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        serde_json::from_str(&self.text(request).await?)
            .with_context(|| format!("{} does not answer as txshop does", self.urls[0]))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> anyhow::Result<T> {
        self.fetch(self.request(Method::GET, path)).await
    }

    pub async fn abilities(&self) -> anyhow::Result<Abilities> {
        self.get(&["shop"]).await
    }

    /// Fails unless the shop can run each of `modes`.
    pub async fn require(&self, modes: &[Mode], needs_lab: bool) -> anyhow::Result<()> {
        let abilities = self.abilities().await?;
        anyhow::ensure!(
            abilities.lab || !(needs_lab || modes.contains(&Mode::None)),
            "this needs a shop that was started with --lab"
        );
        match modes.iter().find(|mode| !abilities.modes.contains(mode)) {
            Some(mode) => bail!("the shop's flow cannot run mode {mode}"),
            None => Ok(()),
        }
    }

    pub async fn product(&self, sku: &str) -> anyhow::Result<Product> {
        self.get(&["products", sku]).await
    }

    pub async fn account(&self, customer: &str) -> anyhow::Result<Account> {
        self.get(&["accounts", customer]).await
    }

    pub async fn order(&self, id: Uuid) -> anyhow::Result<Order> {
        self.get(&["orders", &id.to_string()]).await
    }

    pub async fn orders(&self, query: &[(&str, &str)]) -> anyhow::Result<Page<Order>> {
        self.fetch(self.request(Method::GET, &["orders"]).query(query)).await
    }

    pub async fn create(&self, products: &[NewProduct], accounts: &[NewAccount]) -> anyhow::Result<()> {
        self.create_all("products", products).await?;
        self.create_all("accounts", accounts).await
    }

    async fn create_all(&self, collection: &str, rows: &[impl Serialize]) -> anyhow::Result<()> {
        for chunk in rows.chunks(ROWS_PER_REQUEST) {
            self.text(self.request(Method::POST, &[collection]).json(chunk)).await?;
        }
        Ok(())
    }

    /// With `last`, of only that many of the newest orders.
    pub async fn audit(&self, last: Option<u16>) -> anyhow::Result<Audit> {
        self.fetch(self.request(Method::GET, &["audit"]).query(&[("last", last)])).await
    }

    /// Says whether every order finished within `limit`. It outwaits a shop that is restarting.
    pub async fn drained(&self, limit: Duration) -> bool {
        self.flow_drained(None, limit).await
    }

    /// The same for a flow of one's own, if one is named.
    pub async fn flow_drained(&self, flow: Option<&str>, limit: Duration) -> bool {
        let query = [("flow", flow.unwrap_or("order")), ("status", "pending"), ("limit", "1")];
        let pending =
            async || self.fetch::<Page<IgnoredAny>>(self.request(Method::GET, &["transactions"]).query(&query)).await;
        eventually(limit, async || pending().await.is_ok_and(|page| page.items.is_empty())).await
    }

    /// The audit, once nothing is unfinished or `limit` has passed.
    pub async fn audit_at_rest(&self, last: Option<u16>, limit: Duration) -> anyhow::Result<Audit> {
        let started = Instant::now();
        self.drained(limit).await;
        // A request that a broken network held up can still arrive after a quiet moment.
        loop {
            let is_quiet = async || self.audit(Some(1)).await.is_ok_and(|audit| audit.unfinished_count() == 0);
            eventually(limit.saturating_sub(started.elapsed()), is_quiet).await;
            let audit = self.audit(last).await?;
            if audit.unfinished_count() == 0 || audit.violation_count > 0 || started.elapsed() >= limit {
                return Ok(audit);
            }
        }
    }
}

/// Says whether `condition` came true within `limit`.
pub async fn eventually(limit: Duration, mut condition: impl AsyncFnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition().await {
        if started.elapsed() >= limit {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    true
}
