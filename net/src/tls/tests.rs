//! These tests run both sides of TLS over streams in memory, and check the handshake's limits and
//! errors.

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_l7::Host;
use weir_limits::{BufferPool, Limits};

use super::*;
use crate::{BufferedStream, CertificateAuthority, TlsError, TransportError};

/// This is the start of a 16 KiB record that begins a ClientHello of 60,000 bytes.
const ENDLESS_HELLO: &[u8] = b"\x16\x03\x01\x40\x00\x01\x00\xea\x60";
const DUPLEX_BYTES: usize = 64 * 1024;

fn host(name: &str) -> Host {
    Host::parse(name).unwrap()
}

fn new_ca() -> CertificateAuthority {
    CertificateAuthority::new("box", &Limits::default()).unwrap()
}

fn trusting(ca: &CertificateAuthority) -> TrustStore {
    let mut trust = TrustStore::default();
    trust
        .add(vec![
            PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap(),
        ])
        .unwrap();
    trust
}

fn buffered(io: DuplexStream) -> BufferedStream {
    BufferedStream::new(io, &BufferPool::new(&Limits::default()))
}

/// Returns the id of the limit that ended a handshake, and the seconds since it `started`.
fn limit_and_seconds<T>(outcome: Result<T, TlsError>, started: Instant) -> (&'static str, u64) {
    let Err(TlsError::Limit(exceeded)) = outcome else {
        panic!("no limit ended the handshake")
    };
    (exceeded.limit().id(), started.elapsed().as_secs())
}

/// Accepts a client that sends `first`, and then one byte at every interval. Returns the id of the
/// limit that ended the handshake, and after how many seconds.
async fn accept_from(first: &[u8], interval_seconds: u64) -> (&'static str, u64) {
    let started = Instant::now();
    let (local, mut peer) = duplex(DUPLEX_BYTES);
    peer.write_all(first).await.unwrap();
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(interval_seconds)).await;
            peer.write_all(b"\0").await.ok();
        }
    });
    let admit_http2 = || false;
    let outcome = accept_tls(buffered(local), &new_ca(), &host("a.test"), admit_http2).await;
    limit_and_seconds(outcome, started)
}

#[tokio::test(start_paused = true)]
async fn a_stalled_handshake_times_out() {
    // A byte every 16 seconds is too slow for the idle timeout of 15.
    assert_eq!(
        accept_from(ENDLESS_HELLO, 16).await,
        ("tls.handshake_idle", 15)
    );

    let started = Instant::now();
    let (local, _silent_peer) = duplex(DUPLEX_BYTES);
    let outcome = TrustStore::default()
        .connect(
            buffered(local),
            &host("a.test"),
            AlpnOffer::Http1.protocols(),
        )
        .await;
    assert_eq!(
        limit_and_seconds(outcome, started),
        ("tls.handshake_idle", 15)
    );
}

#[tokio::test(start_paused = true)]
async fn a_slow_handshake_times_out() {
    // A byte every 14 seconds satisfies the idle timeout, but not the total timeout of 30.
    assert_eq!(
        accept_from(ENDLESS_HELLO, 14).await,
        ("tls.handshake_total", 30)
    );
}

#[tokio::test(start_paused = true)]
async fn an_oversized_client_hello_is_rejected() {
    let mut first = ENDLESS_HELLO.to_vec();
    first.resize(16_384, 0);
    // The first 16 KiB are within the limit, and the byte that follows five seconds later is not.
    assert_eq!(
        accept_from(&first, 5).await,
        ("tls.client_handshake_bytes", 5)
    );
}

#[tokio::test(start_paused = true)]
async fn upstream_certificates_are_verified_and_an_sni_mismatch_is_reported() {
    let ca = new_ca();
    let trusting = trusting(&ca);
    // Each case expects the client's error, and on the server's side, whether the SNI matched.
    for (trust, name, expected) in [
        (&trusting, "a.test", (None, Ok(true))),
        // The server issues a certificate for whatever name the SNI has, so that the client can
        // read an error response.
        (&trusting, "b.test", (None, Ok(false))),
        // A client sends no SNI for an address, so it gets the certificate for a.test.
        (
            &trusting,
            "192.0.2.1",
            (Some(TlsError::WrongName), Err(TlsError::Rejected)),
        ),
        (
            &TrustStore::default(),
            "a.test",
            (Some(TlsError::UnknownIssuer), Err(TlsError::Rejected)),
        ),
    ] {
        let (local, peer) = duplex(DUPLEX_BYTES);
        let name = host(name);
        let server = host("a.test");
        let (client, accepted) = tokio::join!(
            trust.connect(buffered(local), &name, AlpnOffer::Http1AndHttp2.protocols()),
            accept_tls(buffered(peer), &ca, &server, || true)
        );
        assert_eq!(
            (
                client.err(),
                accepted.map(|accepted| accepted.server_name_matches)
            ),
            expected,
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn any_list_of_protocols_is_offered_and_the_choice_is_reported() {
    let ca = new_ca();
    for offer in [vec![], vec![b"imap".to_vec(), b"postgresql".to_vec()]] {
        let (local, peer) = duplex(DUPLEX_BYTES);
        let name = host("a.test");
        let trust = trusting(&ca);
        let server = async {
            let hello = ClientHello::read(buffered(peer)).await.unwrap();
            assert_eq!(hello.alpn(), offer);
            hello
                .accept(&ca, &name, offer.last().map(Vec::as_slice))
                .await
                .unwrap()
        };
        let (client, _server) =
            tokio::join!(trust.connect(buffered(local), &name, offer.clone()), server);
        assert_eq!(client.unwrap().alpn.as_ref(), offer.last());
    }
}

/// Connects to a server that asks for a client certificate, and sends `hello` if the handshake
/// succeeds.
///
/// Returns what the client reads. `required` says whether the server insists on the certificate.
async fn first_read(
    version: &'static rustls::SupportedProtocolVersion,
    required: bool,
) -> Result<Vec<u8>, TlsError> {
    let ca = new_ca();
    let name = host("a.test");
    let mut roots = rustls::RootCertStore::empty();
    roots
        .add(PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap())
        .unwrap();
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(
        roots.into(),
        crypto_provider(),
    );
    let verifier = if required {
        verifier
    } else {
        verifier.allow_unauthenticated()
    };
    let leaf = ca.leaf(&name, std::time::SystemTime::now()).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(crypto_provider())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(leaf)));

    let (local, peer) = duplex(DUPLEX_BYTES);
    tokio::spawn(async move {
        let mut stream = tokio_rustls::TlsAcceptor::from(Arc::new(config))
            .accept(peer)
            .await?;
        stream.write_all(b"hello").await?;
        stream.flush().await
    });

    let mut reader = trusting(&ca)
        .connect(buffered(local), &name, Vec::new())
        .await?
        .stream
        .reader;
    loop {
        match reader.fill().await {
            Ok(true) => {}
            Ok(false) => return Ok(reader.bytes().to_vec()),
            Err(TransportError::Tls(error)) => return Err(error),
            Err(other) => panic!("{other}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn required_and_optional_client_certificates_are_distinguished() {
    // The client has no certificate. A server that requires one fails the handshake in TLS 1.2, but
    // only the first read in TLS 1.3.
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let [required, optional] = [true, false];
        assert_eq!(
            first_read(version, required).await,
            Err(TlsError::ClientCertificate)
        );
        assert_eq!(first_read(version, optional).await, Ok(b"hello".to_vec()));
    }
}

#[tokio::test(start_paused = true)]
async fn incompatible_tls_is_distinguished_from_no_tls() {
    for (reply, expected) in [
        // These are the alerts protocol_version and handshake_failure.
        (&b"\x15\x03\x01\x00\x02\x02\x46"[..], TlsError::Incompatible),
        (b"\x15\x03\x03\x00\x02\x02\x28", TlsError::Incompatible),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", TlsError::Protocol),
    ] {
        let (local, mut peer) = duplex(DUPLEX_BYTES);
        peer.write_all(reply).await.unwrap();
        assert_eq!(
            TrustStore::default()
                .connect(buffered(local), &host("a.test"), Vec::new())
                .await
                .err(),
            Some(expected)
        );
    }
}

#[test]
fn a_file_of_roots_is_read_within_its_bound() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut pem = new_ca().certificate_pem().into_bytes();
    pem.resize(4 << 20, b'\n');
    std::fs::write(&file, &pem).unwrap();
    assert_eq!(
        TrustStore::from_file_only(file.path())
            .unwrap()
            .extra_roots()
            .len(),
        1
    );
    pem.push(b'\n');
    std::fs::write(&file, &pem).unwrap();
    for path in [file.path(), "/dev/zero".as_ref()] {
        assert_eq!(
            TrustStore::from_file_only(path).err().unwrap().to_string(),
            "it is larger than 4MiB"
        );
    }
}
