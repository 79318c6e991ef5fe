//! The secrets that one request may use, and those that it has used.

pub(crate) mod substitute;

use std::sync::{Arc, Mutex};

use weir_l7::http::{Fields, Request};
use weir_l7::{Authority, PathReadings, Target};
use weir_policy::{AuthStyle, Binding, SigningRules};

use crate::credentials::Credentials;
use crate::error::CredentialError;
use crate::inject::substitute::{Place, Stop, Swap};
use crate::provider::{Credential, Granted, Provider, Value};
use crate::redact::{FrameRedactor, Redactor};
use crate::secret::{Echo, Secret};
use crate::sigv4::{self, Signer, SigningError};
use crate::token::{Order, TokenCache};
use crate::{lock, placeholder};

/// What is lent to one request, or to the WebSocket session that it opens. Clones share what has been used.
#[derive(Clone)]
pub struct CredentialScope {
    credentials: Arc<Credentials>,
    pub(crate) tokens: TokenCache,
    to: Authority,
    /// The readings of the path, where a binding judges it.
    path: Option<PathReadings<'static>>,
    /// Whether nobody on the way could read a secret.
    protected: bool,
    /// All that the origin might send back. Of two that match, the earlier is the one that was used.
    echoes: Arc<Mutex<Vec<Echo>>>,
}

impl CredentialScope {
    /// For a request to `target` at `to`. `protected` says that it has TLS, or stays on a private network.
    pub fn new(
        credentials: &Arc<Credentials>,
        tokens: &TokenCache,
        to: &Authority,
        target: &Target,
        protected: bool,
    ) -> Self {
        let (mut echoes, mut judges_path) = (Vec::new(), false);
        for provider in &credentials.providers {
            let here = || provider.bindings.iter().filter(|binding| binding.matches_authority(to));
            if here().next().is_none() {
                continue;
            }
            let places = || provider.grants.iter().flat_map(|grant| &grant.orders).map(|(place, _)| place);
            judges_path |=
                here().all(Binding::has_path) || places().any(|place| place.has_path() && place.matches_authority(to));
            for Credential { variables, value, .. } in &provider.credentials {
                let secret = match value {
                    Value::Fixed(secret) => Some(secret.clone()),
                    Value::Fetched(order) => tokens.latest(order),
                    Value::Unreadable => None,
                };
                echoes.extend(secret.map(|secret| Echo { secret, shown_as: placeholder::of(&variables[0]).into() }));
            }
            for grant in &provider.grants {
                echoes.extend(grant.orders.iter().filter_map(|(_, order)| Some(grant.echo(tokens.latest(order)?))));
            }
        }
        let read_path = || {
            let resolved = target.without_dot_segments().ok()?;
            resolved.as_ref().unwrap_or(target).readings().ok().map(PathReadings::into_owned)
        };
        let path = if judges_path { read_path() } else { None };
        let (credentials, tokens, echoes) = (Arc::clone(credentials), tokens.clone(), Arc::new(Mutex::new(echoes)));
        Self { credentials, tokens, to: to.clone(), path, protected, echoes }
    }

    /// The same loan under the credentials that a reload has brought. Secrets that it used before are still scrubbed.
    #[must_use]
    pub fn with_credentials(&self, credentials: &Arc<Credentials>) -> Self {
        Self { credentials: Arc::clone(credentials), ..self.clone() }
    }

    /// Whether a secret is bound to some path of the destination.
    pub fn is_bound(&self) -> bool {
        self.credentials.is_bound_to(&self.to)
    }

    /// The head that goes upstream, if it is not the client's: with secrets for placeholders, and granted tokens.
    /// With `signed`, the client's own signature is taken off first.
    pub async fn inject_head(&self, request: &Request, signed: bool) -> Result<Option<Request>, CredentialError> {
        if !signed && !self.credentials.applies_to(&self.to, request) {
            return Ok(None);
        }
        let mut request = request.clone();
        if signed {
            sigv4::unsign(&mut request.fields);
        }
        if self.path.is_some()
            && let Ok(Some(resolved)) = request.target.without_dot_segments()
        {
            request.target = resolved;
        }
        let grants = self.grants();
        grants.iter().for_each(|(grant, _)| request.fields.remove(grant.header().0));
        (request.target, request.fields) = self.swap(|swap| swap.head(&request)).await?;
        for (grant, order) in grants {
            self.check_protected()?;
            let (token, (name, scheme)) = (self.tokens.get(order).await?, grant.header());
            request
                .fields
                .set(name, [scheme, token.expose()].concat().as_bytes())
                .map_err(|_| CredentialError::InvalidSubstitution)?;
            self.note(grant.echo(token));
        }
        if self.is_bound() && !request.websocket {
            request.fields.set("Accept-Encoding", b"identity").map_err(|_| CredentialError::InvalidSubstitution)?;
        }
        Ok(Some(request))
    }

    /// The body that goes upstream, if it holds a placeholder.
    pub async fn inject_body(&self, fields: &Fields, inject_body: &[u8]) -> Result<Option<Vec<u8>>, CredentialError> {
        match placeholder::is_marked(inject_body) {
            true => self.swap(|swap| swap.body(fields, inject_body)).await.map(Some),
            false => Ok(None),
        }
    }

    /// The WebSocket message that goes upstream, if it holds a placeholder.
    pub async fn inject_message(&self, text: &str) -> Result<Option<Vec<u8>>, CredentialError> {
        let is_json = text.trim_start().starts_with(['{', '[']);
        match placeholder::all(text.as_bytes()).next().is_some() {
            true => self.swap(|swap| swap.text(text.as_bytes(), is_json)).await.map(Some),
            false => Ok(None),
        }
    }

    /// What will sign `request`. `None` for one with a signature in its URL, which somebody else has authorised.
    pub fn signer(&self, request: &Request, rules: SigningRules<'_>) -> Result<Option<Signer>, CredentialError> {
        if sigv4::is_presigned(&request.target) {
            return Ok(None);
        }
        let provider = self.credentials.providers.iter().find(|provider| sigv4::has_keys(provider));
        let provider = provider.ok_or(SigningError::NoKeys)?;
        self.check(provider)?;
        let keys = sigv4::Keys::of(provider).ok_or(CredentialError::UnreadableSecret)?;
        Ok(Some(Signer::new(keys, rules, request, &self.to.host)?))
    }

    /// What takes the secrets out of the reply, if it could hold any. With `stored`, a success is an object that
    /// must keep its length and its encoding.
    pub fn redactor(&self, stored: bool) -> Option<Redactor> {
        Some(self.echoes()).filter(|echoes| !echoes.is_empty()).map(|echoes| Redactor::new(echoes, stored))
    }

    /// Passes `frames` of the server's through `scrub`. They may end anywhere.
    pub fn redact_frames(&self, scrub: &mut FrameRedactor, frames: &[u8], out: &mut Vec<u8>) {
        scrub.push(&self.echoes(), frames, out);
    }

    fn echoes(&self) -> Vec<Echo> {
        lock(&self.echoes).clone()
    }

    /// Runs `work` until it has every token that it asks for, each of which is fetched once.
    async fn swap<T>(&self, work: impl Fn(&mut Swap<'_>) -> Result<T, Stop>) -> Result<T, CredentialError> {
        let mut fetched = Vec::new();
        loop {
            match work(&mut Swap::new(self, &fetched)) {
                Ok(done) => return Ok(done),
                Err(Stop::Fault(fault)) => return Err(fault),
                Err(Stop::Needs(order)) => fetched.push((self.tokens.get(&order).await?, order)),
            }
        }
    }

    /// The credential in `variable`, if it may go in `place`.
    pub(crate) fn credential(&self, variable: &str, place: Place<'_>) -> Result<&Credential, CredentialError> {
        let holds = |provider| Some((provider, Provider::credential(provider, variable)?));
        let (provider, credential) =
            self.credentials.providers.iter().find_map(holds).ok_or(CredentialError::UnknownPlaceholder)?;
        self.check(provider)?;
        match place.suits(&credential.style) {
            _ if sigv4::VARIABLES.iter().any(|name| credential.is_in(name)) => Err(CredentialError::SigningKeyOnly),
            true => Ok(credential),
            false => Err(CredentialError::Misplaced),
        }
    }

    /// Remembers what was sent. A long session keeps each credential's latest token and the one before.
    pub(crate) fn note(&self, echo: Echo) {
        let (mut echoes, mut older) = (lock(&self.echoes), 0);
        echoes.retain(|other| {
            let same = other.secret.expose() == echo.secret.expose();
            older += usize::from(!same && other.shown_as == echo.shown_as);
            !same && (older < 2 || other.shown_as != echo.shown_as)
        });
        echoes.insert(0, echo);
    }

    fn check(&self, provider: &Provider) -> Result<(), CredentialError> {
        match provider.bindings.iter().any(|binding| self.is_within(binding)) {
            true => self.check_protected(),
            false => Err(CredentialError::NotBound),
        }
    }

    fn check_protected(&self) -> Result<(), CredentialError> {
        if self.protected { Ok(()) } else { Err(CredentialError::Cleartext) }
    }

    fn is_within(&self, binding: &Binding) -> bool {
        binding.matches_authority(&self.to)
            && (!binding.has_path() || self.path.as_ref().is_some_and(|path| binding.covers_path(path)))
    }

    /// The best match for each header.
    fn grants(&self) -> Vec<(&Granted, &Arc<Order>)> {
        let bound = self.credentials.providers.iter().filter(|p| p.bindings.iter().any(|place| self.is_within(place)));
        let mut matches = Vec::new();
        for grant in bound.flat_map(|provider| &provider.grants) {
            let within = grant.orders.iter().filter(|(place, _)| self.is_within(place));
            matches.extend(
                within.map(|(place, order)| (grant.header().0.to_ascii_lowercase(), place.specificity(), grant, order)),
            );
        }
        matches.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
        let best = matches.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last);
        best.map(|&(_, _, grant, order)| (grant, order)).collect()
    }
}

impl Granted {
    /// The header's name, and what comes before the token in it.
    fn header(&self) -> (&str, &'static str) {
        match &self.style {
            AuthStyle::Header(name) => (name, ""),
            AuthStyle::Bearer(name) => (name, "Bearer "),
            _ => ("Authorization", "Bearer "),
        }
    }

    fn echo(&self, secret: Secret) -> Echo {
        Echo { secret, shown_as: placeholder::of(&self.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")).into() }
    }
}
