//! A fuzz target for the responses of an OAuth token endpoint.

use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use weir_credentials::{
    CredentialInputs, CredentialScope, Credentials, InferenceConfig, ProviderConfig, TokenCache,
};
use weir_l7::http::{HeadScanner, Request, RequestHead};
use weir_l7::{Authority, Host};
use weir_limits::{BufferPool, Settings};
use weir_net::{
    BoxedFuture, BufferedStream, Dialer, DnsLookup, Network, NetworkConfig, ResolvedAddresses,
};
use weir_policy::Policy;

use crate::{LIMITS, block_on};

const PROFILE: &str = "id: p
display_name: P
endpoints: [{ host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full }]
credentials:
  - name: key
    env_vars: [KEY]
    refresh: { strategy: oauth2_client_credentials, token_url: 'http://127.0.0.1:1/t' }
";
const CONFIG: &str = "[[provider]]
name = 'p'
profile = 'p.yaml'
client_id = 'me'
material = { client_secret.env = 'SECRET' }
";
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: a.test\r\n\
    Authorization: Bearer openshell:resolve:env:v1_KEY\r\n\r\n";

#[derive(Deserialize)]
struct OperatorFile {
    provider: Vec<ProviderConfig>,
}

/// One provider, whose credential is a token from the client credentials flow.
static CREDENTIALS: LazyLock<Arc<Credentials>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("p.yaml"), PROFILE).unwrap();
    let inputs = CredentialInputs {
        providers: &toml::from_str::<OperatorFile>(CONFIG).unwrap().provider,
        provider_args: &["p".into()],
        inference: &InferenceConfig::default(),
        directory: directory.path(),
        state_dir: None,
        environment: &|name| {
            if name == "SECRET" {
                Some("the client's secret".into())
            } else {
                None
            }
        },
        limits: &LIMITS,
    };
    Arc::new(
        block_on(Credentials::load(
            &inputs,
            &mut Policy::deny_all(&Settings::default()),
        ))
        .unwrap(),
    )
});

/// A token endpoint in memory, which sends the same bytes on every connection and then closes it.
#[derive(Clone)]
struct MockIssuer(Vec<u8>);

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
        Box::pin(async {
            let (client, mut server) = tokio::io::duplex(1 << 16);
            let response = Cursor::new(self.0.clone());
            tokio::spawn(async move {
                let mut endpoint = tokio::io::join(response, tokio::io::sink());
                tokio::io::copy_bidirectional(&mut server, &mut endpoint).await
            });
            Ok(BufferedStream::new(client, buffers))
        })
    }
}

fn parse_request(head: &[u8]) -> Request {
    match RequestHead::parse(
        &mut HeadScanner::default(),
        head,
        &weir_limits::Limits::default(),
    ) {
        Ok(Some((RequestHead::Request(request), length))) if length == head.len() => request,
        _ => panic!("it is not one request: {}", head.escape_ascii()),
    }
}

/// Treats the input as the endpoint's whole HTTP response. Only a 2xx response may yield a token,
/// and the token must not change anything in a request except the placeholder.
pub(crate) fn reply(input: &[u8]) {
    // Loading starts a runtime, so it has to happen outside the one below.
    let credentials = &*CREDENTIALS;
    let request = parse_request(REQUEST);
    let issuer = MockIssuer(input.into());
    let outcome = block_on(async {
        let network = Network::with_transport(
            issuer.clone(),
            issuer,
            NetworkConfig::default(),
            &BufferPool::new(&LIMITS),
        );
        let tokens = TokenCache::new(Arc::new(network), &LIMITS);
        let destination = Authority::parse("a.test", Some(443)).unwrap();
        CredentialScope::new(credentials, &tokens, &destination, &request.target, true)
            .inject_head(&request, false)
            .await
    });
    let injected = match outcome {
        Ok(injected) => injected.unwrap(),
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            return;
        }
    };
    assert_eq!(input[b"HTTP/1.1 ".len()], b'2');

    // The upstream server must see one request, with no extra header.
    let mut encoded = Vec::new();
    injected.encode(&mut encoded);
    let received = parse_request(&encoded);
    let names: Vec<_> = received
        .fields
        .iter()
        .map(|(name, _)| name)
        .filter(|name| *name != "Accept-Encoding")
        .collect();
    assert_eq!(names, ["Host", "Authorization"]);
    let token = received
        .fields
        .get("authorization")
        .unwrap()
        .strip_prefix(b"Bearer ")
        .unwrap();

    // If the response's body is plain JSON, without chunked framing, the token must be the one in
    // it.
    let body = input
        .windows(4)
        .position(|window| window == b"\r\n\r\n")
        .map(|end| &input[end + 4..]);
    if let Some(Ok(document @ serde_json::Value::Object(_))) = body.map(serde_json::from_slice) {
        assert_eq!(
            document["access_token"].as_str().map(str::as_bytes),
            Some(token)
        );
    }
}
