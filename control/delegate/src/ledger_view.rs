//! What a conversation has done and which files it has, as a model is told of them.

use weir_limits::delegate::{DIGEST_CHARS, EXCERPT_CHARS, RECALL_CHARS, RECALL_EPISODES};
use weir_limits::{Limit, Limits};
use weir_store::{ConversationKey, LedgerEntry, LedgerKind, Store};

use crate::Error;
use crate::text::{UntrustedBlock, ellipsize};

/// A conversation's ledger, as it applies to one sandbox.
pub(crate) struct LedgerView {
    episodes: Vec<LedgerEntry>,
    receipts: Vec<LedgerEntry>,
}

impl LedgerView {
    /// Receipts of any other sandbox are left out: their files are gone.
    pub(crate) async fn read(store: &Store, key: &ConversationKey, sandbox: Option<&str>) -> Result<Self, Error> {
        let mut receipts = store.ledger(key, LedgerKind::Receipt).await?;
        receipts.retain(|receipt| Some(receipt.sandbox.as_str()) == sandbox);
        Ok(Self { episodes: store.ledger(key, LedgerKind::Episode).await?, receipts })
    }

    /// For a sub-agent.
    pub(crate) fn recall(&self, limits: &Limits) -> Option<String> {
        self.render(RECALL_CHARS, 2 * limits.size(EXCERPT_CHARS), limits)
    }

    /// For the agent that decides whether to delegate at all.
    pub(crate) fn digest(&self, limits: &Limits) -> Option<String> {
        self.render(DIGEST_CHARS, limits.size(EXCERPT_CHARS), limits)
    }

    /// Files come first, as they save the most, but leave the episodes up to a third of the room.
    fn render(&self, max_chars: Limit, chars: usize, limits: &Limits) -> Option<String> {
        const TITLE: &str =
            "Earlier in this conversation. The files are still in the sandbox: use them before fetching.";
        let count = |line: &str| line.chars().count();
        let whole = limits.size(max_chars).saturating_sub(UntrustedBlock::overhead(TITLE));
        let recent = &self.episodes[self.episodes.len().saturating_sub(limits.size(RECALL_EPISODES))..];
        let line = |episode: &LedgerEntry| {
            format!("task: {} -> {}", ellipsize(&episode.subject, chars / 2), ellipsize(&episode.detail, chars))
        };
        let episodes: Vec<_> = recent.iter().map(line).collect();
        let reserved =
            episodes.iter().map(|line| count(&UntrustedBlock::escape(line)) + 1).sum::<usize>().min(whole / 3);
        let (mut fence, mut room) = (UntrustedBlock::default(), whole - reserved);
        fence.push_newest(&file_lines(&self.receipts, chars), &mut room, count);
        fence.push_newest(&episodes, &mut (room + reserved), count);
        fence.render(TITLE)
    }
}

pub(crate) fn file_lines(receipts: &[LedgerEntry], chars: usize) -> Vec<String> {
    receipts
        .iter()
        .map(|receipt| format!("file: {} -> {}", receipt.subject, ellipsize(&receipt.detail, chars)))
        .collect()
}
