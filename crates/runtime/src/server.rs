//! The HTTP server, with every limit that axum leaves open: connections, time to send, bytes held.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use axum::{
    Router,
    body::Body,
    http::{Method, Request, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{body::Body as _, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    task::{self, AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tower::ServiceExt;
use tower_http::catch_panic::CatchPanicLayer;
use txshop_wire::{Code, Problem, Role};

use crate::{
    guard::Guard,
    options::{DEFAULT_PORT, RoleOptions, port_of},
    status::Readiness,
};

pub const MAX_BODY_BYTES: usize = 1 << 20;
/// A batch is closed at 1 MiB, but its last call may be that large again.
const MAX_BATCH_BODY_BYTES: usize = 4 << 20;
/// Bodies up to this size are bounded by the number of connections alone.
const SMALL_BODY_BYTES: usize = 8 << 10;
const LARGE_BODIES_BUDGET_BYTES: usize = 32 << 20;
const MAX_CONNECTIONS: u64 = 6_144;
/// Also how long an idle connection is kept.
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Server {
    listener: TcpListener,
    front: Arc<Front>,
}

/// What a request passes before it reaches its route.
struct Front {
    guard: Guard,
    readiness: Readiness,
    router: Router,
    body_budget: Semaphore,
}

/// Since when a connection has been waiting for its client; `None` while we owe it an answer.
type IdleSince = Arc<Mutex<Option<Instant>>>;

impl Server {
    pub fn bind(
        role: Role,
        options: &RoleOptions,
        guard: Guard,
        readiness: Readiness,
        router: Router,
    ) -> anyhow::Result<Self> {
        let address = SocketAddr::new(options.host, options.port.unwrap_or(port_of(role, DEFAULT_PORT)));
        let listener = listen(address).with_context(|| format!("cannot listen on {address}"))?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        let router = router
            .fallback(async |uri: Uri| Code::NotFound.because(format!("there is no route {}", uri.path())))
            .method_not_allowed_fallback(async |method: Method, uri: Uri| {
                Code::MethodNotAllowed.because(format!("{} does not take {method}", uri.path()))
            })
            .layer(CatchPanicLayer::custom(|_| Code::Internal.because("a bug; see the log").into_response()))
            .with_state(());
        let body_budget = Semaphore::new(LARGE_BODIES_BUDGET_BYTES);
        Ok(Self { listener, front: Arc::new(Front { guard, readiness, router, body_budget }) })
    }

    /// Serves until `life` ends, and then gives the requests under way a moment to finish.
    pub async fn serve_during<T>(self, life: impl Future<Output = T>) -> T {
        let graceful = GracefulShutdown::new();
        let mut tasks = JoinSet::new();
        let result = tokio::select! {
            result = life => result,
            never = self.accept(&graceful, &mut tasks) => match never {},
        };
        drop(self.listener);
        let _ = timeout(CLOSE_TIMEOUT, graceful.shutdown()).await;
        result
    }

    async fn accept(&self, graceful: &GracefulShutdown, tasks: &mut JoinSet<()>) -> Infallible {
        // The rest of the descriptors are for databases and calls to other roles.
        let max_connections = (raise_open_file_limit() * 2 / 3).min(MAX_CONNECTIONS) as usize;
        let mut open: HashMap<task::Id, (AbortHandle, IdleSince)> = HashMap::new();
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(64 << 10).writev(false);
        loop {
            let accepted = tokio::select! {
                Some(ended) = tasks.join_next_with_id() => {
                    open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                    continue;
                }
                accepted = self.listener.accept(), if open.len() < max_connections => accepted,
                () = sleep(Duration::from_millis(100)), if open.len() >= max_connections => {
                    let is_idle = |since: &IdleSince| since.lock().is_some_and(|since| since.elapsed().as_secs() >= 1);
                    open.values().filter(|(_, since)| is_idle(since)).for_each(|(task, _)| task.abort());
                    continue;
                }
            };
            let stream = match accepted.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(20)).await;
                    continue;
                }
            };
            let idle_since: IdleSince = Arc::new(Mutex::new(Some(Instant::now())));
            let (front, watched) = (Arc::clone(&self.front), Arc::clone(&idle_since));
            let service = service_fn(move |request| Arc::clone(&front).respond(request, Arc::clone(&watched)));
            let connection = graceful.watch(http.serve_connection(TokioIo::new(stream), service));
            let task = tasks.spawn(async move {
                if let Err(error) = connection.await {
                    tracing::trace!("connection ended: {error}");
                }
            });
            open.insert(task.id(), (task, idle_since));
        }
    }
}

impl Front {
    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        idle_since: IdleSince,
    ) -> Result<Response, Infallible> {
        let response = match self.admit(request).await {
            Ok(request) => {
                *idle_since.lock() = None;
                self.router.clone().oneshot(request).await?
            }
            Err(problem) => problem.into_response(),
        };
        *idle_since.lock() = Some(Instant::now());
        Ok(response)
    }

    async fn admit(&self, request: Request<Incoming>) -> Result<Request<Body>, Problem> {
        let (parts, body) = request.into_parts();
        self.guard.admit(&parts)?;
        let path = parts.uri.path();
        let is_batch = path == "/batch" || path.starts_with("/internal/");
        let limit = if is_batch { MAX_BATCH_BODY_BYTES } else { MAX_BODY_BYTES };
        let bytes = timeout(BODY_TIMEOUT, self.read(body, limit)).await;
        let bytes = bytes.map_err(|_| Code::RequestTimeout.because("the body took over 10 s to arrive"))??;
        if path != "/healthz" {
            self.readiness.check()?;
        }
        Ok(Request::from_parts(parts, bytes.into()))
    }

    async fn read(&self, body: Incoming, limit: usize) -> Result<Bytes, Problem> {
        let too_large = || Code::BodyTooLarge.because(format!("the body is over the limit of {limit} bytes"));
        let expected = body.size_hint().exact().map_or(limit, |bytes| bytes as usize);
        if expected > limit {
            // Closing on unread bytes resets the connection, and the client would lose the answer.
            let discard = Limited::new(body, 8 * limit).into_data_stream();
            tokio::spawn(timeout(BODY_TIMEOUT, futures::TryStreamExt::try_for_each(discard, async |_| Ok(()))));
            return Err(too_large());
        }
        let _budget = match expected {
            ..=SMALL_BODY_BYTES => None,
            _ => self.body_budget.acquire_many(expected as u32).await.ok(),
        };
        match Limited::new(body, limit).collect().await {
            Ok(collected) => Ok(collected.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
            Err(error) => Err(Code::InvalidJson.because(format!("the body broke off: {error}"))),
        }
    }
}

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4_096)
}

/// Gives the limit that is then in force.
pub fn raise_open_file_limit() -> u64 {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1_024, 1_024));
    let wanted = hard.min(10_240).max(soft);
    setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted)
}

/// Listens from now on for Ctrl-C or SIGTERM.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
