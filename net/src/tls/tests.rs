use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_l7::Host;
use weir_limits::Buffers;

use super::*;
use crate::Ca;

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
    let outcome = Trust::default().connect(wire(near), &host("a.test"), Offer::Http1).await;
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
    let mut trusting = Trust::default();
    trusting.add(vec![PemObject::from_pem_slice(ca.certificate_pem().as_bytes()).unwrap()]).unwrap();
    for (trust, name, expected) in [
        (&trusting, "a.test", (None, Ok(true))),
        (&trusting, "b.test", (None, Ok(false))),
        (&trusting, "192.0.2.1", (Some(TlsError::WrongName), Err(TlsError::Rejected))),
        (&Trust::default(), "a.test", (Some(TlsError::UnknownIssuer), Err(TlsError::Rejected))),
    ] {
        let ((near, far), name, server) = (duplex(1 << 16), host(name), host("a.test"));
        let (client, accepted) =
            tokio::join!(trust.connect(wire(near), &name, Offer::Both), accept_tls(wire(far), &ca, &server, || true));
        assert_eq!((client.err(), accepted.map(|accepted| accepted.name_agrees)), expected, "{name}");
    }
}
