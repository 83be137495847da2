//! The tools' own requests.

use reqwest::{Client, ClientBuilder, Response, redirect};
use txshop_runtime::{
    client::{CONNECT_TIMEOUT, IDLE_LIMIT, install_crypto},
    peer::CALL_TIMEOUT,
};
use url::Url;

/// A client that goes where it is told: no proxy and no redirects.
pub fn client_for(urls: &[Url]) -> ClientBuilder {
    install_crypto();
    let builder = Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .timeout(CALL_TIMEOUT)
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_LIMIT);
    // Loading the system's certificates is slow, and fails where there are none.
    if urls.iter().any(|url| url.scheme() == "https") { builder } else { builder.tls_certs_only([]) }
}

/// The body, or its first `limit` bytes.
pub async fn read_prefix(mut response: Response, limit: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk[..chunk.len().min(limit - body.len())]);
    }
    Ok(body)
}
