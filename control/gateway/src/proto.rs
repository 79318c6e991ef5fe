//! This module holds the code generated from `proto/gateway.proto` (package `weir.gateway.v1`), and
//! conversions between its messages and other crates' types.
//!
//! The message names are part of the released API. The terse ones are `Which` (selects a policy
//! revision), `Watching` (the revision that a supervisor already has), `Named` (a workspace and a
//! name in it) and `Listing` (a request for one page).
#![expect(missing_docs, reason = "gateway.proto is the documentation")]

use weir_store::fleet;

include!(concat!(env!("OUT_DIR"), "/weir.gateway.v1.rs"));

impl std::fmt::Display for RevisionId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scope = if self.own { "sandbox" } else { "workspace" };
        f.pad(&format!("{scope}:{}", self.version))
    }
}

impl From<Workload> for weir_backend::Workload {
    fn from(workload: Workload) -> Self {
        let Workload {
            image,
            environment,
            cpu,
            memory,
            gpus,
            driver_config,
        } = workload;
        Self {
            image,
            environment,
            cpu,
            memory,
            gpus,
            driver_config,
        }
    }
}

impl From<RevisionId> for fleet::RevisionId {
    fn from(id: RevisionId) -> Self {
        Self {
            own: id.own,
            version: id.version,
        }
    }
}

impl From<fleet::RevisionId> for RevisionId {
    fn from(id: fleet::RevisionId) -> Self {
        Self {
            own: id.own,
            version: id.version,
        }
    }
}

impl From<fleet::StoredRevision> for Revision {
    fn from(revision: fleet::StoredRevision) -> Self {
        let fleet::RevisionContent {
            text,
            sha256,
            author,
            note,
            created,
        } = revision.content;
        Self {
            id: Some(revision.id.into()),
            text: text.into(),
            sha256,
            author,
            note,
            created,
            loaded: 0,
            failed: 0,
        }
    }
}

impl From<fleet::RevisionOutcome> for Outcome {
    fn from(outcome: fleet::RevisionOutcome) -> Self {
        let fleet::RevisionOutcome {
            sequence,
            revision,
            error,
            time,
        } = outcome;
        Self {
            sequence,
            revision: Some(revision.into()),
            error,
            time,
        }
    }
}

impl From<fleet::RevisionFailure> for Outcome {
    fn from(failure: fleet::RevisionFailure) -> Self {
        Self {
            revision: Some(failure.revision.into()),
            error: failure.error,
            ..Self::default()
        }
    }
}

impl From<fleet::StoredProposal> for Proposal {
    fn from(proposal: fleet::StoredProposal) -> Self {
        Self {
            id: proposal.id,
            sandbox: proposal.sandbox,
            json: proposal.content.into(),
        }
    }
}

impl From<fleet::TokenRecord> for Token {
    fn from(token: fleet::TokenRecord) -> Self {
        let fleet::TokenRecord {
            id,
            role,
            workspace,
            sandbox,
            label,
            created,
        } = token;
        Self {
            id,
            role,
            workspace,
            sandbox,
            label,
            created,
        }
    }
}
