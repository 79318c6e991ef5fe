//! This module renders a conversation's ledger as text for a model: which tasks earlier turns did,
//! and which files they left in the sandbox.
//!
//! The ledger's entry for a task and its result is an *episode*, and its entry for a file is a
//! *receipt*.

use weir_limits::Limits;
use weir_limits::delegate::{DIGEST_CHARS, EXCERPT_CHARS, RECALL_CHARS, RECALL_EPISODES};
use weir_store::{ConversationKey, LedgerEntry, LedgerKind, Store};

use crate::error::Error;
use crate::text::ellipsize;
use crate::untrusted::UntrustedBlock;

const TITLE: &str = "Earlier in this conversation. \
                     The files are still in the sandbox: use them before fetching.";

/// The entries of a conversation's ledger that apply to its current sandbox.
pub(crate) struct LedgerView {
    /// The earlier tasks and their results, oldest first.
    episodes: Vec<LedgerEntry>,
    /// The files in the sandbox, oldest first.
    receipts: Vec<LedgerEntry>,
}

impl LedgerView {
    /// Reads the ledger. The receipts of any sandbox other than `sandbox_id` are left out, because
    /// their files are gone.
    pub(crate) async fn read(
        store: &Store,
        key: &ConversationKey,
        sandbox_id: Option<&str>,
    ) -> Result<Self, Error> {
        let mut receipts = store.ledger(key, LedgerKind::Receipt).await?;
        receipts.retain(|receipt| Some(receipt.sandbox.as_str()) == sandbox_id);
        Ok(Self {
            episodes: store.ledger(key, LedgerKind::Episode).await?,
            receipts,
        })
    }

    /// Renders the longer form, which goes into a sub-agent's first message. Returns `None` if
    /// there is nothing to show.
    pub(crate) fn recall(&self, limits: &Limits) -> Option<String> {
        self.render(
            limits.size(RECALL_CHARS),
            2 * limits.size(EXCERPT_CHARS),
            limits,
        )
    }

    /// Renders the shorter form, for the agent that decides whether to delegate. Returns `None` if
    /// there is nothing to show.
    pub(crate) fn digest(&self, limits: &Limits) -> Option<String> {
        self.render(
            limits.size(DIGEST_CHARS),
            limits.size(EXCERPT_CHARS),
            limits,
        )
    }

    /// Renders the newest entries that fit in `max_chars`, with each entry's detail shortened to
    /// `detail_chars`.
    fn render(&self, max_chars: usize, detail_chars: usize, limits: &Limits) -> Option<String> {
        let first_recent = self
            .episodes
            .len()
            .saturating_sub(limits.size(RECALL_EPISODES));
        let episode_lines: Vec<_> = self.episodes[first_recent..]
            .iter()
            .map(|episode| episode_line(episode, detail_chars))
            .collect();

        // Files come first, because reusing one saves the most. Up to a third of the space is
        // reserved for episodes.
        let available = max_chars.saturating_sub(UntrustedBlock::overhead(TITLE));
        let episode_chars: usize = episode_lines
            .iter()
            .map(|line| char_count(&UntrustedBlock::escape(line)) + 1)
            .sum();
        let reserved = episode_chars.min(available / 3);

        let mut block = UntrustedBlock::default();
        let mut remaining = available - reserved;
        block.push_newest(
            &file_lines(&self.receipts, detail_chars),
            &mut remaining,
            char_count,
        );
        remaining += reserved;
        block.push_newest(&episode_lines, &mut remaining, char_count);
        block.render(TITLE)
    }
}

/// Returns one line for each receipt, with its description shortened to `detail_chars`.
pub(crate) fn file_lines(receipts: &[LedgerEntry], detail_chars: usize) -> Vec<String> {
    let line = |receipt: &LedgerEntry| {
        format!(
            "file: {} -> {}",
            receipt.subject,
            ellipsize(&receipt.detail, detail_chars)
        )
    };
    receipts.iter().map(line).collect()
}

fn episode_line(episode: &LedgerEntry, detail_chars: usize) -> String {
    let task = ellipsize(&episode.subject, detail_chars / 2);
    format!(
        "task: {task} -> {}",
        ellipsize(&episode.detail, detail_chars)
    )
}

fn char_count(text: &str) -> usize {
    text.chars().count()
}
