//! Keep-alive connections with no HTTP client on top. The generator shares its cores with what it
//! measures, so what a client library spends on a request is taken from the shop.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use txshop_runtime::peer::{Secret, join};
use txshop_server::guard::check_token;
use url::{Position, Url};

const ANSWER_LIMIT: Duration = Duration::from_secs(70);
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Posts to one URL.
pub struct Pool {
    address: String,
    path: String,
    /// What follows the path in every request.
    preamble: String,
    /// Last in, first out, so that no more connections stay busy than are needed.
    idle: Mutex<Vec<TcpStream>>,
}

pub struct Sent {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Pool {
    pub fn new(base: &Url, path: &[&str], token: Option<&Secret>) -> anyhow::Result<Self> {
        ensure!(base.scheme() == "http", "load is sent over plain HTTP only; give the coordinator's own http:// URL");
        let (target, host) = (join(base, path), &base[Position::BeforeHost..Position::AfterPort]);
        let mut preamble = format!(" HTTP/1.1\r\nhost: {host}\r\ncontent-type: application/json\r\n");
        if let Some(token) = token {
            check_token(token)?;
            preamble.extend(["authorization: Bearer ", &token.0, "\r\n"]);
        }
        let address = format!("{}:{}", base.host_str().unwrap_or_default(), base.port().unwrap_or(80));
        Ok(Self { address, path: target.path().into(), preamble, idle: Mutex::default() })
    }

    /// `headers` must be our own text, never a user's. A failure is a few words that many failures can
    /// be counted under.
    pub async fn post(&self, headers: &[(&str, &str)], body: &str) -> Result<Sent, String> {
        self.post_to(&self.path, headers, body).await
    }

    /// The same for another path of that server, which must be our own text too.
    pub async fn post_to(&self, path: &str, headers: &[(&str, &str)], body: &str) -> Result<Sent, String> {
        let mut request = String::with_capacity(self.preamble.len() + body.len() + 512);
        request.extend(["POST ", path, &self.preamble]);
        request.extend(headers.iter().flat_map(|(name, value)| [name, ": ", value, "\r\n"]));
        request.extend(["content-length: ", &body.len().to_string(), "\r\n\r\n", body]);
        let answered = timeout(ANSWER_LIMIT, self.exchange(request.into_bytes())).await.map_err(|_| "no answer")?;
        answered.map_err(|error| error.root_cause().to_string())
    }

    async fn exchange(&self, mut buffer: Vec<u8>) -> anyhow::Result<Sent> {
        let mut stream = match self.take_idle() {
            Some(stream) => stream,
            None => Box::pin(self.connect()).await?,
        };
        stream.write_all(&buffer).await?;
        buffer.clear();
        loop {
            ensure!(stream.read_buf(&mut buffer).await? > 0, "the connection closed before the answer");
            ensure!(buffer.len() <= MAX_ANSWER_BYTES, "the answer is too long");
            if let Some(head) = Head::parse(&buffer)?.filter(|head| buffer.len() - head.bytes >= head.body_bytes) {
                self.idle.lock().extend(head.stays_open.then_some(stream));
                buffer.drain(..head.bytes);
                return Ok(Sent { status: head.status, body: buffer });
            }
        }
    }

    /// A connection with anything to read has been closed by the server.
    fn take_idle(&self) -> Option<TcpStream> {
        let mut idle = self.idle.lock();
        let is_open =
            |stream: &TcpStream| stream.try_read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        std::iter::from_fn(|| idle.pop()).find(is_open)
    }

    async fn connect(&self) -> std::io::Result<TcpStream> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// What comes before an answer's body.
struct Head {
    status: u16,
    bytes: usize,
    body_bytes: usize,
    stays_open: bool,
}

impl Head {
    /// `None` until all of it has arrived.
    fn parse(received: &[u8]) -> anyhow::Result<Option<Self>> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(bytes) = response.parse(received)? else { return Ok(None) };
        let header = |name: &str| {
            let found = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.and_then(|header| str::from_utf8(header.value).ok())
        };
        let length = header("content-length").context("the answer has no Content-Length; is a proxy in between?")?;
        let stays_open = !header("connection").is_some_and(|value| value.eq_ignore_ascii_case("close"));
        Ok(Some(Self { status: response.code.unwrap_or_default(), bytes, body_bytes: length.parse()?, stays_open }))
    }
}
