//! Tokens that expire: one fetch for all who wait, and a bounded cache.

mod endpoint;
mod request;
mod spiffe;
mod store;

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use weir_limits::credentials::{TOKEN_CACHE, TOKEN_REQUEST};
use weir_limits::{Deadline, Exceeded, Limits};
use weir_net::{DestinationError, DialError, Network};

pub(crate) use self::request::{Material, Order};
use crate::lock;
use crate::secret::Secret;

/// How long any outcome is kept, so that a busy sandbox can't hammer an issuer.
const SHORTEST: Duration = Duration::from_secs(1);

/// The tokens of one process. An entry is keyed by all that it was asked for with, so it may outlive the
/// [`Credentials`](crate::Credentials) that asked. Clones share them.
#[derive(Clone)]
pub struct TokenCache(Arc<Shared>);

struct Shared {
    network: Arc<Network>,
    limits: Limits,
    cache: Mutex<LruCache<String, Entry>>,
}

#[derive(Default)]
struct Entry {
    fetch: Option<Arc<SetOnce<Fetched>>>,
    /// The token before that fetch's, which an origin may still send back.
    earlier: Option<Secret>,
    rotates: bool,
}

struct Fetched {
    token: Result<Secret, TokenError>,
    until: Instant,
}

/// Why there is no token. Nothing that an issuer wrote is in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum TokenError {
    #[error(transparent)]
    Limit(#[from] Exceeded),
    #[error("for the token endpoint, {0}")]
    Address(#[from] DestinationError),
    #[error("for the token endpoint, {0}")]
    Dial(#[from] DialError),
    #[error("the token endpoint has no TLS and a public address")]
    Cleartext,
    #[error("the token endpoint answered with status {0}")]
    Status(u16),
    #[error("the token endpoint's reply is not JSON with a usable `access_token`")]
    Malformed,
    #[error("the SPIFFE Workload API cannot be reached: {0}")]
    WorkloadApi(ErrorKind),
    #[error("the SPIFFE Workload API gave no JWT-SVID")]
    NoIdentity,
    #[error("the refresh token cannot be kept in the state directory: {0}")]
    Store(ErrorKind),
    #[error("the saved refresh token is damaged, or from a later version of weir")]
    InvalidSavedToken,
}

impl TokenCache {
    /// Holds nothing until a token is needed.
    pub fn new(network: Arc<Network>, limits: &Limits) -> Self {
        Self(Arc::new(Shared { network, limits: limits.clone(), cache: Mutex::new(LruCache::unbounded()) }))
    }

    /// Waits for each fetch under way that may be about to save the only valid refresh token.
    pub async fn wait_for_rotations(&self) {
        let fetches: Vec<_> =
            lock(&self.0.cache).iter().filter_map(|(_, entry)| entry.fetch.clone().filter(|_| entry.rotates)).collect();
        for fetch in fetches {
            fetch.wait().await;
        }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub(crate) async fn get(&self, order: &Arc<Order>) -> Result<Secret, TokenError> {
        self.fetch(order).wait().await.token.clone()
    }

    /// The last token that was obtained, even if it has expired.
    pub(crate) fn latest(&self, order: &Order) -> Option<Secret> {
        lock(&self.0.cache).peek(&order.key)?.latest()
    }

    /// The fetch that is fresh or under way, or else a new one.
    fn fetch(&self, order: &Arc<Order>) -> Arc<SetOnce<Fetched>> {
        let mut cache = lock(&self.0.cache);
        let entry = cache.get_or_insert_mut(order.key.clone(), Entry::default);
        if let Some(fetch) =
            entry.fetch.as_ref().filter(|fetch| fetch.get().is_none_or(|got| got.until > Instant::now()))
        {
            return Arc::clone(fetch);
        }
        let fetch = Arc::new(SetOnce::new());
        *entry = Entry { earlier: entry.latest(), fetch: Some(Arc::clone(&fetch)), rotates: order.rotates() };
        // A task of its own, since a waiter that left halfway would lose a rotated refresh token.
        tokio::spawn(Arc::clone(&self.0).run(Arc::clone(order), entry.earlier.clone(), Arc::clone(&fetch)));
        while self.0.limits.check(TOKEN_CACHE, cache.len()).is_err() {
            cache.pop_lru();
        }
        self.0.limits.level(TOKEN_CACHE, cache.len());
        fetch
    }
}

impl Shared {
    async fn run(self: Arc<Self>, order: Arc<Order>, stale: Option<Secret>, fetch: Arc<SetOnce<Fetched>>) {
        let (began, deadline) = (Instant::now(), Deadline::total(&self.limits, TOKEN_REQUEST));
        let (token, life) = match order.obtain(&self.network, &self.limits, deadline, stale.as_ref()).await {
            Ok((token, life)) => (Ok(token), life),
            Err(error) => (Err(error), Duration::ZERO),
        };
        let _ = fetch.set(Fetched { token, until: (began + life).max(Instant::now() + SHORTEST) });
    }
}

impl Entry {
    fn latest(&self) -> Option<Secret> {
        let fetched = self.fetch.as_ref().and_then(|fetch| fetch.get()?.token.clone().ok());
        fetched.or_else(|| self.earlier.clone())
    }
}
