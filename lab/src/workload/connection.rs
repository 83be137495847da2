//! Keep-alive connections straight on hyper: the generator shares its cores with what it measures.

use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Uri,
    client::conn::http1::{self, SendRequest},
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderValue},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::timeout};
use txshop_runtime::{link::join, options::Secret};
use url::{Position, Url};

const ANSWER_LIMIT: Duration = Duration::from_secs(70);

type Connection = SendRequest<Full<Bytes>>;

/// Posts to one URL.
pub struct Pool {
    address: String,
    host: HeaderValue,
    path: Uri,
    authorization: Option<HeaderValue>,
    /// Last in, first out, so that no more connections stay busy than are needed.
    idle: Mutex<Vec<Connection>>,
}

pub struct Sent {
    pub status: u16,
    pub body: Bytes,
}

impl Pool {
    pub fn new(base: &Url, path: &[&str], token: Option<&Secret>) -> anyhow::Result<Self> {
        ensure!(base.scheme() == "http", "load is sent over plain HTTP only; give the coordinator's own http:// URL");
        Ok(Self {
            address: format!("{}:{}", base.host_str().unwrap_or_default(), base.port().unwrap_or(80)),
            host: base[Position::BeforeHost..Position::AfterPort].parse()?,
            path: join(base, path).path().parse()?,
            authorization: token.map(|token| format!("Bearer {}", token.0).parse()).transpose()?,
            idle: Mutex::default(),
        })
    }

    /// A failure is a few words that many failures can be counted under.
    pub async fn post(&self, headers: &[(&'static str, &str)], body: Bytes) -> Result<Sent, String> {
        let answered = timeout(ANSWER_LIMIT, self.exchange(headers, body)).await.map_err(|_| "no answer")?;
        answered.map_err(|error| error.root_cause().to_string())
    }

    async fn exchange(&self, headers: &[(&'static str, &str)], body: Bytes) -> anyhow::Result<Sent> {
        let request = Request::post(self.path.clone()).header(HOST, self.host.clone());
        let request = request.header(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let request = self.authorization.iter().fold(request, |request, token| request.header(AUTHORIZATION, token));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut connection = self.connection().await?;
        let response = connection.send_request(request.body(Full::new(body))?).await?;
        let sent = Sent { status: response.status().as_u16(), body: response.collect().await?.to_bytes() };
        self.idle.lock().push(connection);
        Ok(sent)
    }

    async fn connection(&self) -> anyhow::Result<Connection> {
        loop {
            let Some(mut idle) = self.idle.lock().pop() else { break };
            if idle.ready().await.is_ok() {
                return Ok(idle);
            }
        }
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        let (connection, driver) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(connection)
    }
}
