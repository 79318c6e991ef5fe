//! An OAuth token endpoint in memory, which stands in for the whole network.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use weir_l7::Host;
use weir_limits::{BufferPool, lock};
use weir_net::{BoxedFuture, BufferedStream, Dialer, DnsLookup, ResolvedAddresses};

/// A token endpoint that answers each connection after one second, with the next queued response.
/// If none is queued, it never answers. Clones share their state.
#[derive(Clone, Default)]
pub(super) struct MockIssuer(Arc<Mutex<IssuerState>>);

#[derive(Default)]
struct IssuerState {
    responses: VecDeque<String>,
    forms: Vec<String>,
    authorizations: Vec<Option<String>>,
}

impl MockIssuer {
    /// Queues a whole HTTP response.
    pub(super) fn queue_response(&self, response: String) {
        lock(&self.0).responses.push_back(response);
    }

    /// Queues a 200 response with this body.
    pub(super) fn queue_json(&self, json: &str) {
        self.queue_response(format!("HTTP/1.1 200 OK\r\n\r\n{json}"));
    }

    /// Returns the body of each request so far.
    pub(super) fn forms(&self) -> Vec<String> {
        lock(&self.0).forms.clone()
    }

    /// Returns the `Authorization` header of each request so far.
    pub(super) fn authorizations(&self) -> Vec<Option<String>> {
        lock(&self.0).authorizations.clone()
    }

    async fn serve(self, mut stream: DuplexStream) {
        let mut request = vec![0; 4096];
        let length = stream.read(&mut request).await.unwrap();
        self.record(&String::from_utf8_lossy(&request[..length]));

        tokio::time::sleep(Duration::from_secs(1)).await;
        let response = lock(&self.0).responses.pop_front();
        match response {
            Some(response) => stream.write_all(response.as_bytes()).await.unwrap(),
            None => {
                // This keeps the connection open until the client closes it.
                let _ = stream.read(&mut [0]).await;
            }
        }
    }

    fn record(&self, request: &str) {
        let (head, form) = request.split_once("\r\n\r\n").unwrap();
        let authorization = head
            .lines()
            .find_map(|line| line.strip_prefix("Authorization: "));
        let mut state = lock(&self.0);
        state.forms.push(form.into());
        state.authorizations.push(authorization.map(str::to_owned));
    }
}

impl DnsLookup for MockIssuer {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async { None })
    }
}

impl Dialer for MockIssuer {
    fn dial<'a>(
        &'a self,
        _: SocketAddr,
        buffers: &'a BufferPool,
    ) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        let (client, server) = duplex(1 << 20);
        tokio::spawn(self.clone().serve(server));
        Box::pin(async { Ok(BufferedStream::new(client, buffers)) })
    }
}
