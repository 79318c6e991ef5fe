//! These tests check that connections to the model and to tool servers follow the operator file's
//! `[network]` section.
//!
//! The servers' name ends in `.invalid`, which weir's resolver rejects without a query. A request
//! can therefore reach them only through a proxy or a *pin*, which is a fixed IP address that the
//! operator gives a name.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use weir_l7::Host;

use super::harness::{TestHarness, assert_contains, assert_lacks};
use super::mock_server::{db_get, read_head};
use crate::{Delegator, Error, NetworkConfig, Task, Transport, UpstreamProxy};

const SERVER_NAME: &str = "model.invalid";
const CA_FILE: &str = "ca.pem";
/// The proxy's login, `ann:secret`, as the value of a header.
const BASIC_LOGIN: &str = "Basic YW5uOnNlY3JldA==";

/// Returns a TLS acceptor for [`SERVER_NAME`], and writes its private CA to [`CA_FILE`].
fn tls_acceptor(harness: &TestHarness) -> TlsAcceptor {
    let mut ca_params = rcgen::CertificateParams::default();
    ca_params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca_params
        .distinguished_name
        .push(rcgen::DnType::CommonName, "test CA");
    let ca_key = rcgen::KeyPair::generate().unwrap();
    harness.write_file(CA_FILE, &ca_params.self_signed(&ca_key).unwrap().pem());

    let key = rcgen::KeyPair::generate().unwrap();
    let params = rcgen::CertificateParams::new([SERVER_NAME.into()]).unwrap();
    let certificate = params
        .signed_by(&key, &rcgen::Issuer::new(ca_params, ca_key))
        .unwrap();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into());
    TlsAcceptor::from(Arc::new(config.unwrap()))
}

/// Serves the harness's mock over TLS, and returns the port.
async fn start_tls_server(harness: &TestHarness) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let acceptor = tls_acceptor(harness);
    let server = harness.server.clone();
    tokio::spawn(async move {
        loop {
            let (tcp, _) = listener.accept().await.unwrap();
            if let Ok(stream) = acceptor.accept(tcp).await {
                tokio::spawn(server.clone().serve_connection(stream));
            }
        }
    });
    port
}

/// A corporate proxy that accepts every CONNECT, and serves the harness's mock over TLS inside the
/// tunnel.
struct MockProxy {
    address: SocketAddr,
    /// The head of each request to the proxy.
    heads: Arc<Mutex<Vec<String>>>,
}

impl MockProxy {
    async fn start(harness: &TestHarness) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            heads: Arc::default(),
        };
        let heads = Arc::clone(&proxy.heads);
        let acceptor = tls_acceptor(harness);
        let server = harness.server.clone();
        tokio::spawn(async move {
            loop {
                let (tcp, _) = listener.accept().await.unwrap();
                let mut tcp = BufReader::new(tcp);
                let Ok(head) = read_head(&mut tcp).await else {
                    continue;
                };
                heads.lock().unwrap().push(head);
                if tcp.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.is_ok()
                    && let Ok(stream) = acceptor.accept(tcp).await
                {
                    tokio::spawn(server.clone().serve_connection(stream));
                }
            }
        });
        proxy
    }

    fn config(&self) -> UpstreamProxy {
        UpstreamProxy::new(&format!("http://{}", self.address)).unwrap()
    }

    fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}

/// Points both the model and the tool server at `origin`.
fn set_origin(harness: &mut TestHarness, origin: &str) {
    harness.config.model.as_mut().unwrap().base_url = Some(format!("{origin}/v1"));
    harness.config.tool_servers[0].transport = Transport::Http {
        url: format!("{origin}/mcp"),
        token: None,
    };
}

fn pinned_to_loopback(name: &str) -> NetworkConfig {
    NetworkConfig {
        pins: [(Host::parse(name).unwrap(), Ipv4Addr::LOCALHOST.into())].into(),
        ..Default::default()
    }
}

fn with_extra_ca(mut network: NetworkConfig, harness: &TestHarness) -> NetworkConfig {
    network
        .trust
        .add_file(&harness.directory.path().join(CA_FILE))
        .unwrap();
    network
}

/// Runs a delegation that needs both the model and the tool server.
async fn delegate(harness: &TestHarness, network: NetworkConfig) -> Result<(), Error> {
    harness.server.state().script = [db_get(json!({"text": "from the tool"}))].into();
    let sandboxes = Arc::new(harness.sandboxes.clone());
    let state_dir = harness.directory.path();
    let delegator = Delegator::open_with_network(
        harness.config.clone(),
        network,
        &harness.limits,
        state_dir,
        sandboxes,
    )
    .await?;

    let turn = delegator.conversation("ann", "t")?.begin().await?;
    let answer = turn.delegate(&Task::new("the task"), &|_| {}).await;
    turn.end().await?;
    assert_eq!(answer?, "done");
    assert_eq!(harness.results(), ["from the tool"]);
    Ok(())
}

#[tokio::test]
async fn a_pinned_name_is_reached_at_its_pin_and_verified_against_extra_ca() {
    let mut harness = TestHarness::new(&[]).await;
    let port = start_tls_server(&harness).await;
    set_origin(&mut harness, &format!("https://{SERVER_NAME}:{port}"));

    let without_ca = delegate(&harness, pinned_to_loopback(SERVER_NAME)).await;
    assert_contains(without_ca.unwrap_err(), "certificate");
    assert!(harness.server.state().methods.is_empty());

    delegate(
        &harness,
        with_extra_ca(pinned_to_loopback(SERVER_NAME), &harness),
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn a_certificate_from_extra_ca_must_still_match_the_name() {
    let mut harness = TestHarness::new(&[]).await;
    let port = start_tls_server(&harness).await;
    set_origin(&mut harness, &format!("https://other.invalid:{port}"));

    let result = delegate(
        &harness,
        with_extra_ca(pinned_to_loopback("other.invalid"), &harness),
    )
    .await;
    assert_contains(result.unwrap_err(), "not valid for name");
}

#[tokio::test]
async fn https_is_tunnelled_through_the_corporate_proxy_with_its_login() {
    let mut harness = TestHarness::new(&[]).await;
    let proxy = MockProxy::start(&harness).await;
    set_origin(&mut harness, &format!("https://{SERVER_NAME}"));
    let mut config = proxy.config();
    config.set_basic_auth("ann:secret").unwrap();

    let network = NetworkConfig {
        proxy: Some(config),
        ..Default::default()
    };
    delegate(&harness, with_extra_ca(network, &harness))
        .await
        .unwrap();
    assert_contains(&proxy.heads()[0], "CONNECT model.invalid:443 HTTP/1.1\r\n");
    assert_contains(&proxy.heads()[0], BASIC_LOGIN);
    // The login is for the proxy alone, and must not be sent through the tunnel.
    assert_lacks(&harness.server.state().heads[0], BASIC_LOGIN);
}

#[tokio::test]
async fn plain_http_is_sent_to_the_corporate_proxy_with_its_login() {
    let mut harness = TestHarness::new(&[]).await;
    set_origin(&mut harness, &format!("http://{SERVER_NAME}"));
    // The mock answers a request for a full URL too, so it serves as the proxy.
    let mut config = UpstreamProxy::new(&harness.server.url).unwrap();
    config.set_basic_auth("ann:secret").unwrap();

    delegate(
        &harness,
        NetworkConfig {
            proxy: Some(config),
            ..Default::default()
        },
    )
    .await
    .unwrap();
    let head = harness.server.state().heads[0].clone();
    assert_contains(
        &head,
        "POST http://model.invalid/v1/chat/completions HTTP/1.1\r\n",
    );
    assert_contains(&head, BASIC_LOGIN);
}

#[tokio::test]
async fn loopback_and_the_no_proxy_list_bypass_the_corporate_proxy() {
    let mut harness = TestHarness::new(&[]).await;
    let proxy = MockProxy::start(&harness).await;
    // The harness's servers are at 127.0.0.1, so this succeeds without the proxy.
    delegate(
        &harness,
        NetworkConfig {
            proxy: Some(proxy.config()),
            ..Default::default()
        },
    )
    .await
    .unwrap();

    set_origin(&mut harness, &format!("https://{SERVER_NAME}"));
    let mut config = proxy.config();
    config.add_no_proxy(SERVER_NAME).unwrap();
    let result = delegate(
        &harness,
        NetworkConfig {
            proxy: Some(config),
            ..Default::default()
        },
    )
    .await;
    // The name has no pin, so a failure to resolve it shows that weir tried to connect directly.
    assert_contains(result.unwrap_err(), "does not resolve");
    assert!(proxy.heads().is_empty());
}
