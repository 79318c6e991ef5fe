//! This module defines the groups of flags that several commands share.
//!
//! A *supervisor* is the policy proxy through which all of one sandbox's traffic goes. A *fleet* is
//! a set of supervisors that get their policy from one server, the *gateway*.

use std::net::SocketAddr;
use std::path::PathBuf;

use weir_advisor::{OperatorRequest, OperatorResponse, StatusSnapshot};
use weir_daemon::DaemonOptions;
use weir_daemon::fleet::JoinOptions;
use weir_daemon::operator::SupervisorClient;
use weir_daemon::runtime::{bind, listen, run_if_some};
use weir_limits::Limits;
use weir_text::escape_to_ascii;

use crate::error::CliError;
use crate::output::note;

/// The id prefix that matches every running supervisor.
pub(crate) const ALL_SUPERVISORS: &str = "";

/// The help text of `--provider`.
pub(crate) const PROVIDER_HELP: &str = "Attach a credential provider and allow its endpoints: claude-code, codex, \
                                        codex-chatgpt, github, anthropic, openai, aws-s3, the path of a \
                                        profile file, or the name of a [[provider]]";

/// The flags of the commands that run a supervisor in the foreground.
#[derive(clap::Args)]
pub(crate) struct SupervisorArgs {
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Append a record of every decision to this file, as OCSF events in JSON Lines
    #[arg(long, value_name = "FILE")]
    pub(crate) audit_log: Option<PathBuf>,
    /// Serve /healthz, /readyz and /metrics on this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
}

impl SupervisorArgs {
    /// Returns the flags that concern the daemon's outputs.
    pub(crate) fn daemon_options(&self) -> DaemonOptions {
        DaemonOptions {
            audit_log: self.audit_log.clone(),
            admin: self.admin,
        }
    }
}

/// The flags that identify a supervisor to the gateway of its fleet.
#[derive(clap::Args)]
pub(crate) struct FleetArgs {
    /// The sandbox's name at the gateway in WEIR_GATEWAY. A named sandbox can restart while the
    /// gateway is down
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// The workspace to join at the gateway in WEIR_GATEWAY [default: the token's own, or `default`
    /// for an admin]
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
}

impl FleetArgs {
    /// Returns the options for joining a fleet, with the name and the workspace filled in.
    pub(crate) fn join_options(&self) -> JoinOptions<'_> {
        JoinOptions {
            name: self.name.as_deref(),
            workspace: self.workspace.as_deref(),
            ..JoinOptions::default()
        }
    }
}

/// The `--admin` flag of a command that has limits to report but no supervisor.
#[derive(clap::Args)]
pub(crate) struct AdminArgs {
    /// Serve /healthz, /readyz and the limits' /metrics on this address, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR")]
    admin: Option<SocketAddr>,
}

impl AdminArgs {
    /// Binds the admin port, if the flag was given, and returns a future that serves it.
    ///
    /// Listening starts when the future is first polled. The future completes only if listening
    /// fails.
    pub(crate) fn bind(
        &self,
        limits: &Limits,
    ) -> Result<impl Future<Output = CliError> + use<>, CliError> {
        let bound = self.admin.map(bind).transpose()?;
        let limits = limits.clone();
        let server = bound.map(|(socket, address)| async move {
            match listen(socket) {
                Ok(listener) => {
                    note(format_args!("admin on {address}"));
                    weir_supervisor::serve_standalone_admin(&limits, listener).await
                }
                Err(error) => CliError::from(error),
            }
        });
        Ok(run_if_some(server))
    }
}

/// The flag that says where to look for running supervisors.
#[derive(clap::Args)]
pub(crate) struct SupervisorSelector {
    /// Look for supervisors in this state directory [default: $WEIR_STATE_DIR, else the XDG state
    /// directory]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

impl SupervisorSelector {
    /// Returns whether the user named a state directory.
    pub(crate) fn is_explicit(&self) -> bool {
        self.state_dir.is_some()
    }

    /// Sends a request to each running supervisor whose id starts with `prefix`, and returns the
    /// successful responses.
    ///
    /// A supervisor that fails is reported on standard error and skipped.
    pub(crate) fn call_each(
        &self,
        prefix: &str,
        request: &OperatorRequest,
    ) -> Result<Vec<(SupervisorClient, OperatorResponse)>, CliError> {
        let mut responses = Vec::new();
        for client in SupervisorClient::list(self.state_dir.as_deref())? {
            if !client.id.starts_with(prefix) {
                continue;
            }
            match client.call(request) {
                Ok(Some(OperatorResponse::Failed(reason))) => {
                    note(format_args!(
                        "supervisor {}: {}",
                        client.id,
                        escape_to_ascii(&reason)
                    ));
                }
                Ok(Some(response)) => responses.push((client, response)),
                // The supervisor has exited since it was listed.
                Ok(None) => {}
                Err(error) => note(format_args!(
                    "supervisor {} does not answer: {error}",
                    client.id
                )),
            }
        }
        Ok(responses)
    }

    /// Returns the status of each running supervisor whose id starts with `prefix`.
    pub(crate) fn snapshots(
        &self,
        prefix: &str,
    ) -> Result<Vec<(SupervisorClient, StatusSnapshot)>, CliError> {
        let mut snapshots = Vec::new();
        for (client, response) in self.call_each(prefix, &OperatorRequest::Status)? {
            if let OperatorResponse::Status(snapshot) = response {
                snapshots.push((client, *snapshot));
            }
        }
        Ok(snapshots)
    }
}
