//! Takes a client's request, starts its transaction, and waits for the end on the client's behalf.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use axum::http::{HeaderMap, HeaderName};
use chrono::{SubsecRound, Utc};
use futures::future::select;
use serde_json::value::RawValue;
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};
use txshop_protocol::{Call, Code, Mode, Name, Problem, digest, fault::Faults, fingerprint};
use txshop_runtime::{
    backoff,
    extract::{header, idempotency_key, list_header},
};
use uuid::Uuid;

use crate::{
    Coordinator,
    application::Facts,
    flow::{Flow, file::Span},
    log::{Begun, Key, Start},
    modes,
    transaction::Transaction,
    view::View,
};

const MODE: HeaderName = HeaderName::from_static("x-tx-mode");
const FAULT: HeaderName = HeaderName::from_static("x-tx-fault");
const TIMEOUT_MS: HeaderName = HeaderName::from_static("x-tx-timeout-ms");
const PREFER: HeaderName = HeaderName::from_static("prefer");

const HOLD: HeaderName = HeaderName::from_static("x-tx-hold");

/// The default and the longest timeout, in the application's own flow and in one that has a name.
const TIMEOUTS: [(Duration, Duration); 2] =
    [(Duration::from_secs(5), Duration::from_hours(1)), (Duration::from_secs(30), Span::LONGEST)];
pub const DEFAULT_WAIT_S: u64 = 10;
const MAX_WAIT_S: u64 = 3_600;

/// What an application has made of a request's body.
pub struct Request {
    /// Whose idempotency keys it shares, and whose transactions it is listed with.
    pub scope: Name,
    pub input: Box<RawValue>,
    /// The same for every repeat of the request. Only a request with a key needs it.
    pub fingerprint: i64,
}

impl Coordinator {
    /// Gives the transaction as it stands when the client's patience ends, and whether its key was known already.
    /// `parse` gets the mode, and whether the request has a key. With no `flow`, it is the application's own.
    pub async fn submit(
        &self,
        flow: Option<&Name>,
        headers: HeaderMap,
        parse: impl FnOnce(Mode, bool) -> Result<Request, Problem>,
    ) -> Result<(View, bool), Problem> {
        let flow = self.flows.named(flow)?;
        let given_key = idempotency_key(&headers)?;
        // With no key there is nothing to replay, so a refusal need not even parse the body.
        if given_key.is_none() {
            self.check_welcome().map_err(|refusal| self.count_if_shed(refusal))?;
        }
        let named_mode: Option<Mode> = header(&headers, MODE)?.map(str::parse).transpose()?;
        let (mode, is_to_be_held) = (named_mode.unwrap_or(flow.default_mode), read_hold(&headers)?);
        let request = parse(mode, given_key.is_some())?;
        let fingerprint = match flow.name() {
            // The flow's default mode may change between two repeats.
            Some(_) => fingerprint(&(request.fingerprint, named_mode, is_to_be_held)),
            None => request.fingerprint ^ i64::from(is_to_be_held),
        };
        let key_of = |text: &str| Key { hash: key_hash(flow.name(), &request.scope, text), fingerprint };
        let key = given_key.as_ref().map(|given| key_of(&given.key));
        let quoted_key = given_key.and_then(|given| given.quoted).map(key_of);
        let (patience, start) = (
            read_patience(&headers, DEFAULT_WAIT_S),
            self.read_start(flow, &headers, (mode, read_timeout(flow, &headers)?), key, request),
        );
        // A client may wait for a long time, and must not hold its request meanwhile.
        drop(headers);

        if let Some(replay) = self.replay(quoted_key, patience).await? {
            return Ok(replay);
        }
        let tx = match self.check_welcome().and(start) {
            Ok(start) => Arc::new(Transaction::new(start, Arc::clone(flow))),
            // What would refuse the request today has no say over one that was accepted before.
            Err(refusal) => return self.replay(key, patience).await?.ok_or_else(|| self.count_if_shed(refusal)),
        };
        let ((driving, begun), mut latest) = (self.start(&tx), None);
        // One wait for both the log and the end, so that a quick transaction wakes its connection only once.
        let end = async {
            select(driving, pin!(tx.settled.wait())).await;
            if tx.is_released.load(Ordering::Relaxed) && tx.view().is_under_way() {
                Box::pin(self.wait_for(tx.start.id, &mut latest)).await;
            }
        };
        self.waiting.as_owner(patience, end).await;
        let begun = begun.await.unwrap_or_else(|_| Err(Code::Unavailable.because("its task has died")));
        match begun.map_err(|problem| problem.after_trying(self.noun(flow), Problem::REPEAT_UNDER_KEY))? {
            Begun::New => Ok((latest.map_or_else(|| tx.view(), |view| *view), false)),
            Begun::KeyTaken => {
                drop(tx);
                let replay = self.replay(key, patience).await?;
                replay.ok_or_else(|| Code::Unavailable.because("the log has lost this key; repeat the request"))
            }
        }
    }

    /// The transaction of the application's own flow that was logged under `key`.
    pub async fn find_key(&self, scope: &Name, key: &str) -> Result<Option<Uuid>, Problem> {
        Ok(self.log.find_key(key_hash(None, scope, key)).await?.map(|(id, _)| id))
    }

    fn noun(&self, flow: &Flow) -> &'static str {
        if flow.name().is_some() { "transaction" } else { self.flows.application.noun() }
    }

    fn check_welcome(&self) -> Result<(), Problem> {
        self.node.readiness.check_willing()?;
        self.engine.in_flight.check_room()
    }

    fn count_if_shed(&self, refusal: Problem) -> Problem {
        self.engine.meters.shed.increment(u64::from(refusal.code == Code::Overloaded));
        refusal
    }

    /// Logs the transaction and drives it, in a task of its own: axum drops a handler whose client has left.
    /// The log is tried once. If the row landed although that failed, recovery finds it without a driver.
    fn start(&self, tx: &Arc<Transaction>) -> (JoinHandle<()>, oneshot::Receiver<Result<Begun, Problem>>) {
        let (driver, slot) = (self.driver(Arc::clone(tx)), self.engine.in_flight.enter(tx));
        let (ticket, target) = self.pacer.join(Instant::now());
        let (report, begun) = oneshot::channel();
        let driving = tokio::spawn(async move {
            let begun = driver.engine.log.begin(Arc::clone(&driver.tx.start), target).await;
            let is_ours = matches!(begun, Ok(Begun::New));
            let _ = report.send(begun);
            if is_ours {
                modes::drive(&driver).await;
            }
            drop((slot, ticket));
        });
        (driving, begun)
    }

    /// The transaction that `key` stands for, if there is one.
    async fn replay(&self, key: Option<Key>, patience: Duration) -> Result<Option<(View, bool)>, Problem> {
        let Some(key) = key else { return Ok(None) };
        let Some((id, fingerprint)) = self.log.find_key(key.hash).await? else { return Ok(None) };
        if fingerprint != key.fingerprint {
            let owner = format!("this Idempotency-Key belongs to {id}, which has another body or mode");
            return Err(Code::IdempotencyKeyReused.because(owner));
        }
        let view = Box::pin(self.view(id)).await?;
        Ok(Some((Box::pin(self.follow(view, patience)).await, true)))
    }

    /// The transaction once it has ended or is held, or as it stands after `patience`.
    pub(crate) async fn follow(&self, first: View, patience: Duration) -> View {
        let mut latest = None;
        if first.is_under_way() {
            self.waiting.as_onlooker(patience, self.wait_for(first.id, &mut latest)).await;
        }
        latest.map_or(first, |view| *view)
    }

    /// It may be parked, or on any coordinator, so this falls back on the log.
    async fn wait_for(&self, id: Uuid, latest: &mut Option<Box<View>>) {
        for polls in 1.. {
            let mut view = None;
            match self.engine.in_flight.get(id) {
                Some(ours) => view = timeout(backoff::after(polls.min(6)), ours.settled.wait()).await.ok().cloned(),
                None => sleep(backoff::after(polls.min(4))).await,
            }
            if view.is_none() {
                view = self.view(id).await.ok();
            }
            if view.is_some_and(|view| !latest.insert(Box::new(view)).is_under_way()) {
                return;
            }
        }
    }

    fn read_start(
        &self,
        flow: &Flow,
        headers: &HeaderMap,
        (mode, timeout): (Mode, Duration),
        key: Option<Key>,
        request: Request,
    ) -> Result<Start, Problem> {
        let (id, faults, is_to_be_held) = (Uuid::now_v7(), list_header(headers, FAULT), read_hold(headers)?);
        flow.check_mode(mode)?;
        if !self.node.options.lab && (mode == Mode::None || !faults.is_empty()) {
            return Err(
                Code::LabOnly.because("X-Tx-Fault and mode none need a coordinator that was started with --lab")
            );
        }
        if is_to_be_held && mode != Mode::Tcc {
            return Err(
                Code::InvalidHeader.because(format!("X-Tx-Hold: only mode tcc can be held, and this is {mode}"))
            );
        }
        if flow.has_templates() {
            flow.check_input(
                mode,
                &Facts {
                    id,
                    scope: &request.scope,
                    input: &request.input,
                    outputs: &Arc::default(),
                    are_from_log: false,
                },
            )?;
        }
        Ok(Start {
            id,
            key,
            flow_id: flow.id,
            flow: flow.name().cloned(),
            is_to_be_held,
            // Postgres keeps microseconds.
            accepted_at: Utc::now().trunc_subsecs(6),
            mode,
            timeout,
            scope: request.scope,
            input: request.input.into(),
            faults: if faults.is_empty() { Faults::default() } else { flow.parse_faults(&faults, mode)? },
            traceparent: header(headers, Call::TRACEPARENT).unwrap_or_default().map(str::to_owned),
        })
    }
}

/// A flow's keys and an application's scopes never meet, whatever their names.
pub fn key_hash(flow: Option<&Name>, scope: &Name, key: &str) -> Uuid {
    Uuid::from_u128(flow.map_or_else(|| digest(&(scope, key)), |flow| digest(&("flow", flow, key))))
}

fn read_timeout(flow: &Flow, headers: &HeaderMap) -> Result<Duration, Problem> {
    let (default, longest) = TIMEOUTS[usize::from(flow.name().is_some())];
    match header(headers, TIMEOUT_MS)?.map(|ms| ms.parse().map(Duration::from_millis)) {
        None => Ok(flow.definition.timeout.map_or(default, |span| span.0)),
        Some(Ok(timeout)) if !timeout.is_zero() && timeout <= longest => Ok(timeout),
        Some(_) => {
            let range = format!("X-Tx-Timeout-Ms: must be a whole number from 1 to {}", longest.as_millis());
            Err(Code::InvalidHeader.because(range))
        }
    }
}

fn read_hold(headers: &HeaderMap) -> Result<bool, Problem> {
    let given = header(headers, HOLD)?.map_or(Ok(false), |text| text.to_ascii_lowercase().parse());
    given.map_err(|_| Code::InvalidHeader.because("X-Tx-Hold: must be true or false"))
}

/// As RFC 7240 asks, a preference that is not understood is ignored.
pub fn read_patience(headers: &HeaderMap, default_s: u64) -> Duration {
    let prefer = list_header(headers, PREFER).to_ascii_lowercase().replace([' ', '"'], "");
    let preferences = || prefer.split([',', ';']);
    let wait_s = preferences().find_map(|preference| preference.strip_prefix("wait=")?.parse().ok());
    let default_s = if preferences().any(|preference| preference == "respond-async") { 0 } else { default_s };
    Duration::from_secs(wait_s.unwrap_or(default_s).min(MAX_WAIT_S))
}
