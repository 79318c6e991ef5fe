//! A generation is one loaded configuration. This module stores the current one and signals each
//! reload.

use std::sync::Arc;

use tokio::sync::watch;
use weir_credentials::Credentials;
use weir_middleware::Registry;
use weir_policy::Policy;

/// One loaded configuration: everything that decides on traffic, as it was read at one moment.
///
/// Budgets are not part of a generation, so that permits carry over a reload.
#[derive(Clone)]
pub struct Generation {
    /// The network policy.
    pub policy: Arc<Policy>,
    /// The middleware stages that the policy names.
    pub middleware: Arc<Registry>,
    /// The credential providers, and the routes of inference.local.
    pub credentials: Arc<Credentials>,
}

/// A generation together with its sequence number.
#[derive(Clone)]
pub(crate) struct NumberedGeneration {
    /// The number is 1 for the first generation, and grows by one with each reload.
    pub(crate) number: u64,
    pub(crate) generation: Arc<Generation>,
}

/// Stores the current generation, and wakes subscribers when a reload replaces it.
///
/// Do not keep a generation across a long wait, because that keeps its policy and secrets in memory
/// after a reload.
pub(crate) struct GenerationStore(watch::Sender<NumberedGeneration>);

impl GenerationStore {
    pub(crate) fn new(first: Generation) -> Self {
        Self(watch::Sender::new(NumberedGeneration {
            number: 1,
            generation: Arc::new(first),
        }))
    }

    /// Returns the current generation.
    pub(crate) fn current(&self) -> Arc<Generation> {
        Arc::clone(&self.0.borrow().generation)
    }

    /// Returns the current generation and its number, read together.
    pub(crate) fn numbered(&self) -> NumberedGeneration {
        self.0.borrow().clone()
    }

    /// Returns the number of the current generation.
    pub(crate) fn number(&self) -> u64 {
        self.0.borrow().number
    }

    /// Makes `next` the current generation.
    pub(crate) fn replace(&self, next: Generation) {
        self.0.send_modify(|current| {
            current.number += 1;
            current.generation = Arc::new(next);
        });
    }

    /// Returns a receiver that is notified of every later reload.
    pub(crate) fn subscribe(&self) -> watch::Receiver<NumberedGeneration> {
        self.0.subscribe()
    }
}

#[cfg(test)]
impl Generation {
    /// Creates a generation with no middleware and no credentials.
    pub(crate) fn from_policy(policy: Policy) -> Self {
        Self {
            policy: Arc::new(policy),
            middleware: Arc::default(),
            credentials: Arc::default(),
        }
    }
}
