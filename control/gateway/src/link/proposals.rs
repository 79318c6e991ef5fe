//! This module sends a sandbox's pending policy proposals to the gateway for review, and applies
//! the verdicts that come back.
//!
//! A *proposal* is a rule that an AI agent in the sandbox has asked for. The supervisor's
//! [`Advisor`] holds them.

use std::time::Duration;

use bytes::Bytes;
use weir_advisor::{Advisor, ProposalStatus};
use weir_limits::Limits;
use weir_limits::gateway::{PROPOSAL_BYTES, PROPOSALS, RECONNECT_BACKOFF};

use super::backoff::Backoff;
use crate::client::Client;
use crate::proto::{Offer, Verdict};

/// The gateway is polled for verdicts at this interval while any proposal is pending.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the gateway's copy of the pending proposals up to date. Returns if the token is revoked.
pub(super) async fn sync(client: &Client, advisor: &Advisor) {
    let mut changes = advisor.changes();
    let mut backoff = Backoff::with_jitter(client.limits(), RECONNECT_BACKOFF);
    loop {
        changes.mark_unchanged();
        let proposals = encode_pending(advisor, client.limits());
        let any_pending = !proposals.is_empty();

        let response = match client
            .call(client.rpc().offer_proposals(Offer { proposals }))
            .await
        {
            Ok(response) => response,
            Err(error) if error.is_revoked() => return,
            Err(error) => {
                tracing::debug!(code = ?error.code(), "cannot send proposals to the gateway");
                tokio::time::sleep(backoff.next_delay()).await;
                continue;
            }
        };
        backoff.reset();
        for Verdict {
            id,
            approved,
            reason,
        } in response.verdicts
        {
            // These calls fail for a proposal that has meanwhile been decided locally, and that
            // decision stands.
            let _ = if approved {
                advisor.mark_approved(&id)
            } else {
                advisor.reject(&id, &reason)
            };
        }

        if any_pending {
            tokio::time::sleep(POLL_INTERVAL).await;
        } else if changes.changed().await.is_err() {
            return;
        }
    }
}

/// Returns as many pending proposals as one offer may hold, as JSON. A proposal that is too large
/// to send is rejected.
fn encode_pending(advisor: &Advisor, limits: &Limits) -> Vec<Bytes> {
    let mut encoded = Vec::new();
    for proposal in advisor
        .proposals()
        .iter()
        .filter(|proposal| proposal.status == ProposalStatus::Pending)
    {
        let json = serde_json::to_vec(proposal).unwrap_or_default();
        if let Err(exceeded) = limits.check(PROPOSAL_BYTES, json.len()) {
            let _ = advisor.reject(
                &proposal.id,
                &format!("it is too large to review: {exceeded}"),
            );
        } else if encoded.len() < limits.size(PROPOSALS) {
            encoded.push(json.into());
        } else {
            break;
        }
    }
    encoded
}
