//! These tests load a configuration and run a daemon in the test's own process, without the `weir`
//! binary.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use weir_advisor::{OperatorRequest, OperatorResponse};
use weir_supervisor::{CliCommand, Supervisor};

use crate::operator::SupervisorClient;
use crate::{
    ConfigInputs, Daemon, DaemonError, DaemonOptions, InputOptions, LoadedConfig, PolicySource,
    Report, Reporter,
};

const OPERATOR_FILE: &str = "[identity]\nbinaries = 'off'\n[limits]\n'reload.poll' = '10ms'\n";
/// This only bounds how long a failing test hangs.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A directory with a policy and an operator file, and everything that the daemon has reported.
struct TestHarness {
    dir: TempDir,
    reports: Arc<Mutex<Vec<Report>>>,
}

impl TestHarness {
    fn new() -> Self {
        let harness = Self {
            dir: TempDir::new().unwrap(),
            reports: Arc::default(),
        };
        harness.write("config.toml", OPERATOR_FILE);
        harness.write("policy.yaml", &policy_allowing("old.test"));
        harness
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        weir_files::replace(self.path(name), text, 0o600).unwrap();
    }

    fn load(&self) -> Result<LoadedConfig, DaemonError> {
        let options = InputOptions {
            policy: PolicySource::File(self.path("policy.yaml")),
            config: Some(self.path("config.toml")),
            ..InputOptions::default()
        };
        let reports = Arc::clone(&self.reports);
        ConfigInputs::new(
            options,
            Reporter::new(move |report| reports.lock().unwrap().push(report)),
        )
        .load()
    }

    /// Runs a daemon for as long as `test` takes.
    fn run(&self, test: impl AsyncFnOnce(&Supervisor)) {
        let mut daemon = Daemon::new(
            CliCommand::Proxy,
            &DaemonOptions::default(),
            self.load().unwrap(),
        )
        .unwrap();
        daemon.context.state_dir = Some(self.path("state"));
        let ca = daemon.new_ca().unwrap();
        let callers = || unreachable!("the operator file turns caller identification off");
        let result = daemon.run(ca, callers, async |supervisor, _| {
            let finished = tokio::time::timeout(TIMEOUT, test(supervisor)).await;
            assert!(
                finished.is_ok(),
                "timed out after these reports: {:?}",
                self.reports
            );
            Ok::<_, DaemonError>(())
        });
        result.unwrap();
    }

    async fn wait_for_note(&self, text: &str) {
        while !self
            .reports
            .lock()
            .unwrap()
            .contains(&Report::Note(text.into()))
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    fn has_diagnostic(&self, text: &str) -> bool {
        let reports = self.reports.lock().unwrap();
        reports
            .iter()
            .any(|report| matches!(report, Report::Diagnostic(message) if message.contains(text)))
    }
}

fn policy_allowing(host: &str) -> String {
    let entry =
        format!("{{ binaries: [{{ path: /bin/a }}], endpoints: [{{ host: {host}, port: 443 }}] }}");
    format!("version: 1\nnetwork_policies:\n  api: {entry}\n")
}

fn allowed_hosts(supervisor: &Supervisor) -> Vec<String> {
    supervisor
        .generation()
        .policy
        .destinations()
        .into_iter()
        .collect()
}

#[test]
fn start_up_returns_a_typed_error_for_each_kind_of_mistake() {
    let harness = TestHarness::new();
    // The key should be `network_policies`, and an unknown key makes a policy invalid.
    harness.write("policy.yaml", "version: 1\nnetwork_policy: {}\n");
    assert!(matches!(harness.load(), Err(DaemonError::InvalidFile(_))));

    std::fs::remove_file(harness.path("policy.yaml")).unwrap();
    let Err(DaemonError::Operation { source, .. }) = harness.load() else {
        panic!("the policy is missing")
    };
    assert_eq!(
        source.downcast_ref::<std::io::Error>().unwrap().kind(),
        std::io::ErrorKind::NotFound
    );
    // An error at start-up is returned to the caller, and is not reported as well.
    assert_eq!(*harness.reports.lock().unwrap(), []);
}

#[test]
fn a_new_policy_applies_although_the_operator_file_is_broken() {
    let harness = TestHarness::new();
    harness.run(async |supervisor| {
        harness.write("config.toml", "[network]\nno_such_key = 1\n");
        harness
            .wait_for_note("not reloaded: the last good operator file and profiles stay in force")
            .await;
        assert!(harness.has_diagnostic("config.toml:2:"));

        harness.write("policy.yaml", &policy_allowing("new.test"));
        harness.wait_for_note("reloaded everything else").await;
        assert_eq!(allowed_hosts(supervisor), ["new.test:443"]);
    });
}

#[test]
fn a_broken_policy_leaves_the_last_good_one_in_effect_until_it_is_fixed() {
    let harness = TestHarness::new();
    harness.run(async |supervisor| {
        // The key on line 2 should be `network_policies`.
        harness.write("policy.yaml", "version: 1\nnetwork_policy: {}\n");
        harness
            .wait_for_note("not reloaded: the last good policy stays in force")
            .await;
        assert!(harness.has_diagnostic("policy.yaml:2:"));
        assert_eq!(allowed_hosts(supervisor), ["old.test:443"]);

        harness.write("policy.yaml", &policy_allowing("new.test"));
        harness.wait_for_note("reloaded").await;
        assert_eq!(allowed_hosts(supervisor), ["new.test:443"]);
    });
}

#[test]
fn a_setting_that_needs_a_restart_is_reported_and_the_rest_applies() {
    let harness = TestHarness::new();
    harness.run(async |supervisor| {
        // The `process` section is fixed when a sandbox starts, whereas the network rules can
        // change.
        harness.write(
            "policy.yaml",
            &(policy_allowing("new.test") + "process: { run_as_user: '1500' }\n"),
        );
        harness
            .wait_for_note("only a restart can apply `process`")
            .await;
        assert_eq!(allowed_hosts(supervisor), ["new.test:443"]);
    });
}

#[test]
fn the_operator_socket_answers_while_the_daemon_runs_and_is_then_removed() {
    let harness = TestHarness::new();
    let list_clients = || SupervisorClient::list(Some(&harness.path("state"))).unwrap();
    harness.run(async |_| {
        let client = list_clients().pop().unwrap();
        let id = client.id.clone();
        let response =
            tokio::task::spawn_blocking(move || client.call_checked(&OperatorRequest::Status))
                .await;
        assert!(
            matches!(response.unwrap(), Ok(OperatorResponse::Status(status)) if status.id == id)
        );
    });
    assert!(list_clients().is_empty());
}
