use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_l7::Host;
use weir_limits::Limits;

use super::*;
use crate::{Ca, WireError};

/// The start of a 16 KiB record that begins a ClientHello of 60,000 bytes.
const ENDLESS_HELLO: &[u8] = b"\x16\x03\x01\x40\x00\x01\x00\xea\x60";

fn host(name: &str) -> Host {
    Host::parse(name).unwrap()
}

fn wire(io: DuplexStream) -> Wire {
    Wire::new(io, &Buffers::new(&Limits::default()))
}

fn ending<T>(outcome: Result<T, TlsError>, began: Instant) -> (&'static str, u64) {
    let Err(TlsError::Limit(exceeded)) = outcome else { panic!("no limit ended the handshake") };
    (exceeded.limit().id(), began.elapsed().as_secs())
}

/// How a handshake ends whose client sends `first`, and then a byte every `pace` seconds.
async fn accept_from(first: &[u8], pace: u64) -> (&'static str, u64) {
    let ((near, mut far), began) = (duplex(1 << 16), Instant::now());
    far.write_all(first).await.unwrap();
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(pace)).await;
            far.write_all(b"\0").await.ok();
        }
    });
    ending(accept_tls(wire(near), &Ca::new("box", &Limits::default()).unwrap(), &host("a.test"), || false).await, began)
}

#[tokio::test(start_paused = true)]
async fn a_stalled_handshake_is_ended() {
    assert_eq!(accept_from(ENDLESS_HELLO, 16).await, ("tls.handshake_idle", 15));

    let ((near, _mute), began) = (duplex(1 << 16), Instant::now());
    let outcome = Trust::default().connect(wire(near), &host("a.test"), Offer::Http1.protocols()).await;
    assert_eq!(ending(outcome, began), ("tls.handshake_idle", 15));
}

#[tokio::test(start_paused = true)]
async fn a_dripping_handshake_is_ended() {
    assert_eq!(accept_from(ENDLESS_HELLO, 14).await, ("tls.handshake_total", 30));
}

#[tokio::test(start_paused = true)]
async fn an_endless_client_hello_is_refused() {
    let mut first = ENDLESS_HELLO.to_vec();
    first.resize(16_384, 0);
    assert_eq!(accept_from(&first, 5).await, ("tls.client_handshake_bytes", 5), "the bound passes, one more does not");
}

#[tokio::test(start_paused = true)]
async fn an_upstream_is_verified_and_a_client_that_names_another_server_is_noticed() {
    let ca = Ca::new("box", &Limits::default()).unwrap();
    let trusting = trusting(&ca);
    for (trust, name, expected) in [
        (&trusting, "a.test", (None, Ok(true))),
        (&trusting, "b.test", (None, Ok(false))),
        (&trusting, "192.0.2.1", (Some(TlsError::WrongName), Err(TlsError::Rejected))),
        (&Trust::default(), "a.test", (Some(TlsError::UnknownIssuer), Err(TlsError::Rejected))),
    ] {
        let ((near, far), name, server) = (duplex(1 << 16), host(name), host("a.test"));
        let (client, accepted) = tokio::join!(
            trust.connect(wire(near), &name, Offer::Both.protocols()),
            accept_tls(wire(far), &ca, &server, || true)
        );
        assert_eq!((client.err(), accepted.map(|accepted| accepted.name_agrees)), expected, "{name}");
    }
}

fn trusting(ca: &Ca) -> Trust {
    let mut trust = Trust::default();
    trust.add(vec![PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()]).unwrap();
    trust
}

#[tokio::test(start_paused = true)]
async fn any_list_of_protocols_is_offered_and_the_choice_is_reported() {
    let ca = Ca::new("box", &Limits::default()).unwrap();
    for offer in [vec![], vec![b"imap".to_vec(), b"postgresql".to_vec()]] {
        let ((near, far), name, trust) = (duplex(1 << 16), host("a.test"), trusting(&ca));
        let server = async {
            let hello = ClientHello::read(wire(far)).await.unwrap();
            assert_eq!(hello.alpn(), offer);
            hello.accept(&ca, &name, offer.last().map(Vec::as_slice)).await.unwrap()
        };
        let (client, _server) = tokio::join!(trust.connect(wire(near), &name, offer.clone()), server);
        assert_eq!(client.unwrap().alpn.as_ref(), offer.last());
    }
}

/// What a client first reads from a server that asks for its certificate, and says `hello` if it gets that far.
async fn first_read(version: &'static rustls::SupportedProtocolVersion, required: bool) -> Result<Vec<u8>, TlsError> {
    let (ca, name) = (Ca::new("box", &Limits::default()).unwrap(), host("a.test"));
    let mut roots = rustls::RootCertStore::empty();
    roots.add(PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()).unwrap();
    let clients = rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    let clients = if required { clients } else { clients.allow_unauthenticated() };
    let leaf = ca.leaf(&name, std::time::SystemTime::now()).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(leaf)));
    let (near, far) = duplex(1 << 16);
    tokio::spawn(async move {
        let mut stream = tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(far).await?;
        stream.write_all(b"hello").await?;
        stream.flush().await
    });
    let mut reader = trusting(&ca).connect(wire(near), &name, Vec::new()).await?.wire.reader;
    loop {
        match reader.fill().await {
            Ok(true) => {}
            Ok(false) => return Ok(reader.bytes().to_vec()),
            Err(WireError::Tls(error)) => return Err(error),
            Err(other) => panic!("{other}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_origin_that_requires_a_client_certificate_is_told_from_one_that_only_asks() {
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        assert_eq!(first_read(version, true).await, Err(TlsError::ClientCertificate));
        assert_eq!(first_read(version, false).await, Ok(b"hello".to_vec()));
    }
}

#[tokio::test(start_paused = true)]
async fn an_origin_with_no_version_or_cipher_in_common_is_told_from_one_without_tls() {
    for (reply, expected) in [
        (&b"\x15\x03\x01\x00\x02\x02\x46"[..], TlsError::Incompatible), // protocol_version
        (b"\x15\x03\x03\x00\x02\x02\x28", TlsError::Incompatible),      // handshake_failure
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", TlsError::Protocol),
    ] {
        let (near, mut far) = duplex(1 << 16);
        far.write_all(reply).await.unwrap();
        assert_eq!(Trust::default().connect(wire(near), &host("a.test"), Vec::new()).await.err(), Some(expected));
    }
}

#[test]
fn a_file_of_roots_is_read_within_its_bound() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut pem = Ca::new("box", &Limits::default()).unwrap().certificate_pem().into_bytes();
    pem.resize(4 << 20, b'\n');
    std::fs::write(&file, &pem).unwrap();
    assert_eq!(Trust::only(file.path()).unwrap().extra_roots().len(), 1);
    pem.push(b'\n');
    std::fs::write(&file, &pem).unwrap();
    for path in [file.path(), "/dev/zero".as_ref()] {
        assert_eq!(Trust::only(path).err().unwrap().to_string(), "it is larger than 4MiB");
    }
}
