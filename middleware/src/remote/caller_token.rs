//! The caller token: a short-lived JWT with which weir authenticates itself to a middleware
//! service.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use http::HeaderValue;
use serde_json::json;
use weir_limits::lock;

use super::random_uuid::random_uuid;
use super::signing_key::SigningKey;

const ISSUER: &str = "openshell-gateway:weir";
const LIFETIME_SECONDS: u64 = 900;
/// A token is replaced long before it expires, so that a service's clock may be some minutes ahead.
const REUSE_SECONDS: u64 = 600;

/// Issues and caches the caller tokens for one service.
pub(super) struct CallerTokens {
    key: Arc<SigningKey>,
    audience: String,
    sandbox_id: String,
    cached: Mutex<Option<CachedToken>>,
}

struct CachedToken {
    authorization: HeaderValue,
    /// The time of issue, in seconds since the Unix epoch.
    issued_at: u64,
}

impl CallerTokens {
    /// Creates an issuer that has not signed a token yet.
    pub(super) fn new(key: &Arc<SigningKey>, audience: &str, sandbox_id: &str) -> Self {
        Self {
            key: Arc::clone(key),
            audience: audience.into(),
            sandbox_id: sandbox_id.into(),
            cached: Mutex::default(),
        }
    }

    /// Returns the value of the `authorization` header for a call that starts now.
    pub(super) fn authorization(&self) -> HeaderValue {
        self.authorization_at(
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs(),
        )
    }

    fn authorization_at(&self, now: u64) -> HeaderValue {
        let mut cached = lock(&self.cached);
        // A token from the future is replaced too, since the clock has been set back.
        cached.take_if(|token| !(token.issued_at..token.issued_at + REUSE_SECONDS).contains(&now));
        cached
            .get_or_insert_with(|| self.issue(now))
            .authorization
            .clone()
    }

    fn issue(&self, now: u64) -> CachedToken {
        let jwt = self.key.sign_jwt(&json!({
            "iss": ISSUER,
            "aud": self.audience,
            "sub": format!("spiffe://openshell/sandbox/{}", self.sandbox_id),
            "caller_kind": "supervisor",
            "sandbox_id": self.sandbox_id,
            "iat": now,
            "exp": now + LIFETIME_SECONDS,
            "jti": random_uuid(),
        }));
        let mut authorization =
            HeaderValue::try_from(format!("Bearer {jwt}")).expect("base64 is valid in a header");
        authorization.set_sensitive(true);
        CachedToken {
            authorization,
            issued_at: now,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_reused_until_it_is_old_or_the_clock_goes_back() {
        let state_dir = tempfile::tempdir().unwrap();
        let tokens = CallerTokens::new(
            &Arc::new(SigningKey::open(state_dir.path()).unwrap()),
            "audience",
            "box",
        );
        let start = 1000;
        let renewal = start + REUSE_SECONDS;
        let first = tokens.authorization_at(start);
        assert_eq!(tokens.authorization_at(renewal - 1), first);
        let second = tokens.authorization_at(renewal);
        assert_ne!(second, first);
        assert_ne!(tokens.authorization_at(renewal - 1), second);
    }
}
