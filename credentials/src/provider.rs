//! Providers. A provider is a profile, which describes a service's endpoints and credentials,
//! together with the secrets for those credentials.
//!
//! This file has the types of a loaded provider. [`selection`] chooses the providers and finds
//! their [`profiles`], and [`load`] then reads their secrets.

pub(crate) mod aws_keys;
mod base_url;
pub(crate) mod load;
pub(crate) mod profiles;
pub(crate) mod selection;

use std::sync::Arc;

use weir_l7::Authority;
use weir_policy::{AuthStyle, Binding};

use crate::placeholder;
use crate::secret::Secret;
use crate::token::request::TokenRequest;

/// A provider whose secrets have been read.
pub(crate) struct Provider {
    pub(crate) name: String,
    /// The hosts, ports and paths that its secrets may be sent to.
    pub(crate) bindings: Vec<Binding>,
    pub(crate) credentials: Vec<Credential>,
    pub(crate) grants: Vec<GrantCredential>,
    /// The variables that the profile sets in the sandbox, other than placeholders.
    pub(crate) environment: Vec<(String, String)>,
}

/// A credential that is injected where the client puts its placeholder, the text that the sandbox
/// has instead of the secret.
pub(crate) struct Credential {
    /// The variables that carry its placeholders in the sandbox. There is at least one.
    pub(crate) variables: Vec<String>,
    /// The part of a request that the secret belongs in.
    pub(crate) auth_style: AuthStyle,
    pub(crate) value: CredentialValue,
}

/// The secret behind a [`Credential`].
pub(crate) enum CredentialValue {
    /// The secret was read from its source at load time.
    Static(Secret),
    /// The secret is an access token, which is fetched when a request needs it.
    Token(Arc<TokenRequest>),
    /// The source could not be read, so every request that needs the secret is rejected.
    Unreadable,
}

/// A credential with a `token_grant`. It has no placeholder: its token is added to every request to
/// its endpoints.
pub(crate) struct GrantCredential {
    pub(crate) name: String,
    pub(crate) auth_style: AuthStyle,
    /// The token to use for each set of endpoints. Of two that are equally specific, the later one
    /// wins.
    pub(crate) audiences: Vec<GrantAudience>,
}

/// The token that a [`GrantCredential`] uses for one set of endpoints.
pub(crate) struct GrantAudience {
    pub(crate) binding: Binding,
    pub(crate) token_request: Arc<TokenRequest>,
}

impl Provider {
    /// Returns the names and values of the variables that this provider sets in the sandbox.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let names = self
            .credentials
            .iter()
            .flat_map(|credential| &credential.variables);
        let placeholders = names.map(|name| (name.clone(), placeholder::for_variable(name)));
        placeholders.chain(self.environment.iter().cloned())
    }

    /// Returns the bindings that match the host and port of `destination`, whatever their paths.
    pub(crate) fn bindings_for(&self, destination: &Authority) -> impl Iterator<Item = &Binding> {
        self.bindings
            .iter()
            .filter(|binding| binding.matches_authority(destination))
    }

    /// Returns the credential whose placeholder is in `variable`.
    pub(crate) fn credential(&self, variable: &str) -> Option<&Credential> {
        self.credentials
            .iter()
            .find(|credential| credential.has_variable(variable))
    }

    /// Returns the static secret for `variable`, or `None` if it is absent, unreadable or a token.
    pub(crate) fn static_secret(&self, variable: &str) -> Option<&Secret> {
        match &self.credential(variable)?.value {
            CredentialValue::Static(secret) => Some(secret),
            CredentialValue::Token(_) | CredentialValue::Unreadable => None,
        }
    }

    /// Returns every static secret.
    pub(crate) fn static_secrets(&self) -> impl Iterator<Item = &Secret> {
        self.credentials
            .iter()
            .filter_map(|credential| self.static_secret(&credential.variables[0]))
    }

    /// Returns every secret that the operator supplied: the static ones, and those that tokens are
    /// requested with.
    pub(crate) fn configured_secrets(&self) -> impl Iterator<Item = &Secret> {
        let token_requests =
            self.credentials
                .iter()
                .filter_map(|credential| match &credential.value {
                    CredentialValue::Token(request) => Some(request),
                    CredentialValue::Static(_) | CredentialValue::Unreadable => None,
                });
        self.static_secrets()
            .chain(token_requests.flat_map(|request| request.secrets()))
    }
}

impl Credential {
    /// Returns whether `variable` carries one of this credential's placeholders.
    pub(crate) fn has_variable(&self, variable: &str) -> bool {
        self.variables.iter().any(|name| name == variable)
    }
}

impl GrantCredential {
    /// Returns the name of the header that carries the token.
    pub(crate) fn header_name(&self) -> &str {
        match &self.auth_style {
            AuthStyle::Header(name) | AuthStyle::Bearer(name) => name,
            _ => "Authorization",
        }
    }

    /// Returns the value of that header for `token`.
    pub(crate) fn header_value(&self, token: &Secret) -> String {
        let scheme = if matches!(self.auth_style, AuthStyle::Header(_)) {
            ""
        } else {
            "Bearer "
        };
        [scheme, token.expose()].concat()
    }

    /// Returns a name in the form of a variable, for the placeholder that replaces the token in a
    /// response.
    pub(crate) fn variable_name(&self) -> String {
        self.name
            .replace(|character: char| !character.is_ascii_alphanumeric(), "_")
    }
}

/// Formats a warning about the provider called `provider`, ready to print.
pub(crate) fn format_warning(provider: &str, warning: &str) -> String {
    format!("weir: warning: provider `{provider}`: {warning}")
}
