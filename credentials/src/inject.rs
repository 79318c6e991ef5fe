//! Credential injection for one request: the placeholders that the sandbox sent are replaced with
//! the secrets that are bound to the request's destination.
//!
//! [`CredentialScope`] is the entry point. [`access`] decides which secrets the request may use,
//! [`location`] decides where in the request each may go, and [`substitute`] replaces the
//! placeholders.

mod access;
mod location;
mod substitute;

use std::sync::Arc;

use weir_l7::http::{Fields, Request};
use weir_l7::{Authority, Target};
use weir_policy::SigningRules;

use self::access::{MatchedGrant, SecretAccess};
use self::substitute::{FetchedToken, Substitution, SubstitutionError};
use crate::credentials::Credentials;
use crate::error::{CredentialError, SigningError};
use crate::placeholder::{self, contains_placeholder};
use crate::provider::aws_keys::AwsKeys;
use crate::redact::Redactor;
use crate::redact::frames::FrameRedactor;
use crate::redact::pattern::RedactionPattern;
use crate::sigv4::{self, Signer};
use crate::token::TokenCache;

/// The credentials as they apply to one request, or to the WebSocket session that it opens.
///
/// The scope injects secrets and remembers which ones it injected, so that they can be redacted
/// from the response. Clones share that record.
#[derive(Clone)]
pub struct CredentialScope {
    access: SecretAccess,
    tokens: TokenCache,
}

impl CredentialScope {
    /// Creates the scope of a request for `target` at `destination`. `is_protected` says that the
    /// upstream connection has TLS or stays on a private network.
    pub fn new(
        credentials: &Arc<Credentials>,
        tokens: &TokenCache,
        destination: &Authority,
        target: &Target,
        is_protected: bool,
    ) -> Self {
        let access = SecretAccess::new(credentials, tokens, destination, target, is_protected);
        Self {
            access,
            tokens: tokens.clone(),
        }
    }

    /// Returns the same scope under reloaded credentials. The secrets that it used before are still
    /// redacted.
    #[must_use]
    pub fn with_credentials(&self, credentials: &Arc<Credentials>) -> Self {
        let mut scope = self.clone();
        scope.access.credentials = Arc::clone(credentials);
        scope
    }

    /// Returns whether a secret is bound to any path of the destination.
    pub fn destination_has_secrets(&self) -> bool {
        self.access
            .credentials
            .is_bound_to(&self.access.destination)
    }

    /// Returns the head to send upstream, with secrets instead of placeholders, and with the OAuth
    /// token of any `token_grant` that applies. Returns `None` if the client's head needs no
    /// change.
    ///
    /// If `will_be_signed` is set, the client's own AWS signature is removed first.
    pub async fn inject_head(
        &self,
        request: &Request,
        will_be_signed: bool,
    ) -> Result<Option<Request>, CredentialError> {
        if !will_be_signed
            && !self
                .access
                .credentials
                .applies_to(&self.access.destination, request)
        {
            return Ok(None);
        }
        let mut request = request.clone();
        if will_be_signed {
            sigv4::remove_signature(&mut request.fields);
        }
        // The bindings were matched against the path without its dot segments, so that is the path
        // to send.
        if self.access.checks_path()
            && let Ok(Some(resolved)) = request.target.without_dot_segments()
        {
            request.target = resolved;
        }
        let grants = self.access.matching_grants();
        // A grant's header is removed first, so that whatever the client put there is neither
        // injected nor rejected.
        for matched in &grants {
            request.fields.remove(matched.grant.header_name());
        }

        (request.target, request.fields) = self
            .substitute(|substitution| substitution.head(&request))
            .await?;
        for matched in &grants {
            self.set_grant_header(matched, &mut request.fields).await?;
        }

        // A compressed response would have to be decoded before it could be redacted.
        if self.destination_has_secrets() && !request.websocket {
            request
                .fields
                .set("Accept-Encoding", b"identity")
                .map_err(|_| CredentialError::InvalidSubstitution)?;
        }
        Ok(Some(request))
    }

    /// Returns the body to send upstream, or `None` if `body` contains no placeholder.
    pub async fn inject_body(
        &self,
        fields: &Fields,
        body: &[u8],
    ) -> Result<Option<Vec<u8>>, CredentialError> {
        if !contains_placeholder(body) {
            return Ok(None);
        }
        self.substitute(|substitution| substitution.body(fields, body))
            .await
            .map(Some)
    }

    /// Returns the WebSocket message to send upstream, or `None` if `text` contains no placeholder.
    pub async fn inject_message(&self, text: &str) -> Result<Option<Vec<u8>>, CredentialError> {
        if placeholder::find_all(text.as_bytes()).next().is_none() {
            return Ok(None);
        }
        self.substitute(|substitution| substitution.message(text))
            .await
            .map(Some)
    }

    /// Returns the AWS SigV4 signer for `request`, or `None` if its URL is presigned, and so was
    /// authorized by someone else.
    pub fn signer(
        &self,
        request: &Request,
        rules: SigningRules<'_>,
    ) -> Result<Option<Signer>, CredentialError> {
        if sigv4::is_presigned(&request.target) {
            return Ok(None);
        }
        let mut providers = self.access.credentials.providers.iter();
        let provider = providers
            .find(|provider| AwsKeys::are_configured_in(provider))
            .ok_or(SigningError::NoKeys)?;
        self.access.authorize(provider)?;
        let keys = AwsKeys::from_provider(provider).ok_or(CredentialError::UnreadableSecret)?;
        Ok(Some(Signer::new(
            keys,
            rules,
            request,
            &self.access.destination.host,
        )?))
    }

    /// Returns a redactor for the response, or `None` if there is no secret that it could contain.
    ///
    /// `is_object_store` says that a successful response is a stored object, which must keep its
    /// length and encoding.
    pub fn redactor(&self, is_object_store: bool) -> Option<Redactor> {
        let patterns = self.access.redaction_patterns();
        if patterns.is_empty() {
            None
        } else {
            Some(Redactor::new(patterns, is_object_store))
        }
    }

    /// Redacts bytes of a WebSocket server's frames into `out`. The bytes may begin and end in the
    /// middle of a frame.
    pub fn redact_frames(&self, redactor: &mut FrameRedactor, frames: &[u8], out: &mut Vec<u8>) {
        redactor.push(&self.access.redaction_patterns(), frames, out);
    }

    async fn set_grant_header(
        &self,
        matched: &MatchedGrant<'_>,
        fields: &mut Fields,
    ) -> Result<(), CredentialError> {
        let MatchedGrant { grant, audience } = matched;
        self.access.require_protected()?;
        let token = self.tokens.get(&audience.token_request).await?;
        let value = grant.header_value(&token);
        fields
            .set(grant.header_name(), value.as_bytes())
            .map_err(|_| CredentialError::InvalidSubstitution)?;
        self.access.record_injected(RedactionPattern::for_variable(
            token,
            &grant.variable_name(),
        ));
        Ok(())
    }

    /// Runs a substitution, which is synchronous. Whenever it stops for lack of a token, this
    /// fetches that token and runs it again from the start.
    async fn substitute<T>(
        &self,
        run: impl Fn(&mut Substitution<'_>) -> Result<T, SubstitutionError>,
    ) -> Result<T, CredentialError> {
        let mut fetched = Vec::new();
        loop {
            match run(&mut Substitution::new(
                &self.access,
                &fetched,
                self.tokens.limits(),
            )) {
                Ok(output) => return Ok(output),
                Err(SubstitutionError::Rejected(error)) => return Err(error),
                Err(SubstitutionError::NeedsToken(request)) => {
                    let token = self.tokens.get(&request).await?;
                    fetched.push(FetchedToken { request, token });
                }
            }
        }
    }
}
