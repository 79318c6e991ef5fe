//! This module provides the policy and the helpers that the tests of the WebSocket relay share.

use super::harness::{TestHarness, run_until_idle};
use super::websocket_peers::RawWebSocket;

const ENDPOINTS: &str = "[
    { host: ws.test, port: 80, protocol: websocket, enforcement: enforce, access: read-write },
    { host: listen.test, port: 80, protocol: websocket, enforcement: enforce, access: read-only },
    { host: audit.test, port: 80, protocol: websocket, enforcement: audit, access: read-only },
    { host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-only },
    { host: graphql.test, port: 80, protocol: websocket, enforcement: enforce,
      rules: [{ allow: { method: GET, path: / } }, { allow: { operation_type: subscription } }] }]";
pub(super) const HOST: &str = "ws.test";

pub(super) fn new_harness(limits: &[(&str, &str)]) -> TestHarness {
    TestHarness::with_endpoints(ENDPOINTS, limits)
}

/// Opens a session to [`HOST`], and sends `bytes` from the client.
pub(super) async fn open_and_send(harness: &mut TestHarness, bytes: Vec<u8>) -> RawWebSocket {
    let mut session = RawWebSocket::open_with_deflate(harness, HOST).await;
    session.client.send(bytes).await;
    run_until_idle().await;
    session
}

pub(super) fn assert_no_permits_in_use(harness: &TestHarness) {
    for id in [
        "websocket.assemblies",
        "websocket.assembly_waiters",
        "memory.bodies",
        "memory.scratch",
    ] {
        assert_eq!(harness.meter(id).in_use, 0, "{id}");
    }
}
