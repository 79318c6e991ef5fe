//! These tests check how the client connects and reconnects.

use weir_limits::gateway::CONNECTIONS;

use super::*;

#[tokio::test]
async fn a_client_resolves_a_name_and_keeps_one_connection() {
    let (_directory, gateway) = start(&[]).await;
    let mut access = gateway.access.clone();
    access.address = format!("localhost:{}", gateway.address.port());

    // The client is created outside any runtime, as the CLI does.
    let client = std::thread::spawn(move || Client::new(&access, &Limits::default()))
        .join()
        .unwrap()
        .unwrap();
    for client in [client.clone(), client] {
        call!(client, who_am_i, Empty {}).unwrap();
    }
    // A client connects on its first call, so the gateway's unused admin client does not count.
    assert_eq!(gateway.limits.reading(CONNECTIONS).peak, 1);
}

#[tokio::test]
async fn a_client_reconnects_to_another_replica() {
    let (directory, first) = start(&[]).await;
    let second = TestGateway::start_in(&directory, &[]).await;
    let mut access = first.access.clone();
    access.address = format!("{},{}", first.address, second.address);
    let client = Client::new(&access, &Limits::default()).unwrap();
    call!(client, who_am_i, Empty {}).unwrap();

    let in_use = if first.limits.reading(CONNECTIONS).in_use == 1 {
        &first
    } else {
        &second
    };
    in_use.task.abort();
    eventually(async || in_use.limits.reading(CONNECTIONS).in_use == 0).await;
    eventually(async || match call!(client, who_am_i, Empty {}) {
        Ok(_) => true,
        Err(error) => {
            assert_eq!(error.code(), Code::Unavailable, "{error}");
            false
        }
    })
    .await;
}

#[tokio::test]
async fn an_address_without_a_port_is_reported() {
    let (_directory, mut gateway) = start(&[]).await;
    gateway.access.address = "localhost".into();
    let client = Client::new(&gateway.access, &Limits::default()).unwrap();
    let message = "cannot reach the gateway at localhost: an address must be HOST:PORT";
    assert_fails(
        call!(client, who_am_i, Empty {}),
        Code::Unavailable,
        message,
    );
}
