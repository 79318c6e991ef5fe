//! What a token endpoint answers.

use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use weir_credentials::{CredentialInputs, CredentialScope, Credentials, InferenceConfig, ProviderConfig, TokenCache};
use weir_l7::http::{HeadScanner, Request, RequestHead};
use weir_l7::{Authority, Host};
use weir_limits::{BufferPool, Settings};
use weir_net::{BoxedFuture, BufferedStream, Dialer, DnsLookup, Network, NetworkConfig, ResolvedAddresses};
use weir_policy::Policy;

use crate::{LIMITS, block_on};

const PROFILE: &str = "id: p
display_name: P
endpoints: [{ host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full }]
credentials:
  - { name: key, env_vars: [KEY], refresh: { strategy: oauth2_client_credentials, token_url: 'http://127.0.0.1:1/t' } }
";
const CONFIG: &str = "[[provider]]
name = 'p'
profile = 'p.yaml'
client_id = 'me'
material = { client_secret.env = 'SECRET' }
";
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: a.test\r\nAuthorization: Bearer openshell:resolve:env:v1_KEY\r\n\r\n";

#[derive(Deserialize)]
struct Config {
    provider: Vec<ProviderConfig>,
}

static CREDENTIALS: LazyLock<Arc<Credentials>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("p.yaml"), PROFILE).unwrap();
    let setup = CredentialInputs {
        providers: &toml::from_str::<Config>(CONFIG).unwrap().provider,
        provider_args: &["p".into()],
        inference: &InferenceConfig::default(),
        directory: directory.path(),
        state_dir: None,
        environment: &|name| (name == "SECRET").then(|| "the client's secret".into()),
        limits: &LIMITS,
    };
    Arc::new(block_on(Credentials::load(&setup, &mut Policy::deny_all(&Settings::default()))).unwrap())
});

/// A token endpoint in memory, which gives every connection the same bytes and then closes it.
#[derive(Clone)]
struct Issuer(Vec<u8>);

impl DnsLookup for Issuer {
    fn lookup<'a>(&'a self, _: &'a Host) -> BoxedFuture<'a, Option<ResolvedAddresses>> {
        Box::pin(async { None })
    }
}

impl Dialer for Issuer {
    fn dial<'a>(&'a self, _: SocketAddr, buffers: &'a BufferPool) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        Box::pin(async {
            let (near, mut far) = tokio::io::duplex(1 << 16);
            let reply = Cursor::new(self.0.clone());
            tokio::spawn(async move {
                let mut peer = tokio::io::join(reply, tokio::io::sink());
                tokio::io::copy_bidirectional(&mut far, &mut peer).await
            });
            Ok(BufferedStream::new(near, buffers))
        })
    }
}

fn parse(head: &[u8]) -> Request {
    match RequestHead::parse(&mut HeadScanner::default(), head, &weir_limits::Limits::default()) {
        Ok(Some((RequestHead::Request(request), length))) if length == head.len() => request,
        _ => panic!("it is not one request: {}", head.escape_ascii()),
    }
}

/// The input is the endpoint's whole response. Only a success gives a token, and that fills its one place in a request.
pub(crate) fn reply(input: &[u8]) {
    let (credentials, request, issuer) = (&*CREDENTIALS, parse(REQUEST), Issuer(input.into()));
    let lent = block_on(async {
        let network =
            Network::with_transport(issuer.clone(), issuer, NetworkConfig::default(), &BufferPool::new(&LIMITS));
        let (tokens, to) =
            (TokenCache::new(Arc::new(network), &LIMITS), Authority::parse("a.test", Some(443)).unwrap());
        CredentialScope::new(credentials, &tokens, &to, &request.target, true).inject_head(&request, false).await
    });
    let lent = match lent {
        Ok(lent) => lent.unwrap(),
        Err(fault) => return assert!(!fault.to_string().contains(char::is_control)),
    };
    assert_eq!(input[b"HTTP/1.1 ".len()], b'2');

    let mut sent = Vec::new();
    lent.encode(&mut sent);
    let read = parse(&sent);
    let names: Vec<_> = read.fields.iter().map(|(name, _)| name).filter(|name| *name != "Accept-Encoding").collect();
    assert_eq!(names, ["Host", "Authorization"]);
    let token = read.fields.get("authorization").unwrap().strip_prefix(b"Bearer ").unwrap();

    // A body that is plain to see says which token it must be.
    let body = input.windows(4).position(|window| window == b"\r\n\r\n").map(|end| &input[end + 4..]);
    if let Some(Ok(document @ serde_json::Value::Object(_))) = body.map(serde_json::from_slice) {
        assert_eq!(document["access_token"].as_str().map(str::as_bytes), Some(token));
    }
}
