//! [`TokenRequest`]: the description of one OAuth token, built at load time from a profile and its
//! secrets.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use weir_l7::Url;
use weir_limits::Limits;
use weir_limits::credentials::{TOKEN_DEFAULT_LIFE, TOKEN_LIFE, TOKEN_MARGIN};
use weir_policy::{RefreshSpec, TokenAudience, TokenGrant};
use zeroize::Zeroizing;

use crate::config::CredentialInputs;
use crate::error::SetupError;
use crate::secret::Secret;

/// The default `client_assertion_type`, from RFC 7523.
const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// Everything that is needed to request one access token, and to decide how long it is cached.
pub(crate) struct TokenRequest {
    /// A hash of the request's parameters and secrets. It is also saved on disk, beside a shared
    /// access token.
    pub(super) cache_key: String,
    pub(super) url: Url,
    /// The form fields that are the same for each fetch and are not secret.
    pub(super) form: Vec<(&'static str, String)>,
    pub(super) flow: OAuthFlow,
    /// Whether the issuer last accepted the client secret as Basic authentication, and not in the
    /// form.
    pub(super) prefers_basic_auth: AtomicBool,
    /// The profile's margin before expiry, or zero if it has none.
    refresh_before_seconds: u64,
    /// The profile's cap on the time for which a token is cached, or zero if it has none.
    max_lifetime_seconds: u64,
}

/// The secrets in a provider's `material` table.
pub(crate) struct OAuthMaterial {
    pub(crate) client_id: Secret,
    pub(crate) client_secret: Option<Secret>,
    pub(crate) refresh_token: Option<Secret>,
}

/// The way in which weir proves to the issuer that it may have a token.
pub(super) enum OAuthFlow {
    /// It presents a JWT-SVID for `audience`, which it gets from the SPIFFE Workload API at
    /// `socket`.
    JwtSvid { socket: PathBuf, audience: String },
    /// It presents the client secret.
    ClientCredentials { client_secret: Option<Secret> },
    /// It presents a refresh token, which the issuer may replace on each use.
    RefreshToken {
        client_secret: Option<Secret>,
        /// The operator's refresh token, which is used until a later one has been saved.
        initial_token: Secret,
        /// The path, without an extension, of the files in which later refresh tokens are saved.
        store_path: PathBuf,
    },
}

impl TokenRequest {
    /// Builds the request for one audience of a `token_grant`. `socket` is the SPIFFE Workload API.
    pub(crate) fn for_grant(
        grant: &TokenGrant,
        audience: &TokenAudience,
        socket: &Path,
        limits: &Limits,
    ) -> Result<Self, SetupError> {
        let mut form = vec![
            ("grant_type", "client_credentials".into()),
            (
                "client_assertion_type",
                grant
                    .assertion_type
                    .clone()
                    .unwrap_or_else(|| JWT_BEARER.into()),
            ),
        ];
        if let Some(name) = &audience.name {
            form.push(("audience", name.clone()));
        }
        add_scopes(&mut form, &audience.scopes);

        let url = &grant.token_endpoint;
        let svid_audience = grant
            .svid_audience
            .clone()
            .unwrap_or_else(|| default_svid_audience(url).into());
        Ok(Self {
            cache_key: cache_key(&(url, &form, &svid_audience, socket, grant.cache_ttl_seconds)),
            url: parse_token_url(url, limits)?,
            form,
            flow: OAuthFlow::JwtSvid {
                socket: socket.into(),
                audience: svid_audience,
            },
            prefers_basic_auth: AtomicBool::new(false),
            refresh_before_seconds: 0,
            max_lifetime_seconds: grant.cache_ttl_seconds,
        })
    }

    /// Builds the request for a credential with a `refresh` strategy.
    pub(crate) fn for_refresh(
        refresh: &RefreshSpec,
        material: OAuthMaterial,
        inputs: &CredentialInputs<'_>,
    ) -> Result<Self, SetupError> {
        let OAuthMaterial {
            client_id,
            client_secret,
            refresh_token,
        } = material;
        let url = refresh
            .token_url
            .as_deref()
            .ok_or(SetupError::InvalidTokenUrl)?;
        let grant_type = if refresh_token.is_some() {
            "refresh_token"
        } else {
            "client_credentials"
        };
        let mut form = vec![
            ("grant_type", grant_type.into()),
            ("client_id", client_id.expose().into()),
        ];
        add_scopes(&mut form, &refresh.scopes);

        let secrets =
            [&client_secret, &refresh_token].map(|secret| secret.as_ref().map(Secret::expose));
        let cache_key = cache_key(&(
            url,
            &form,
            secrets,
            refresh.refresh_before_seconds,
            refresh.max_lifetime_seconds,
        ));

        let flow = match refresh_token {
            Some(initial_token) => {
                // The file is named after the initial token. All who were given that token then
                // share its successors, and a new token from the operator starts afresh.
                let file_name = sha256_hex(&Zeroizing::new(
                    [url, "\n", initial_token.expose()].concat(),
                ));
                let store_path = inputs
                    .state_dir
                    .ok_or(SetupError::NoStateDir)?
                    .join("tokens")
                    .join(file_name);
                OAuthFlow::RefreshToken {
                    client_secret,
                    initial_token,
                    store_path,
                }
            }
            None => OAuthFlow::ClientCredentials { client_secret },
        };
        Ok(Self {
            cache_key,
            url: parse_token_url(url, inputs.limits)?,
            form,
            flow,
            prefers_basic_auth: AtomicBool::new(false),
            refresh_before_seconds: refresh.refresh_before_seconds,
            max_lifetime_seconds: refresh.max_lifetime_seconds,
        })
    }

    /// Returns whether a fetch may replace the refresh token.
    pub(super) fn rotates(&self) -> bool {
        matches!(self.flow, OAuthFlow::RefreshToken { .. })
    }

    /// Returns the client secret, if the flow has one.
    pub(super) fn client_secret(&self) -> Option<&Secret> {
        match &self.flow {
            OAuthFlow::JwtSvid { .. } => None,
            OAuthFlow::ClientCredentials { client_secret }
            | OAuthFlow::RefreshToken { client_secret, .. } => client_secret.as_ref(),
        }
    }

    /// Returns the secrets that the operator supplied for this request.
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let initial_token = match &self.flow {
            OAuthFlow::RefreshToken { initial_token, .. } => Some(initial_token),
            OAuthFlow::JwtSvid { .. } | OAuthFlow::ClientCredentials { .. } => None,
        };
        self.client_secret().into_iter().chain(initial_token)
    }

    /// Returns how long a token may be cached, given the issuer's `expires_in` in seconds.
    pub(crate) fn cache_lifetime(&self, expires_in: Option<u64>, limits: &Limits) -> Duration {
        let stated = expires_in.map_or(limits.time(TOKEN_DEFAULT_LIFE), Duration::from_secs);
        let lifetime = stated.min(limits.time(TOKEN_LIFE));
        if stated > lifetime {
            limits.hit(TOKEN_LIFE);
        }

        // A margin that is meant for long-lived tokens must not use up a short-lived one.
        let profile_margin = Duration::from_secs(self.refresh_before_seconds).min(lifetime / 2);
        let usable = lifetime.saturating_sub(profile_margin.max(limits.time(TOKEN_MARGIN)));
        match self.max_lifetime_seconds {
            0 => usable,
            seconds => usable.min(Duration::from_secs(seconds)),
        }
    }
}

fn cache_key(parameters: &impl std::fmt::Debug) -> String {
    sha256_hex(&Zeroizing::new(format!("{parameters:?}")))
}

fn sha256_hex(text: &str) -> String {
    weir_text::hex(digest(&SHA256, text.as_bytes()))
}

fn add_scopes(form: &mut Vec<(&'static str, String)>, scopes: &[String]) {
    if !scopes.is_empty() {
        form.push(("scope", scopes.join(" ")));
    }
}

/// Returns the token endpoint's URL, cut after the realm if it has one, because Keycloak expects
/// its realm as the audience.
fn default_svid_audience(token_url: &str) -> &str {
    let Some((_, after_realms)) = token_url.split_once("/realms/") else {
        return token_url;
    };
    let Some(realm_length) = after_realms.find('/') else {
        return token_url;
    };
    &token_url[..token_url.len() - after_realms.len() + realm_length]
}

/// Parses a token endpoint's URL. It must have TLS, unless it is on loopback or is a Kubernetes
/// service.
fn parse_token_url(text: &str, limits: &Limits) -> Result<Url, SetupError> {
    let url = Url::parse(text.as_bytes(), limits).map_err(|_| SetupError::InvalidTokenUrl)?;
    let host = &url.authority.host;
    let labels: Vec<_> = host.as_str().split('.').collect();
    let is_local = matches!(
        labels[..],
        ["localhost"] | [_, _, "svc"] | [_, _, "svc", "cluster", "local"]
    ) || host.ip().is_some_and(|address| address.is_loopback());
    if text.starts_with("http") && (url.tls || is_local) {
        Ok(url)
    } else {
        Err(SetupError::InvalidTokenUrl)
    }
}
