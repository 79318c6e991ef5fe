//! This module enrols a sandbox in a fleet and fetches its first policy, before the sandbox starts.
//!
//! A gateway file holds one of two kinds of token. An admin's, user's or enroller's token is
//! exchanged for a new supervisor token. A *pre-issued* supervisor token, from
//! `weir token create --sandbox`, is used as it is.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use weir_limits::gateway::{FINAL_FLUSH, TEXT_BYTES};
use weir_limits::{Deadline, Limits};

use super::saved::{PolicyRevision, SavedEnrollment};
use super::status::new_run_id;
use crate::access::GatewayAccess;
use crate::client::{CallError, Client};
use crate::clock::now_millis;
use crate::proto::{
    Empty, Enrollment, Outcome, Report, RevisionId, Role, State, Which as RevisionSelector,
};
use crate::text::{sha256_hex, truncate};

/// A sandbox that is enrolled at a gateway, and has its own supervisor token.
pub struct FleetMember {
    access: GatewayAccess,
    limits: Limits,
    /// The file in which `saved` is kept, or `None` for a sandbox that will never restart.
    file: Option<PathBuf>,
    saved: SavedEnrollment,
}

/// An error from joining a fleet. The supervisor must not start.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum JoinError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the gateway's policy does not load here:\n{0}")]
    Policy(String),
    #[error("the token is for the sandbox {workspace}/{sandbox} and no other")]
    WrongSandbox { workspace: String, sandbox: String },
    #[error("cannot use {}: {cause}", path.display())]
    File {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
}

impl FleetMember {
    /// Enrols the sandbox, or resumes the enrolment saved in `file`, and fetches its policy.
    ///
    /// `check` may reject the policy. If it does, or if the gateway is unreachable, a resumed
    /// sandbox falls back to its saved policy.
    pub async fn join<E: Display>(
        access: &GatewayAccess,
        enrollment: Enrollment,
        file: Option<PathBuf>,
        limits: &Limits,
        check: impl Fn(&PolicyRevision) -> Result<(), E>,
    ) -> Result<Self, JoinError> {
        let new_member = |saved| Self {
            access: access.clone(),
            limits: limits.clone(),
            file: file.clone(),
            saved,
        };
        let saved = match &file {
            Some(path) => SavedEnrollment::read(path).map_err(|cause| JoinError::File {
                path: path.clone(),
                cause,
            })?,
            None => None,
        };

        if let Some(saved) = saved
            && is_same_fleet(&saved, access)
        {
            let mut member = new_member(saved);
            match member.fetch_policy(&check).await {
                Ok(()) => return Ok(member),
                // The saved token has been revoked, so the sandbox enrols again below.
                Err(JoinError::Call(error)) if error.is_revoked() => {}
                Err(JoinError::Call(error)) if error.is_transient() => return Ok(member),
                Err(JoinError::Policy(_)) if member.revision().is_some() => return Ok(member),
                Err(error) => return Err(error),
            }
        }

        let mut member = new_member(enroll(access, enrollment, limits).await?);
        member.fetch_policy(&check).await?;
        Ok(member)
    }

    /// Loads the member saved in `file` without contacting the gateway, for a sandbox whose
    /// supervisor is not running. Returns `None` if the file is missing or unreadable.
    pub fn load(access: &GatewayAccess, file: PathBuf, limits: &Limits) -> Option<Self> {
        let Ok(Some(saved)) = SavedEnrollment::read(&file) else {
            return None;
        };
        Some(Self {
            access: access.clone(),
            limits: limits.clone(),
            file: Some(file),
            saved,
        })
    }

    /// Returns the sandbox's name at the gateway.
    pub fn sandbox_name(&self) -> &str {
        &self.saved.sandbox
    }

    /// Returns the policy to start with, or `None` if the gateway has none for this sandbox.
    pub fn revision(&self) -> Option<&PolicyRevision> {
        self.saved.revision.as_ref()
    }

    /// Makes one attempt to report the state of a sandbox whose link is not running. Returns
    /// whether the gateway stored the report.
    pub async fn report_offline_state(&self, state: State) -> bool {
        let result = Deadline::total(&self.limits, FINAL_FLUSH)
            .run(self.report_once(state, Vec::new()))
            .await;
        result.is_ok_and(|sent| sent.is_ok())
    }

    /// Returns the state to report when the sandbox exits in `state`.
    ///
    /// A sandbox with a pre-issued token reports `Stopped` in place of `Ended`, because the gateway
    /// eventually deletes an ended sandbox, and its token with it.
    pub(super) fn final_state(&self, state: State) -> State {
        let is_pre_issued = self.saved.token == self.access.token;
        if state == State::Ended && is_pre_issued {
            State::Stopped
        } else {
            state
        }
    }

    /// Returns a new client that uses the sandbox's own token.
    pub(super) fn client(&self, limits: &Limits) -> Result<Client, CallError> {
        Client::new(&self.access.with_token(&self.saved.token), limits)
    }

    /// Saves a revision that has loaded as the one to restart with.
    pub(super) fn save_revision(&mut self, revision: PolicyRevision) -> Result<(), JoinError> {
        self.saved.revision = Some(revision);
        self.save()
    }

    /// Fetches the sandbox's effective policy, and saves it if `check` accepts it.
    async fn fetch_policy<E: Display>(
        &mut self,
        check: impl Fn(&PolicyRevision) -> Result<(), E>,
    ) -> Result<(), JoinError> {
        let client = self.client(&self.limits)?;
        // The default selector asks for the revision that this token's sandbox should enforce.
        let current = client
            .call(client.rpc().get_policy(RevisionSelector::default()))
            .await?;
        let revision = current.revision.map(PolicyRevision::from);

        if let Some(revision) = &revision
            && let Err(reason) = check(revision).map_err(|error| error.to_string())
        {
            self.report_rejection(revision.id(), &reason).await;
            return Err(JoinError::Policy(reason));
        }
        self.saved.revision = revision;
        self.save()
    }

    /// Tells the gateway that a revision failed to load at start-up. The rejection stands whether
    /// or not the report arrives.
    async fn report_rejection(&self, revision: RevisionId, reason: &str) {
        let error = truncate(reason, self.limits.size(TEXT_BYTES)).into();
        let outcome = Outcome {
            sequence: 1,
            revision: Some(revision),
            error,
            time: now_millis(),
        };
        let state = if self.revision().is_some() {
            State::Stopped
        } else {
            State::Ended
        };
        if let Err(error) = self.report_once(state, vec![outcome]).await {
            tracing::debug!(code = ?error.code(), "cannot report a rejected revision");
        }
    }

    /// Sends a single report under a new run id, so that its sequence number need not follow those
    /// of earlier reports.
    async fn report_once(&self, state: State, outcomes: Vec<Outcome>) -> Result<(), CallError> {
        let report = Report {
            run: new_run_id(),
            // A report's number follows those of its outcomes, and there is at most one.
            sequence: 2,
            state: self.final_state(state).into(),
            in_force: self.revision().map(PolicyRevision::id),
            outcomes,
        };
        let client = self.client(&self.limits)?;
        client.call(client.rpc().report_status(report)).await?;
        Ok(())
    }

    fn save(&self) -> Result<(), JoinError> {
        let Some(path) = &self.file else {
            return Ok(());
        };
        self.saved.write(path).map_err(|cause| JoinError::File {
            path: path.clone(),
            cause,
        })
    }
}

/// Obtains a supervisor token: either the pre-issued one in `access`, or a new one from the
/// gateway.
async fn enroll(
    access: &GatewayAccess,
    enrollment: Enrollment,
    limits: &Limits,
) -> Result<SavedEnrollment, JoinError> {
    let client = Client::new(access, limits)?;
    let token = client.call(client.rpc().who_am_i(Empty {})).await?;
    if token.role() != Role::Supervisor {
        let issued = client.call(client.rpc().enroll(enrollment)).await?;
        return Ok(SavedEnrollment::new(
            fleet_digest(access),
            issued.token.unwrap_or_default(),
            issued.secret,
        ));
    }

    // A transient sandbox's name was generated and not chosen, so it need not match the token.
    let wrong_name = !enrollment.transient && enrollment.name != token.sandbox;
    let wrong_workspace =
        !enrollment.workspace.is_empty() && enrollment.workspace != token.workspace;
    if wrong_name || wrong_workspace {
        return Err(JoinError::WrongSandbox {
            workspace: token.workspace,
            sandbox: token.sandbox,
        });
    }
    Ok(SavedEnrollment::new(
        pre_issued_digest(access),
        token,
        access.token.clone(),
    ))
}

/// Returns whether `saved` was made with the same fleet as `access`, and with the same token if
/// that was pre-issued.
fn is_same_fleet(saved: &SavedEnrollment, access: &GatewayAccess) -> bool {
    saved.fleet == fleet_digest(access) || saved.fleet == pre_issued_digest(access)
}

fn fleet_digest(access: &GatewayAccess) -> String {
    sha256_hex(access.ca.as_bytes())
}

fn pre_issued_digest(access: &GatewayAccess) -> String {
    sha256_hex(format!("{}{}", access.ca, access.token).as_bytes())
}
