//! These tests run gateways on loopback, with real TLS and SQLite. This file has their shared
//! helpers.
//!
//! `tests/clients/test_fleet.py` covers the binary and PostgreSQL.

mod access;
mod client;
mod limits;
mod links;

use std::net::SocketAddr;
use std::time::Duration;

use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;
use tokio::time::Instant;
use weir_limits::{Layer, Limit, Limits, Settings};
use weir_store::Store;
use weir_store::fleet::{FleetStore, WHOLE_WORKSPACE};

use crate::proto::*;
use crate::{CallError, Client, Code, Gateway, GatewayAccess, ServerIdentity};

/// The workspace field of a request that leaves the choice to the gateway. For an admin, that is
/// `default`.
const IMPLIED_WORKSPACE: &str = "";

/// Calls an RPC with a client, and waits for the result.
macro_rules! call {
    ($client:expr, $call:ident, $request:expr) => {
        $client.call($client.rpc().$call($request)).await
    };
}
use call;

/// A gateway replica that serves in a background task.
struct TestGateway {
    address: SocketAddr,
    /// The gateway file with an admin's token.
    access: GatewayAccess,
    admin: Client,
    /// The server's limits, whose counters the tests read.
    limits: Limits,
    task: AbortHandle,
}

fn settings(overrides: &[(Limit, u64)]) -> Settings {
    let mut settings = Settings::default();
    for &(limit, value) in overrides {
        settings.set_value(Layer::Operator, limit, value).unwrap();
    }
    settings
}

/// Starts a gateway with a new store in the returned directory.
async fn start(overrides: &[(Limit, u64)]) -> (TempDir, TestGateway) {
    let directory = TempDir::new().unwrap();
    let gateway = TestGateway::start_in(&directory, overrides).await;
    (directory, gateway)
}

impl TestGateway {
    /// Starts a replica on the store in `directory`, which other replicas may share.
    async fn start_in(directory: &TempDir, overrides: &[(Limit, u64)]) -> Self {
        let settings = settings(overrides);
        let limits = Limits::new(&settings);
        let fleet = FleetStore::new(&Store::open(None, directory.path(), &limits).await.unwrap());
        let identity = ServerIdentity::from_fleet_authority(&fleet).await.unwrap();
        let gateway = Gateway::new(&fleet, &settings, &limits, |warning| eprintln!("{warning}"))
            .await
            .unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let access = gateway
            .admin_access(&address.to_string(), &identity, None)
            .await
            .unwrap();
        let task =
            tokio::spawn(async move { gateway.serve(listener, &identity).await }).abort_handle();
        Self {
            address,
            admin: Client::new(&access, &Limits::default()).unwrap(),
            access,
            limits,
            task,
        }
    }

    fn client(&self, secret: &str) -> Client {
        Client::new(&self.access.with_token(secret), &Limits::default()).unwrap()
    }

    async fn enroll(&self, workspace: &str, name: &str) -> Secret {
        call!(self.admin, enroll, enrollment(workspace, name)).unwrap()
    }

    /// Pushes a policy for `sandbox` in the default workspace, or for [`WHOLE_WORKSPACE`].
    async fn push(&self, sandbox: &str, text: &str) -> Result<Pushed, CallError> {
        let push = Push {
            sandbox: sandbox.into(),
            text: text.to_owned().into(),
            ..Push::default()
        };
        call!(self.admin, push_policy, push)
    }
}

fn enrollment(workspace: &str, name: &str) -> Enrollment {
    Enrollment {
        workspace: workspace.into(),
        name: name.into(),
        ..Enrollment::default()
    }
}

fn named(workspace: &str, name: &str) -> Named {
    Named {
        workspace: workspace.into(),
        name: name.into(),
    }
}

/// Identifies something in the implied workspace, or something that is in no workspace, such as a
/// token.
fn by_name(name: &str) -> Named {
    named(IMPLIED_WORKSPACE, name)
}

fn template(workspace: &str, name: &str) -> NewTemplate {
    NewTemplate {
        workspace: workspace.into(),
        name: name.into(),
        workload: Some(Workload::default()),
    }
}

/// Asserts that a call failed with `code`, and that its error contains `message`.
#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, CallError>, code: Code, message: &str) {
    let error = result.unwrap_err();
    assert!(
        error.code() == code && error.to_string().contains(message),
        "{error:?}"
    );
}

/// Polls `condition` until it is true. It panics only after two minutes, to allow for a slow
/// machine.
async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_mins(2);
    while Instant::now() < deadline {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never became true");
}
