use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_l7::Host;
use weir_limits::Limits;

use super::*;
use crate::{CertificateAuthority, TransportError};

/// The start of a 16 KiB record that begins a ClientHello of 60,000 bytes.
const ENDLESS_HELLO: &[u8] = b"\x16\x03\x01\x40\x00\x01\x00\xea\x60";

fn host(name: &str) -> Host {
    Host::parse(name).unwrap()
}

fn buffered(io: DuplexStream) -> BufferedStream {
    BufferedStream::new(io, &BufferPool::new(&Limits::default()))
}

fn limit_and_seconds<T>(outcome: Result<T, TlsError>, started: Instant) -> (&'static str, u64) {
    let Err(TlsError::Limit(exceeded)) = outcome else { panic!("no limit ended the handshake") };
    (exceeded.limit().id(), started.elapsed().as_secs())
}

/// How a handshake ends whose client sends `first`, and then a byte every `pace` seconds.
async fn accept_from(first: &[u8], interval_seconds: u64) -> (&'static str, u64) {
    let ((local, mut peer), started) = (duplex(1 << 16), Instant::now());
    peer.write_all(first).await.unwrap();
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(interval_seconds)).await;
            peer.write_all(b"\0").await.ok();
        }
    });
    limit_and_seconds(
        accept_tls(
            buffered(local),
            &CertificateAuthority::new("box", &Limits::default()).unwrap(),
            &host("a.test"),
            || false,
        )
        .await,
        started,
    )
}

#[tokio::test(start_paused = true)]
async fn a_stalled_handshake_times_out() {
    assert_eq!(accept_from(ENDLESS_HELLO, 16).await, ("tls.handshake_idle", 15));

    let ((local, _silent_peer), started) = (duplex(1 << 16), Instant::now());
    let outcome = TrustStore::default().connect(buffered(local), &host("a.test"), AlpnOffer::Http1.protocols()).await;
    assert_eq!(limit_and_seconds(outcome, started), ("tls.handshake_idle", 15));
}

#[tokio::test(start_paused = true)]
async fn a_slow_handshake_times_out() {
    assert_eq!(accept_from(ENDLESS_HELLO, 14).await, ("tls.handshake_total", 30));
}

#[tokio::test(start_paused = true)]
async fn an_oversized_client_hello_is_rejected() {
    let mut first = ENDLESS_HELLO.to_vec();
    first.resize(16_384, 0);
    assert_eq!(accept_from(&first, 5).await, ("tls.client_handshake_bytes", 5), "the bound passes, one more does not");
}

#[tokio::test(start_paused = true)]
async fn upstream_certificates_are_verified_and_an_sni_mismatch_is_reported() {
    let ca = CertificateAuthority::new("box", &Limits::default()).unwrap();
    let trusting = trusting(&ca);
    for (trust, name, expected) in [
        (&trusting, "a.test", (None, Ok(true))),
        (&trusting, "b.test", (None, Ok(false))),
        (&trusting, "192.0.2.1", (Some(TlsError::WrongName), Err(TlsError::Rejected))),
        (&TrustStore::default(), "a.test", (Some(TlsError::UnknownIssuer), Err(TlsError::Rejected))),
    ] {
        let ((local, peer), name, server) = (duplex(1 << 16), host(name), host("a.test"));
        let (client, accepted) = tokio::join!(
            trust.connect(buffered(local), &name, AlpnOffer::Http1AndHttp2.protocols()),
            accept_tls(buffered(peer), &ca, &server, || true)
        );
        assert_eq!((client.err(), accepted.map(|accepted| accepted.server_name_matches)), expected, "{name}");
    }
}

fn trusting(ca: &CertificateAuthority) -> TrustStore {
    let mut trust = TrustStore::default();
    trust.add(vec![PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()]).unwrap();
    trust
}

#[tokio::test(start_paused = true)]
async fn any_list_of_protocols_is_offered_and_the_choice_is_reported() {
    let ca = CertificateAuthority::new("box", &Limits::default()).unwrap();
    for offer in [vec![], vec![b"imap".to_vec(), b"postgresql".to_vec()]] {
        let ((local, peer), name, trust) = (duplex(1 << 16), host("a.test"), trusting(&ca));
        let server = async {
            let hello = ClientHello::read(buffered(peer)).await.unwrap();
            assert_eq!(hello.alpn(), offer);
            hello.accept(&ca, &name, offer.last().map(Vec::as_slice)).await.unwrap()
        };
        let (client, _server) = tokio::join!(trust.connect(buffered(local), &name, offer.clone()), server);
        assert_eq!(client.unwrap().alpn.as_ref(), offer.last());
    }
}

/// What a client first reads from a server that asks for its certificate, and says `hello` if it gets that far.
async fn first_read(version: &'static rustls::SupportedProtocolVersion, required: bool) -> Result<Vec<u8>, TlsError> {
    let (ca, name) = (CertificateAuthority::new("box", &Limits::default()).unwrap(), host("a.test"));
    let mut roots = rustls::RootCertStore::empty();
    roots.add(PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()).unwrap();
    let clients = rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), crypto_provider());
    let clients = if required { clients } else { clients.allow_unauthenticated() };
    let leaf = ca.leaf(&name, std::time::SystemTime::now()).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(crypto_provider())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(leaf)));
    let (local, peer) = duplex(1 << 16);
    tokio::spawn(async move {
        let mut stream = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(peer).await?;
        stream.write_all(b"hello").await?;
        stream.flush().await
    });
    let mut reader = trusting(&ca).connect(buffered(local), &name, Vec::new()).await?.wire.reader;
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
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        assert_eq!(first_read(version, true).await, Err(TlsError::ClientCertificate));
        assert_eq!(first_read(version, false).await, Ok(b"hello".to_vec()));
    }
}

#[tokio::test(start_paused = true)]
async fn incompatible_tls_is_distinguished_from_no_tls() {
    for (reply, expected) in [
        (&b"\x15\x03\x01\x00\x02\x02\x46"[..], TlsError::Incompatible), // protocol_version
        (b"\x15\x03\x03\x00\x02\x02\x28", TlsError::Incompatible),      // handshake_failure
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", TlsError::Protocol),
    ] {
        let (local, mut peer) = duplex(1 << 16);
        peer.write_all(reply).await.unwrap();
        assert_eq!(
            TrustStore::default().connect(buffered(local), &host("a.test"), Vec::new()).await.err(),
            Some(expected)
        );
    }
}

#[test]
fn a_file_of_roots_is_read_within_its_bound() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut pem = CertificateAuthority::new("box", &Limits::default()).unwrap().certificate_pem().into_bytes();
    pem.resize(4 << 20, b'\n');
    std::fs::write(&file, &pem).unwrap();
    assert_eq!(TrustStore::from_file_only(file.path()).unwrap().extra_roots().len(), 1);
    pem.push(b'\n');
    std::fs::write(&file, &pem).unwrap();
    for path in [file.path(), "/dev/zero".as_ref()] {
        assert_eq!(TrustStore::from_file_only(path).err().unwrap().to_string(), "it is larger than 4MiB");
    }
}
