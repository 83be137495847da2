//! The console, in headless Chromium, driven over WebDriver.

use std::process::Command;

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use serde_json::{Value, json};
use txshop_lab::shop::eventually;

use crate::harness::*;

const ENTER: &str = "\u{e007}";

struct Browser {
    driver: Process,
    session: String,
    origin: String,
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.driver.child.id().unwrap() as i32), Signal::SIGKILL);
    }
}

impl Browser {
    async fn open(shop: &Shop) -> Option<Self> {
        let Ok(program) = which::which("chromedriver") else {
            skip("a test of the console, which needs Chromium and chromedriver");
            return None;
        };
        let (port, mut command) = (free_port(), Command::new(program));
        std::os::unix::process::CommandExt::process_group(command.arg(format!("--port={port}")), 0);
        let mut browser = Self {
            driver: Process::start(command, port).await,
            session: "session".into(),
            origin: shop.url("coordinator"),
        };
        let profile = format!("--user-data-dir={}", shop.dir().join("browser").display());
        let arguments = [
            "--headless=new",
            "--no-sandbox",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-dev-shm-usage",
            &profile,
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL"}, "timeouts": {"implicit": 30_000}});
        let session = browser.send("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session = format!("session/{}", session["sessionId"].as_str().unwrap());
        Some(browser)
    }

    async fn send(&self, command: &str, body: Value) -> Value {
        let reply =
            Reply::of(client().post(format!("{}/{}{command}", self.driver.url, self.session)).json(&body)).await;
        assert_eq!(reply.status, 200, "{command} {body}: {}", reply.json["value"]["message"]);
        reply.json["value"].clone()
    }

    async fn visit(&self, path: &str) {
        self.send("/url", json!({"url": format!("{}{path}", self.origin)})).await;
    }

    async fn evaluate(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let element = self.send("/element", json!({"using": "css selector", "value": selector})).await;
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.send(&format!("/element/{id}/{action}"), body).await;
    }

    async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    async fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({})).await;
        self.act(selector, "value", json!({"text": text})).await;
    }

    async fn sees(&self, words: &str) {
        let mut text = Value::Null;
        let seen = eventually(std::time::Duration::from_secs(60), async || {
            text = self.evaluate("document.body.innerText").await;
            text.as_str().unwrap().contains(words)
        });
        assert!(seen.await, "the page never said {words:?}: {text}");
    }

    /// Failed requests are logged too, and are expected where something is down.
    async fn assert_no_script_errors(&self) {
        let log = self.send("/se/log", json!({"type": "browser"})).await;
        let errors: Vec<_> = log
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network")
            .collect();
        assert!(errors.is_empty(), "{errors:?}");
    }
}

#[tokio::test]
async fn the_console_places_an_order_shows_a_compensation_and_survives_a_crash() {
    with_shop(&[], async |shop| {
        let Some(browser) = Browser::open(shop).await else { return };
        browser.visit("/").await;
        browser.fill("[name=customer]", &format!("bob{ENTER}")).await;
        browser.sees("Took the money that it had frozen").await;
        assert_eq!(shop.get("/accounts/bob").await.json["spent_cents"], 2_400);

        browser.click("[value=saga]").await;
        browser.click("[value=declined]").await;
        browser.sees("payment.forward=decline").await;
        browser.click("button.primary").await;
        browser.sees("Gave the items back").await;
        browser.send("/refresh", json!({})).await;
        browser.sees("Gave the items back").await;

        browser.click("[value=crash-after-decision]").await;
        browser.click("button.primary").await;
        browser.sees("carried on from the log").await;
        let outage = shop.take_down("coordinator").unwrap();
        browser.sees("The coordinator is not answering").await;
        drop(outage);
        until("it reconnects", async || browser.evaluate("document.getElementById('offline').hidden").await == true)
            .await;

        browser.visit("/#/shop").await;
        browser.sees("Accounts").await;
        let button = "document.querySelectorAll('.supply button')[1]";
        browser.evaluate(&format!("[1, 2, 3].map(() => {button}.click())")).await;
        browser.sees("Added 100 to carol").await;
        assert_eq!(shop.get("/accounts/carol").await.json["balance_cents"], 100);

        browser.visit("/#/compare").await;
        browser.sees("One order, every mode").await;
        browser.click("button.primary").await;
        browser.sees("does not add up").await;
        browser.visit("/docs").await;
        browser.sees("Place an order").await;
        browser.assert_no_script_errors().await;
    })
    .await;
}

#[tokio::test]
async fn the_console_shows_names_as_text_and_works_with_a_token() {
    let (shop, name) = (Shop::start(txshop(&["up"]), Some("secret")).await, "<img src=x onerror=alert(1)>");
    let Some(browser) = Browser::open(&shop).await else { return };
    let token = [("authorization", "Bearer secret")];
    shop.post("/products", &token, &json!({"sku": name, "price_cents": 1, "quantity": 1})).await;
    browser.visit("/").await;
    browser.sees("needs its token").await;
    browser.fill("[name=token]", &format!("secret{ENTER}")).await;
    browser.fill("[name=sku]", &format!("{name}{ENTER}")).await;
    for (view, words) in [
        (None, format!("{name}: wanted 2")),
        (Some("/#/shop"), format!("{name}\t1")),
        (Some("/#/operations"), format!("{name}: wanted 2")),
    ] {
        if let Some(view) = view {
            browser.visit(view).await;
            browser.sees(if view.ends_with("shop") { "Accounts" } else { "All orders" }).await;
        }
        browser.sees(&words).await;
        assert_eq!(browser.evaluate("document.querySelectorAll('img').length").await, 0);
    }
    browser.assert_no_script_errors().await;
    assert!(shop.get("/").await.headers["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
}
