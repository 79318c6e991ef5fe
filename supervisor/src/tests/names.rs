//! DNS, and captured connections to the addresses that it gives out.

use std::net::IpAddr;

use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::RecordType;

use super::rig::{Rig, get};
use crate::listen::Door;

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    Message::query().add_query(Query::query(name.parse().unwrap(), kind)).to_vec().unwrap()
}

fn ask(rig: &Rig, query: &[u8]) -> (ResponseCode, Option<IpAddr>) {
    let answer = Message::from_vec(&rig.supervisor.answer_dns(query).unwrap()).unwrap();
    (answer.metadata.response_code, answer.answers.first().and_then(|record| record.data.ip_addr()))
}

#[tokio::test(start_paused = true)]
async fn a_denied_name_is_never_resolved_upstream_and_its_client_reads_why() {
    let rig = Rig::new(&[]);
    let stand_in = ask(&rig, &query("secret.unlisted.test.", RecordType::A)).1.unwrap();
    let mut client = rig.enter(Door::Captured((stand_in, 80).into()));
    client.send(get("secret.unlisted.test")).await;
    let (status, answer) = client.refusal().await;
    assert_eq!((status, &answer["host"]), (403, &"secret.unlisted.test".into()));
    assert!(rig.try_connect("unlisted.test").await.1.starts_with("HTTP/1.1 403"));
    assert!(rig.lookups.lock().unwrap().is_empty() && !rig.has_dialled().await);
}

#[tokio::test(start_paused = true)]
async fn a_captured_connection_serves_its_own_name_alone() {
    let mut rig = Rig::new(&[]);
    let stand_in = ask(&rig, &query("REST.test.", RecordType::A)).1.unwrap();
    assert_eq!(ask(&rig, &query("rest.test.", RecordType::AAAA)), (ResponseCode::NoError, None));
    let mut client = rig.enter(Door::Captured((stand_in, 80).into()));
    client.send(get("rest.test") + &get("other.test")).await;
    let mut origin = rig.origin().await;
    origin.expect(get("rest.test")).await;
    origin.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.head().await;
    assert_eq!(client.refusal().await.1["error"], "request_authority_mismatch");
    assert!(origin.is_quiet().await);
    assert_eq!(*rig.lookups.lock().unwrap(), ["rest.test"]);
}

#[tokio::test(start_paused = true)]
async fn an_oversize_query_is_refused() {
    let rig = Rig::new(&[]);
    let mut stream = rig.enter(Door::Dns);
    for (size, code) in [(1232_u16, ResponseCode::NoError), (1233, ResponseCode::FormErr)] {
        let mut padded = query("rest.test.", RecordType::A);
        padded.resize(size.into(), 0);
        assert_eq!(ask(&rig, &padded).0, code);
        stream.send([&size.to_be_bytes()[..], &padded].concat()).await;
        if code == ResponseCode::NoError {
            let answer = rig.supervisor.answer_dns(&padded).unwrap();
            stream.expect([&u16::try_from(answer.len()).unwrap().to_be_bytes()[..], &answer].concat()).await;
        }
    }
    assert_eq!(stream.rest().await, "");
}
