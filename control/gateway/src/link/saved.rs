//! This module defines the file in which a supervisor saves its token and its last good policy, so
//! that it can restart while the gateway is down.
//!
//! The file is JSON, and the field names here are its stored format.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use weir_limits::gateway::REPLY_BYTES;

use crate::private_file::write_private;
use crate::proto::{self, RevisionId};

const FILE_VERSION: u32 = 1;

/// A sandbox's enrolment, as it is saved on disk.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedEnrollment {
    version: u32,
    /// A digest that identifies the fleet, so that the file is not used with a different one.
    pub(super) fleet: String,
    pub(super) workspace: String,
    pub(super) sandbox: String,
    /// The secret of the sandbox's supervisor token.
    pub(super) token: String,
    /// The last revision that loaded.
    pub(super) revision: Option<PolicyRevision>,
}

/// A policy that a supervisor has received from its gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyRevision {
    /// Whether the revision was pushed for this sandbox alone, and not for its whole workspace.
    own: bool,
    version: u64,
    /// The policy's YAML.
    pub text: String,
}

impl SavedEnrollment {
    /// Describes a sandbox that has a token, and no policy yet.
    pub(super) fn new(fleet: String, token: proto::Token, secret: String) -> Self {
        Self {
            version: FILE_VERSION,
            fleet,
            workspace: token.workspace,
            sandbox: token.sandbox,
            token: secret,
            revision: None,
        }
    }

    /// Reads the file, or returns `None` if it does not exist.
    pub(super) fn read(path: &Path) -> io::Result<Option<Self>> {
        let json = match weir_files::read(path, REPLY_BYTES.row().default) {
            Ok(json) => json,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error),
        };
        match serde_json::from_slice::<Self>(&json) {
            Ok(saved) if saved.version == FILE_VERSION => Ok(Some(saved)),
            // The parser's error is discarded, because it may quote the token.
            _ => Err(io::Error::other(
                "it is damaged, or a newer weir wrote it; remove it to enrol again",
            )),
        }
    }

    /// Replaces the file atomically.
    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        write_private(path, &serde_json::to_vec(self)?)
    }
}

impl PolicyRevision {
    /// Returns the revision's id, which also names the policy in errors and audit records.
    pub fn id(&self) -> RevisionId {
        RevisionId {
            own: self.own,
            version: self.version,
        }
    }
}

impl From<proto::Revision> for PolicyRevision {
    fn from(revision: proto::Revision) -> Self {
        let RevisionId { own, version } = revision.id.unwrap_or_default();
        Self {
            own,
            version,
            text: String::from_utf8_lossy(&revision.text).into(),
        }
    }
}
