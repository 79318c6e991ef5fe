//! What one token is asked for with, and how long it is kept.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use weir_l7::Url;
use weir_limits::credentials::{TOKEN_DEFAULT_LIFE, TOKEN_LIFE, TOKEN_MARGIN};
use weir_limits::{Deadline, Limits};
use weir_net::Network;
use weir_policy::{RefreshSpec, TokenAudience, TokenGrant};
use zeroize::Zeroizing;

use super::endpoint::{Answer, Issued, TokenRequest, post};
use super::store::Saved;
use super::{TokenError, spiffe};
use crate::credentials::CredentialInputs;
use crate::error::SetupError;
use crate::escape;
use crate::secret::Secret;

const JWT_BEARER: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub(crate) struct Order {
    /// A hash of everything below.
    pub(super) key: String,
    url: Url,
    /// The part of the form that is the same each time, and no secret.
    form: Vec<(&'static str, String)>,
    proof: Proof,
    /// The profile's own margin and longest life, in seconds. Zero for none.
    margin: u64,
    longest: u64,
    /// Whether the issuer last took the client's secret as Basic authentication.
    prefers_basic: AtomicBool,
}

pub(crate) struct Material {
    pub(crate) client_id: Secret,
    pub(crate) client_secret: Option<Secret>,
    pub(crate) refresh_token: Option<Secret>,
}

enum Proof {
    Svid {
        socket: PathBuf,
        audience: String,
    },
    Client(Option<Secret>),
    /// The operator's refresh token is used until `file` has a later one.
    Rotating {
        client_secret: Option<Secret>,
        first: Secret,
        file: PathBuf,
    },
}

impl Order {
    pub(crate) fn granted(
        grant: &TokenGrant,
        audience: &TokenAudience,
        socket: &Path,
        limits: &Limits,
    ) -> Result<Self, SetupError> {
        let mut form = vec![
            ("grant_type", "client_credentials".into()),
            ("client_assertion_type", grant.assertion_type.clone().unwrap_or_else(|| JWT_BEARER.into())),
        ];
        form.extend(audience.name.clone().map(|name| ("audience", name)).into_iter().chain(scope(&audience.scopes)));
        let audience = grant.svid_audience.clone().unwrap_or_else(|| issuer(&grant.token_endpoint).into());
        let key = digest(&(&grant.token_endpoint, &form, &audience, socket, grant.cache_ttl_seconds));
        let proof = Proof::Svid { socket: socket.into(), audience };
        Ok(Self {
            key,
            url: endpoint(&grant.token_endpoint, limits)?,
            form,
            proof,
            margin: 0,
            longest: grant.cache_ttl_seconds,
            prefers_basic: false.into(),
        })
    }

    pub(crate) fn refreshed(
        refresh: &RefreshSpec,
        material: Material,
        setup: &CredentialInputs<'_>,
    ) -> Result<Self, SetupError> {
        let Material { client_id, client_secret, refresh_token } = material;
        let url = refresh.token_url.as_deref().ok_or(SetupError::TokenUrl)?;
        let kind = if refresh_token.is_some() { "refresh_token" } else { "client_credentials" };
        let mut form = vec![("grant_type", kind.into()), ("client_id", client_id.expose().into())];
        form.extend(scope(&refresh.scopes));
        let secrets = [&client_secret, &refresh_token].map(|secret| secret.as_ref().map(Secret::expose));
        let key = digest(&(url, &form, secrets, refresh.refresh_before_seconds, refresh.max_lifetime_seconds));
        let proof = match refresh_token {
            // Named by the first token, so that all who were given it share its successors, and a new one starts afresh.
            Some(first) => {
                let name = escape::sha256(Zeroizing::new([url, "\n", first.expose()].concat()).as_bytes());
                let file = setup.state_dir.ok_or(SetupError::NoStateDir)?.join("tokens").join(name);
                Proof::Rotating { client_secret, first, file }
            }
            None => Proof::Client(client_secret),
        };
        Ok(Self {
            key,
            url: endpoint(url, setup.limits)?,
            form,
            proof,
            margin: refresh.refresh_before_seconds,
            longest: refresh.max_lifetime_seconds,
            prefers_basic: false.into(),
        })
    }

    pub(super) fn rotates(&self) -> bool {
        matches!(self.proof, Proof::Rotating { .. })
    }

    pub(crate) fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let (client_secret, first) = match &self.proof {
            Proof::Svid { .. } => (&None, None),
            Proof::Client(client_secret) => (client_secret, None),
            Proof::Rotating { client_secret, first, .. } => (client_secret, Some(first)),
        };
        client_secret.iter().chain(first)
    }

    /// A token other than `stale`, and how long it may be kept.
    pub(super) async fn obtain(
        &self,
        network: &Network,
        limits: &Limits,
        deadline: Deadline<'_>,
        stale: Option<&Secret>,
    ) -> Result<(Secret, Duration), TokenError> {
        let issued = match &self.proof {
            Proof::Svid { socket, audience } => {
                let svid = deadline.run(spiffe::jwt_svid(socket, audience, limits)).await??;
                deadline.run(self.ask(network, None, Some(("client_assertion", &svid)), limits)).await??
            }
            Proof::Client(secret) => deadline.run(self.ask(network, secret.as_ref(), None, limits)).await??,
            Proof::Rotating { client_secret, first, file } => {
                let saved = deadline.run(Saved::lock(file, limits)).await??;
                if let Some(shared) = saved.access(&self.key).filter(|(token, _)| Some(token) != stale) {
                    return Ok(shared);
                }
                let current = saved.refresh_token().unwrap_or_else(|| first.clone());
                let draft = deadline.run(saved.reserve()).await??;
                let grant = Some(("refresh_token", &current));
                let issued = deadline.run(self.ask(network, client_secret.as_ref(), grant, limits)).await??;
                let access = issued.access.as_ref().ok().map(|token| (token, self.life(issued.expires_in, limits)));
                draft.commit(issued.refresh.as_ref().unwrap_or(&current), &self.key, access).await?;
                issued
            }
        };
        let life = self.life(issued.expires_in, limits);
        Ok((issued.access?, life))
    }

    /// Asks for a token. Issuers differ on whether they take the client's secret in the form or as Basic
    /// authentication, so a refusal of the one way is followed by the other, and the way that works is kept.
    async fn ask(
        &self,
        network: &Network,
        client_secret: Option<&Secret>,
        grant: Option<(&str, &Secret)>,
        limits: &Limits,
    ) -> Result<Issued, TokenError> {
        let mut basic = self.prefers_basic.load(Relaxed);
        let mut answer = post(network, self.request(client_secret, grant, basic), limits).await?;
        if client_secret.is_some() && matches!(answer, Answer::Refused { may_be_authentication: true, .. }) {
            basic = !basic;
            answer = post(network, self.request(client_secret, grant, basic), limits).await?;
        }
        match answer {
            Answer::Issued(issued) => {
                self.prefers_basic.store(basic, Relaxed);
                Ok(issued)
            }
            Answer::Refused { status, .. } => Err(TokenError::Status(status)),
        }
    }

    fn request(&self, client_secret: Option<&Secret>, grant: Option<(&str, &Secret)>, basic: bool) -> TokenRequest<'_> {
        let encode = |text: &str| Zeroizing::new(escape::encode(text.as_bytes(), b""));
        let mut pairs: Vec<_> = self.form.iter().map(|(name, value)| (*name, encode(value))).collect();
        let mut authorization = None;
        match client_secret.map(|secret| encode(secret.expose())) {
            Some(secret) if basic => {
                // Some issuers refuse a request that names its client in both places.
                let id = pairs.extract_if(.., |(name, _)| *name == "client_id").next().unwrap_or_default().1;
                let login = Zeroizing::new([id.as_str(), ":", &secret].concat());
                let login = Zeroizing::new(STANDARD.encode(login.as_bytes()));
                authorization = Some(Zeroizing::new(["Basic ", &login].concat()));
            }
            Some(secret) => pairs.push(("client_secret", secret)),
            None => {}
        }
        pairs.extend(grant.map(|(name, secret)| (name, encode(secret.expose()))));
        let parts: Vec<&str> = pairs.iter().flat_map(|(name, value)| ["&", name, "=", value]).skip(1).collect();
        // An SVID is for an issuer beside the workload, and is shown to no proxy.
        let direct = matches!(self.proof, Proof::Svid { .. });
        TokenRequest { url: &self.url, form: Zeroizing::new(parts.concat()), authorization, direct }
    }

    pub(crate) fn life(&self, expires_in: Option<u64>, limits: &Limits) -> Duration {
        let given = expires_in.map_or(limits.time(TOKEN_DEFAULT_LIFE), Duration::from_secs);
        let life = given.min(limits.time(TOKEN_LIFE));
        if given > life {
            limits.hit(TOKEN_LIFE);
        }
        // A margin that is meant for long-lived tokens must not use up a short one.
        let margin = Duration::from_secs(self.margin).min(life / 2).max(limits.time(TOKEN_MARGIN));
        life.saturating_sub(margin).min(if self.longest == 0 { life } else { Duration::from_secs(self.longest) })
    }
}

fn digest(parts: &impl std::fmt::Debug) -> String {
    escape::sha256(Zeroizing::new(format!("{parts:?}")).as_bytes())
}

fn scope(scopes: &[String]) -> Option<(&'static str, String)> {
    (!scopes.is_empty()).then(|| ("scope", scopes.join(" ")))
}

/// Keycloak expects its realm as the audience.
fn issuer(url: &str) -> &str {
    let realm = url.find("/realms/").map(|at| at + "/realms/".len());
    realm.and_then(|at| Some(&url[..at + url[at..].find('/')?])).unwrap_or(url)
}

fn endpoint(text: &str, limits: &Limits) -> Result<Url, SetupError> {
    let url =
        Url::parse(text.as_bytes(), limits).ok().filter(|_| text.starts_with("http")).ok_or(SetupError::TokenUrl)?;
    let host = &url.authority.host;
    let labels: Vec<_> = host.as_str().split('.').collect();
    let is_near = matches!(labels[..], ["localhost"] | [_, _, "svc"] | [_, _, "svc", "cluster", "local"])
        || host.ip().is_some_and(|address| address.is_loopback());
    if url.tls || is_near { Ok(url) } else { Err(SetupError::TokenUrl) }
}
