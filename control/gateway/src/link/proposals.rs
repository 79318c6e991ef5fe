//! Offering a sandbox's proposals for central review, and bringing the verdicts back.

use std::time::Duration;

use tonic::Code;
use weir_advisor::{Advisor, ProposalStatus};
use weir_limits::gateway::{PROPOSAL_BYTES, PROPOSALS, RECONNECT_BACKOFF};

use super::GatewayLink;
use super::backoff::Backoff;
use crate::proto::{Offer, Verdict};

/// How often verdicts are asked for, while any proposal waits.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

impl GatewayLink {
    /// Returns only if the token has been revoked.
    pub async fn sync_proposals(&self, advisor: &Advisor) {
        let (client, limits, mut changes) = (&self.client, self.client.limits(), advisor.changes());
        let mut backoff = Backoff::with_jitter(limits, RECONNECT_BACKOFF);
        loop {
            changes.mark_unchanged();
            let mut proposals = Vec::new();
            for proposal in advisor.proposals().iter().filter(|proposal| proposal.status == ProposalStatus::Pending) {
                let json = serde_json::to_vec(proposal).unwrap_or_default();
                match limits.check(PROPOSAL_BYTES, json.len()) {
                    Ok(()) if proposals.len() < limits.size(PROPOSALS) => proposals.push(json.into()),
                    Ok(()) => break,
                    Err(exceeded) => {
                        drop(advisor.reject(&proposal.id, &format!("it is too large to review: {exceeded}")))
                    }
                }
            }
            let waiting = !proposals.is_empty();
            match client.call(client.rpc().offer_proposals(Offer { proposals })).await {
                Ok(answer) => {
                    backoff.reset();
                    for Verdict { id, approved, reason } in answer.verdicts {
                        // One that has been decided here meanwhile stays as it is.
                        let _ = if approved { advisor.mark_approved(&id) } else { advisor.reject(&id, &reason) };
                    }
                    if waiting {
                        tokio::time::sleep(POLL_INTERVAL).await;
                    } else if changes.changed().await.is_err() {
                        return;
                    }
                }
                Err(error) if error.code() == Code::Unauthenticated => return,
                Err(_) => tokio::time::sleep(backoff.next_delay()).await,
            }
        }
    }
}
