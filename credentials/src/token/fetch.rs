//! Runs one OAuth flow to obtain an access token: client credentials, a refresh token, or a
//! JWT-SVID (a SPIFFE identity token) as the assertion.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_limits::credentials::TOKEN_REQUEST;
use weir_limits::{Deadline, Limits};
use weir_net::Network;
use zeroize::Zeroizing;

use super::endpoint::{self, FormPost, IssuedTokens, TokenResponse};
use super::request::{OAuthFlow, TokenRequest};
use super::spiffe;
use super::store::{AccessToken, LockedStore};
use crate::error::TokenError;
use crate::escape;
use crate::secret::Secret;

/// Obtains an access token for `request`, within `tokens.request`.
///
/// `stale_token` is the token that has just expired here. It is not returned, even if another
/// process still shares it.
pub(super) async fn fetch_token(
    request: &TokenRequest,
    stale_token: Option<&Secret>,
    network: &Network,
    limits: &Limits,
) -> Result<AccessToken, TokenError> {
    let fetch = TokenFetch {
        request,
        network,
        limits,
        deadline: Deadline::total(limits, TOKEN_REQUEST),
    };
    let issued = match &request.flow {
        OAuthFlow::JwtSvid { socket, audience } => {
            let svid = fetch
                .deadline
                .run(spiffe::fetch_jwt_svid(socket, audience, limits))
                .await??;
            fetch
                .request_tokens(Some(SecretField {
                    name: "client_assertion",
                    value: &svid,
                }))
                .await?
        }
        OAuthFlow::ClientCredentials { .. } => fetch.request_tokens(None).await?,
        OAuthFlow::RefreshToken {
            initial_token,
            store_path,
            ..
        } => {
            return fetch.refresh(initial_token, store_path, stale_token).await;
        }
    };
    fetch.access_token(&issued)
}

/// One fetch, whose steps share a deadline.
struct TokenFetch<'a> {
    request: &'a TokenRequest,
    network: &'a Network,
    limits: &'a Limits,
    deadline: Deadline<'a>,
}

/// The form field that carries a flow's assertion or refresh token.
#[derive(Clone, Copy)]
struct SecretField<'a> {
    name: &'static str,
    value: &'a Secret,
}

impl TokenFetch<'_> {
    /// Runs the refresh token flow under the store's lock, so that no two processes use the same
    /// refresh token.
    async fn refresh(
        &self,
        initial_token: &Secret,
        store_path: &Path,
        stale_token: Option<&Secret>,
    ) -> Result<AccessToken, TokenError> {
        let cache_key = &self.request.cache_key;
        let store = self
            .deadline
            .run(LockedStore::lock(store_path, self.limits))
            .await??;
        if let Some(shared) = store.access_token(cache_key)
            && Some(&shared.token) != stale_token
        {
            return Ok(shared);
        }

        let refresh_token = store
            .refresh_token()
            .unwrap_or_else(|| initial_token.clone());
        let update = self.deadline.run(store.prepare_update()).await??;
        let issued = self
            .request_tokens(Some(SecretField {
                name: "refresh_token",
                value: &refresh_token,
            }))
            .await?;

        // The new refresh token is saved even if the access token is unusable, and the deadline
        // does not cut this short.
        let access = self.access_token(&issued);
        let next_refresh_token = issued.refresh_token.as_ref().unwrap_or(&refresh_token);
        update
            .commit(next_refresh_token, cache_key, access.as_ref().ok())
            .await?;
        access
    }

    fn access_token(&self, issued: &IssuedTokens) -> Result<AccessToken, TokenError> {
        let token = issued.access_token.clone()?;
        Ok(AccessToken {
            token,
            lifetime: self.request.cache_lifetime(issued.expires_in, self.limits),
        })
    }

    /// Posts to the token endpoint.
    ///
    /// Issuers differ on whether they take the client secret in the form or as Basic
    /// authentication. So if one way is rejected the other is tried, and the way that works is
    /// remembered.
    async fn request_tokens(
        &self,
        secret_field: Option<SecretField<'_>>,
    ) -> Result<IssuedTokens, TokenError> {
        let mut use_basic_auth = self.request.prefers_basic_auth.load(Relaxed);
        let mut response = self.post(secret_field, use_basic_auth).await?;
        if self.request.client_secret().is_some()
            && matches!(
                response,
                TokenResponse::Rejected {
                    may_be_client_authentication: true,
                    ..
                }
            )
        {
            use_basic_auth = !use_basic_auth;
            response = self.post(secret_field, use_basic_auth).await?;
        }

        match response {
            TokenResponse::Issued(issued) => {
                self.request
                    .prefers_basic_auth
                    .store(use_basic_auth, Relaxed);
                Ok(issued)
            }
            TokenResponse::Rejected { status, .. } => Err(TokenError::Status(status)),
        }
    }

    async fn post(
        &self,
        secret_field: Option<SecretField<'_>>,
        use_basic_auth: bool,
    ) -> Result<TokenResponse, TokenError> {
        let post = build_post(self.request, secret_field, use_basic_auth);
        self.deadline
            .run(endpoint::post(self.network, post, self.limits))
            .await?
    }
}

/// Encodes the form. Every buffer that contains a secret is allocated once and is wiped afterwards.
fn build_post<'a>(
    request: &'a TokenRequest,
    secret_field: Option<SecretField<'_>>,
    use_basic_auth: bool,
) -> FormPost<'a> {
    let encode =
        |text: &str| Zeroizing::new(escape::percent_encode(text.as_bytes(), escape::COMPONENT));
    let mut fields: Vec<_> = request
        .form
        .iter()
        .map(|(name, value)| (*name, encode(value)))
        .collect();

    let mut authorization = None;
    if let Some(client_secret) = request.client_secret() {
        let client_secret = encode(client_secret.expose());
        if use_basic_auth {
            // The id moves out of the form, because some issuers reject a request that names its
            // client twice.
            let (_, client_id) = fields
                .extract_if(.., |(name, _)| *name == "client_id")
                .next()
                .unwrap_or_default();
            authorization = Some(basic_authorization(&client_id, &client_secret));
        } else {
            fields.push(("client_secret", client_secret));
        }
    }
    if let Some(SecretField { name, value }) = secret_field {
        fields.push((name, encode(value.expose())));
    }

    // Every field is preceded by `&`, and the first of those is skipped.
    let pieces: Vec<&str> = fields
        .iter()
        .flat_map(|(name, value)| ["&", name, "=", value])
        .skip(1)
        .collect();
    // An SVID is meant for an issuer next to the workload, and must not be shown to a proxy.
    let bypass_proxy = matches!(request.flow, OAuthFlow::JwtSvid { .. });
    FormPost {
        url: &request.url,
        form: Zeroizing::new(pieces.concat()),
        authorization,
        bypass_proxy,
    }
}

fn basic_authorization(user: &str, password: &str) -> Zeroizing<String> {
    let login = Zeroizing::new([user, ":", password].concat());
    let encoded = Zeroizing::new(STANDARD.encode(login.as_bytes()));
    Zeroizing::new(["Basic ", &encoded].concat())
}
