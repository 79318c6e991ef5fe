//! Joining a fleet, and what a supervisor keeps on disk so that it can start again while the gateway is down.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tonic::Code;
use weir_limits::gateway::{FINAL_FLUSH, REPLY_BYTES, TEXT_BYTES};
use weir_limits::{Deadline, Limits};

use crate::proto::{self, Empty, Enrollment, Outcome, Report, RevisionId, Role, State, Which};
use crate::{CallError, Client, GatewayAccess, now_millis, sha256_hex, truncate, write_private};

const FILE_VERSION: u32 = 1;

/// A sandbox that a gateway knows, with its own token.
pub struct FleetMember {
    access: GatewayAccess,
    limits: Limits,
    file: Option<PathBuf>,
    saved: SavedEnrollment,
}

#[derive(Serialize, Deserialize)]
struct SavedEnrollment {
    version: u32,
    /// The digest of the fleet's CA, and of the token too if the sandbox was given its own.
    fleet: String,
    workspace: String,
    sandbox: String,
    token: String,
    /// The last that loaded.
    revision: Option<PolicyRevision>,
}

/// A policy from the gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRevision {
    own: bool,
    version: u64,
    /// Its YAML.
    pub text: String,
}

/// Why a supervisor must not start.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum JoinError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the gateway's policy does not load here:\n{0}")]
    Policy(String),
    #[error("the token is for the sandbox {0} and no other")]
    WrongSandbox(String),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
}

impl FleetMember {
    /// Enrols, unless `access` is a supervisor's already or `file` holds an earlier enrolment, and fetches the policy,
    /// which `check` may refuse. If that or the gateway fails, the last policy in `file` serves.
    pub async fn join(
        access: &GatewayAccess,
        (enrollment, file): (Enrollment, Option<PathBuf>),
        limits: &Limits,
        check: impl Fn(&PolicyRevision) -> Result<(), String>,
    ) -> Result<Self, JoinError> {
        let member = |saved| Self { access: access.clone(), limits: limits.clone(), file: file.clone(), saved };
        let earlier =
            file.as_ref().map(|path| read_saved(path).map_err(|cause| JoinError::File { path: path.clone(), cause }));
        let is_ours =
            |saved: &SavedEnrollment| [false, true].iter().any(|&given| saved.fleet == fleet_digest(access, given));
        if let Some(mut member) = earlier.transpose()?.flatten().filter(is_ours).map(member) {
            match member.fetch_policy(&check).await {
                Err(JoinError::Call(error)) if error.code() == Code::Unauthenticated => {}
                Err(JoinError::Call(error)) if error.is_transient() => return Ok(member),
                Err(JoinError::Policy(_)) if member.revision().is_some() => return Ok(member),
                fetched => return fetched.map(|()| member),
            }
        }

        let client = Client::new(access, limits)?;
        let me = client.call(client.rpc().who_am_i(Empty {})).await?;
        let given = me.role() == Role::Supervisor;
        let (token, secret) = if given {
            let named = !enrollment.transient && enrollment.name != me.sandbox;
            if named || !["", &me.workspace].contains(&&*enrollment.workspace) {
                return Err(JoinError::WrongSandbox(format!("{}/{}", me.workspace, me.sandbox)));
            }
            (me, access.token.clone())
        } else {
            let enrolled = client.call(client.rpc().enroll(enrollment)).await?;
            (enrolled.token.unwrap_or_default(), enrolled.secret)
        };
        let (fleet, workspace, sandbox) = (fleet_digest(access, given), token.workspace, token.sandbox);
        let mut member =
            member(SavedEnrollment { version: FILE_VERSION, fleet, workspace, sandbox, token: secret, revision: None });
        member.fetch_policy(&check).await.map(|()| member)
    }

    /// Its workspace, and its name there.
    pub fn name(&self) -> (&str, &str) {
        (&self.saved.workspace, &self.saved.sandbox)
    }

    /// The policy to start with, if the gateway has one for it.
    pub fn revision(&self) -> Option<&PolicyRevision> {
        self.saved.revision.as_ref()
    }

    /// The member in `file`, for a sandbox whose supervisor does not run.
    pub fn load(access: &GatewayAccess, file: PathBuf, limits: &Limits) -> Option<Self> {
        let saved = read_saved(&file).ok().flatten()?;
        Some(Self { access: access.clone(), limits: limits.clone(), file: Some(file), saved })
    }

    /// Tells the gateway, in one try, how a sandbox stands whose link does not run. Says whether it heard.
    pub async fn report_offline_state(&self, state: State) -> bool {
        matches!(Deadline::total(&self.limits, FINAL_FLUSH).run(self.report(state, Vec::new())).await, Ok(Ok(())))
    }

    /// One that was given its token never ends, since it would then be forgotten, and the token with it.
    pub(super) fn final_state(&self, state: State) -> State {
        if state == State::Ended && self.saved.token == self.access.token { State::Stopped } else { state }
    }

    pub(super) fn client(&self, limits: &Limits) -> Result<Client, CallError> {
        Client::new(&self.access.with_token(&self.saved.token), limits)
    }

    /// Notes a revision that has loaded.
    pub(super) fn save_revision(&mut self, revision: PolicyRevision) -> Result<(), JoinError> {
        self.saved.revision = Some(revision);
        self.save()
    }

    async fn fetch_policy(&mut self, check: impl Fn(&PolicyRevision) -> Result<(), String>) -> Result<(), JoinError> {
        let client = self.client(&self.limits)?;
        let current = client.call(client.rpc().get_policy(Which::default())).await?;
        let revision = current.revision.map(PolicyRevision::from);
        if let Some((id, Err(why))) = revision.as_ref().map(|revision| (revision.id(), check(revision))) {
            let error = truncate(&why, self.limits.size(TEXT_BYTES)).into();
            // The refusal stands whether or not the gateway hears of it.
            let _ = self
                .report(
                    if self.revision().is_some() { State::Stopped } else { State::Ended },
                    vec![Outcome { sequence: 1, revision: Some(id), error, time: now_millis() }],
                )
                .await;
            return Err(JoinError::Policy(why));
        }
        self.saved.revision = revision;
        self.save()
    }

    async fn report(&self, state: State, outcomes: Vec<Outcome>) -> Result<(), CallError> {
        let (client, run) = (self.client(&self.limits)?, format!("{:016x}", fastrand::u64(..)));
        let in_force = self.revision().map(PolicyRevision::id);
        let report = Report { run, sequence: 2, state: self.final_state(state).into(), in_force, outcomes };
        client.call(client.rpc().report_status(report)).await.map(drop)
    }

    fn save(&self) -> Result<(), JoinError> {
        let Some(path) = &self.file else { return Ok(()) };
        let written =
            serde_json::to_vec(&self.saved).map_err(io::Error::from).and_then(|json| write_private(path, &json));
        written.map_err(|cause| JoinError::File { path: path.clone(), cause })
    }
}

fn fleet_digest(access: &GatewayAccess, given: bool) -> String {
    sha256_hex([access.ca.as_str(), if given { &access.token } else { "" }].concat().as_bytes())
}

fn read_saved(path: &std::path::Path) -> io::Result<Option<SavedEnrollment>> {
    let json = match weir_files::read(path, REPLY_BYTES.row().default) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        json => json?,
    };
    // The parser's own error may quote the token.
    let saved = serde_json::from_slice::<SavedEnrollment>(&json).ok();
    let unreadable = || io::Error::other("it is damaged, or a newer weir wrote it; remove it to enrol again");
    saved.filter(|saved| saved.version == FILE_VERSION).map(Some).ok_or_else(unreadable)
}

impl PolicyRevision {
    /// Its number, which also serves as its name in errors and audit records.
    pub fn id(&self) -> RevisionId {
        RevisionId { own: self.own, version: self.version }
    }
}

impl From<proto::Revision> for PolicyRevision {
    fn from(revision: proto::Revision) -> Self {
        let RevisionId { own, version } = revision.id.unwrap_or_default();
        Self { own, version, text: String::from_utf8_lossy(&revision.text).into() }
    }
}
