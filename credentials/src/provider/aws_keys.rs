//! The AWS keys among a provider's credentials. They sign requests, and are never injected.

use crate::provider::{Credential, Provider};
use crate::secret::Secret;

const ACCESS_KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const SECRET_ACCESS_KEY: &str = "AWS_SECRET_ACCESS_KEY";
/// The variable of the session token, which only temporary keys have.
pub(crate) const SESSION_TOKEN: &str = "AWS_SESSION_TOKEN";

/// The keys that sign a request with AWS SigV4.
pub(crate) struct AwsKeys {
    pub(crate) access_key_id: Secret,
    pub(crate) secret_access_key: Secret,
    pub(crate) session_token: Option<Secret>,
}

impl AwsKeys {
    /// Returns whether `provider` has an access key and a secret key, even if they are unreadable.
    pub(crate) fn are_configured_in(provider: &Provider) -> bool {
        provider.credential(ACCESS_KEY_ID).is_some()
            && provider.credential(SECRET_ACCESS_KEY).is_some()
    }

    /// Returns the provider's keys, or `None` if any of them could not be read.
    pub(crate) fn from_provider(provider: &Provider) -> Option<Self> {
        let session_token = match provider.credential(SESSION_TOKEN) {
            Some(_) => Some(provider.static_secret(SESSION_TOKEN)?.clone()),
            None => None,
        };
        Some(Self {
            access_key_id: provider.static_secret(ACCESS_KEY_ID)?.clone(),
            secret_access_key: provider.static_secret(SECRET_ACCESS_KEY)?.clone(),
            session_token,
        })
    }
}

/// Returns whether `credential` is one of the AWS keys.
pub(crate) fn is_aws_key(credential: &Credential) -> bool {
    [ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN]
        .iter()
        .any(|variable| credential.has_variable(variable))
}
