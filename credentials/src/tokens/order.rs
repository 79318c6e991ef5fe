//! What one token is asked for with, and how long it is kept.

use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_l7::Url;
use weir_limits::credentials::{TOKEN_DEFAULT_LIFE, TOKEN_LIFE, TOKEN_MARGIN};
use weir_limits::{Deadline, Limits};
use weir_net::Network;
use weir_policy::{Audience, Refresh, TokenGrant};

use super::post::post;
use super::saved::Saved;
use super::{TokenError, spiffe};
use crate::escape;
use crate::fault::SetupError;
use crate::secret::Secret;
use crate::set::Setup;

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
        audience: &Audience,
        socket: &Path,
        limits: &Limits,
    ) -> Result<Self, SetupError> {
        let mut form = vec![
            ("grant_type", "client_credentials".into()),
            ("client_assertion_type", grant.assertion_type.clone().unwrap_or_else(|| JWT_BEARER.into())),
        ];
        form.extend(audience.name.clone().map(|name| ("audience", name)).into_iter().chain(scope(&audience.scopes)));
        let audience = grant.svid_audience.clone().unwrap_or_else(|| issuer(&grant.url).into());
        let key = digest(&(&grant.url, &form, &audience, socket, grant.longest));
        let proof = Proof::Svid { socket: socket.into(), audience };
        Ok(Self { key, url: endpoint(&grant.url, limits)?, form, proof, margin: 0, longest: grant.longest })
    }

    pub(crate) fn refreshed(refresh: &Refresh, material: Material, setup: &Setup<'_>) -> Result<Self, SetupError> {
        let Material { client_id, client_secret, refresh_token } = material;
        let url = refresh.url.as_deref().ok_or(SetupError::TokenUrl)?;
        let kind = if refresh_token.is_some() { "refresh_token" } else { "client_credentials" };
        let mut form = vec![("grant_type", kind.into()), ("client_id", client_id.expose().into())];
        form.extend(scope(&refresh.scopes));
        let secrets = [&client_secret, &refresh_token].map(|secret| secret.as_ref().map(Secret::expose));
        let key = digest(&(url, &form, secrets, refresh.before, refresh.longest));
        let proof = match refresh_token {
            // Named by the first token, so that all who were given it share its successors, and a new one starts afresh.
            Some(first) => {
                let name = escape::sha256(format!("{url}\n{}", first.expose()).as_bytes());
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
            margin: refresh.before,
            longest: refresh.longest,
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
        let ask = async |proofs: &[(&str, Option<&Secret>)]| {
            let proofs = proofs.iter().filter_map(|(name, secret)| Some((*name, (*secret)?.expose())));
            let pairs = self.form.iter().map(|(name, value)| (*name, value.as_str())).chain(proofs);
            let pairs: Vec<_> =
                pairs.map(|(name, value)| format!("{name}={}", escape::encode(value.as_bytes(), b""))).collect();
            // An SVID is for an issuer beside the workload, and is shown to no proxy.
            let direct = matches!(self.proof, Proof::Svid { .. });
            deadline.run(post(network, &self.url, &pairs.join("&"), direct, limits)).await?
        };
        let issued = match &self.proof {
            Proof::Svid { socket, audience } => {
                let svid = deadline.run(spiffe::jwt_svid(socket, audience, limits)).await??;
                ask(&[("client_assertion", Some(&svid))]).await?
            }
            Proof::Client(secret) => ask(&[("client_secret", secret.as_ref())]).await?,
            Proof::Rotating { client_secret, first, file } => {
                let saved = deadline.run(Saved::lock(file, limits)).await??;
                let is_new = |token: &Secret| stale.is_none_or(|stale| stale.expose() != token.expose());
                if let Some(shared) = saved.access(&self.key).filter(|(token, _)| is_new(token)) {
                    return Ok(shared);
                }
                let current = saved.refresh_token().unwrap_or_else(|| first.clone());
                let issued =
                    ask(&[("client_secret", client_secret.as_ref()), ("refresh_token", Some(&current))]).await?;
                let access = issued.access.as_ref().ok().map(|token| (token, self.life(issued.expires_in, limits)));
                saved.replace(issued.refresh.as_ref().unwrap_or(&current), &self.key, access).await?;
                issued
            }
        };
        let life = self.life(issued.expires_in, limits);
        Ok((issued.access?, life))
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
    escape::sha256(format!("{parts:?}").as_bytes())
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
