//! OAuth access tokens, and the cache that all requests share.
//!
//! A [`request::TokenRequest`] describes one token. [`TokenCache`] runs one [`fetch`] for all the
//! requests that are waiting for it. A fetch posts to the issuer's token [`endpoint`], and may need
//! a JWT-SVID from [`spiffe`] or a rotated refresh token from the [`store`] on disk.

mod endpoint;
mod fetch;
pub(crate) mod request;
mod spiffe;
mod store;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use weir_limits::credentials::TOKEN_CACHE;
use weir_limits::{Limits, lock};
use weir_net::Network;

use self::request::TokenRequest;
use crate::error::TokenError;
use crate::secret::Secret;

/// The shortest time for which any outcome is cached, even a failure, so that a busy sandbox cannot
/// flood an issuer.
const MIN_CACHE_TIME: Duration = Duration::from_secs(1);

/// A bounded cache of the access tokens of one process. Clones share it.
///
/// An entry's key covers everything that the token was requested with, so entries stay valid across
/// reloads.
#[derive(Clone)]
pub struct TokenCache(Arc<TokenCacheInner>);

struct TokenCacheInner {
    network: Arc<Network>,
    limits: Limits,
    entries: Mutex<LruCache<String, CacheEntry>>,
}

struct CacheEntry {
    fetch: SharedFetch,
    /// The token from before that fetch, which an upstream server may still echo, so that it must
    /// still be redacted.
    previous_token: Option<Secret>,
    /// Whether the fetch rotates a refresh token.
    rotates: bool,
}

/// The outcome of a fetch, which is unset while the fetch is in flight.
type SharedFetch = Arc<SetOnce<FetchOutcome>>;

struct FetchOutcome {
    token: Result<Secret, TokenError>,
    expires_at: Instant,
}

impl TokenCache {
    /// Creates an empty cache, which reaches token endpoints through `network`.
    pub fn new(network: Arc<Network>, limits: &Limits) -> Self {
        // `join_or_start_fetch` evicts entries, because a reload can change the limit on their
        // number.
        let entries = Mutex::new(LruCache::unbounded());
        Self(Arc::new(TokenCacheInner {
            network,
            limits: limits.clone(),
            entries,
        }))
    }

    /// Waits for the fetches in flight that rotate a refresh token. Call it before exiting, since
    /// such a fetch may be about to save the only refresh token that is still valid.
    pub async fn wait_for_rotations(&self) {
        let rotations: Vec<_> = {
            let entries = lock(&self.0.entries);
            entries
                .iter()
                .filter(|(_, entry)| entry.rotates)
                .map(|(_, entry)| Arc::clone(&entry.fetch))
                .collect()
        };
        for fetch in rotations {
            fetch.wait().await;
        }
    }

    /// Returns the process's limits.
    pub(crate) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// Returns a valid token for `request`, fetching one if necessary.
    pub(crate) async fn get(&self, request: &Arc<TokenRequest>) -> Result<Secret, TokenError> {
        self.join_or_start_fetch(request).wait().await.token.clone()
    }

    /// Returns the last token that was obtained for `request`, even if it has expired.
    pub(crate) fn latest(&self, request: &TokenRequest) -> Option<Secret> {
        lock(&self.0.entries)
            .peek(&request.cache_key)?
            .latest_token()
    }

    fn join_or_start_fetch(&self, request: &Arc<TokenRequest>) -> SharedFetch {
        let mut entries = lock(&self.0.entries);
        let previous_token = match entries.get(&request.cache_key) {
            Some(entry) if !entry.has_expired() => return Arc::clone(&entry.fetch),
            Some(entry) => entry.latest_token(),
            None => None,
        };

        // The fetch has a task of its own, since a waiter that was cancelled midway would lose a
        // rotated refresh token.
        let fetch = SharedFetch::default();
        tokio::spawn(Arc::clone(&self.0).run_fetch(
            Arc::clone(request),
            previous_token.clone(),
            Arc::clone(&fetch),
        ));
        let entry = CacheEntry {
            fetch: Arc::clone(&fetch),
            previous_token,
            rotates: request.rotates(),
        };
        entries.put(request.cache_key.clone(), entry);

        while self.0.limits.check(TOKEN_CACHE, entries.len()).is_err() {
            entries.pop_lru();
        }
        self.0.limits.level(TOKEN_CACHE, entries.len());
        fetch
    }
}

impl TokenCacheInner {
    async fn run_fetch(
        self: Arc<Self>,
        request: Arc<TokenRequest>,
        stale_token: Option<Secret>,
        fetch: SharedFetch,
    ) {
        let started = Instant::now();
        let (token, lifetime) =
            match fetch::fetch_token(&request, stale_token.as_ref(), &self.network, &self.limits)
                .await
            {
                Ok(access) => (Ok(access.token), access.lifetime),
                Err(error) => (Err(error), Duration::ZERO),
            };
        let expires_at = (started + lifetime).max(Instant::now() + MIN_CACHE_TIME);
        // This cannot fail, since only this task sets the outcome.
        let _ = fetch.set(FetchOutcome { token, expires_at });
    }
}

impl CacheEntry {
    /// Returns whether the fetch has finished and its outcome is too old to use.
    fn has_expired(&self) -> bool {
        self.fetch
            .get()
            .is_some_and(|outcome| outcome.expires_at <= Instant::now())
    }

    fn latest_token(&self) -> Option<Secret> {
        match self.fetch.get() {
            Some(FetchOutcome {
                token: Ok(token), ..
            }) => Some(token.clone()),
            _ => self.previous_token.clone(),
        }
    }
}
