//! A profile describes a service such as GitHub: its credentials, and the endpoints to which they
//! may be sent.
//!
//! The operator attaches a provider by naming a profile and supplying its secrets. `load::profile`
//! parses the file.

use weir_l7::Url;

use super::binding::Binding;
use crate::matcher::endpoint::PathScope;
use crate::matcher::glob::{Dialect, Glob, METACHARACTERS};
use crate::syntax::diagnostic::Diagnostic;

/// A validated provider profile.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Identifies the profile, in lower-case words joined by `-`.
    pub id: String,
    /// Describes the credentials that the service uses.
    pub credentials: Vec<CredentialSpec>,
    /// Lists where the secrets may be sent. It is empty if the profile leaves that to the policy.
    pub bindings: Vec<Binding>,
    /// Lists the names and values of variables that are set in the sandbox as they are.
    pub environment: Vec<(String, String)>,
    /// Holds `base_url_vars`, the variables in which a user may name another server for the
    /// service.
    pub base_url_variables: Vec<String>,
    /// Describes the coding agent that the profile sets up, if any.
    pub agent: Option<AgentSpec>,
    /// Lists what loaded, but probably does not do what its author meant.
    pub warnings: Vec<Diagnostic>,
    pub(crate) file_name: String,
    /// Holds the file's text, from which the endpoints are compiled again for each policy that they
    /// are added to.
    pub(crate) text: String,
    /// Is set once a base URL has replaced the profile's endpoints.
    pub(crate) base_url: Option<Binding>,
}

/// The `agent` section of a profile.
#[derive(Clone, Debug)]
pub struct AgentSpec {
    /// Gives the name of the command that starts the agent.
    pub command: String,
    /// Lists the path and the text of each file to create in the sandbox. A path starts with `~/`
    /// or `/etc/`.
    pub files: Vec<(String, String)>,
    /// Holds a message that the user is shown on the first run.
    pub notice: Option<String>,
    /// Lists what the agent tries to reach but works without. Each item is a host, optionally
    /// followed by a path prefix.
    pub expected_denials: Vec<String>,
}

/// One item of a profile's `credentials`.
#[derive(Clone, Debug)]
pub struct CredentialSpec {
    /// Names the credential within the profile.
    pub name: String,
    /// Lists the environment variables that hold its placeholder in the sandbox.
    pub variables: Vec<String>,
    /// Says whether a provider must have this credential.
    pub required: bool,
    /// Says whether weir looks for the secret in its own environment.
    pub discoverable: bool,
    /// Says where in a request the credential belongs.
    pub auth_style: AuthStyle,
    /// Says how the credential is renewed, if it expires.
    pub refresh: Option<RefreshSpec>,
    /// Says how a token is obtained for each request, in which case there is no placeholder.
    pub token_grant: Option<TokenGrant>,
}

/// Says where in a request a credential belongs. It combines `auth_style` with the key that goes
/// with each style.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AuthStyle {
    /// The profile does not restrict the position.
    Anywhere,
    /// The credential is sent with HTTP Basic authentication.
    Basic,
    /// The credential follows `Bearer` in this header.
    Bearer(String),
    /// The credential is the value of this header.
    Header(String),
    /// The credential is the value of this query parameter.
    Query(String),
    /// The credential is in the path, after this prefix.
    Path(String),
}

/// The `refresh` section of a credential whose strategy is not `static`.
#[derive(Clone, Debug)]
pub struct RefreshSpec {
    /// Names the strategy, in lower case with `_`.
    pub strategy: &'static str,
    /// Gives the URL that issues tokens.
    pub token_url: Option<String>,
    /// Lists the OAuth scopes to ask for.
    pub scopes: Vec<String>,
    /// Says how long before its expiry a token is renewed. It is zero if the key is omitted.
    pub refresh_before_seconds: u64,
    /// Caps the lifetime of a token. Zero, the default, sets no cap of its own.
    pub max_lifetime_seconds: u64,
    /// Names the inputs to a refresh, such as `client_secret`, that the profile's `material` list
    /// marks as required.
    pub required_material: Vec<String>,
}

/// The `token_grant` section of a credential, which exchanges a SPIFFE identity for OAuth tokens.
#[derive(Clone, Debug)]
pub struct TokenGrant {
    /// Gives the URL that issues tokens.
    pub token_endpoint: String,
    /// Holds `jwt_svid_audience`, the audience of the SPIFFE token that is presented there.
    pub svid_audience: Option<String>,
    /// Gives the OAuth `client_assertion_type` to send. `None` means RFC 7523's default.
    pub assertion_type: Option<String>,
    /// Caps how long a token is cached. Zero, the default, sets no cap of its own.
    pub cache_ttl_seconds: u64,
    /// Has an item for each endpoint, followed by one for each override on each endpoint.
    pub audiences: Vec<TokenAudience>,
}

/// Gives the audience and the scopes of the token for a set of requests.
#[derive(Clone, Debug)]
pub struct TokenAudience {
    /// Selects the requests.
    pub binding: Binding,
    /// Holds the `audience` to ask for.
    pub name: Option<String>,
    /// Lists the OAuth scopes to ask for.
    pub scopes: Vec<String>,
}

impl Profile {
    /// Replaces the profile's endpoints with a base URL, unless that URL's host and port are
    /// already among them.
    ///
    /// The rules of the first endpoint then apply at and below the URL, and nothing else is opened
    /// or bound. This returns `None` if the URL has a query, or a path that would be read as a
    /// pattern.
    pub fn apply_base_url(&mut self, url: &Url) -> Option<()> {
        let root = url.target.path().trim_end_matches('/');
        if url.target.query().is_some() || root.contains(METACHARACTERS) {
            return None;
        }
        if self
            .bindings
            .iter()
            .any(|binding| binding.matches_authority(&url.authority))
        {
            return Some(());
        }

        // The agent may still try the original hosts, and works without them.
        if let Some(agent) = &mut self.agent {
            let hosts = self
                .bindings
                .iter()
                .filter_map(|binding| binding.host.exact());
            agent
                .expected_denials
                .extend(hosts.map(ToString::to_string));
        }

        // The path is kept because one gateway may serve many customers, and tell them apart by it.
        let scope = if root.is_empty() {
            None
        } else {
            Some(Box::new(subtree_scope(root)))
        };
        let binding = Binding {
            host: url.authority.host.clone().into(),
            ports: vec![url.authority.port],
            scope,
        };
        self.bindings = vec![binding.clone()];
        self.base_url = Some(binding);
        Some(())
    }
}

/// Returns the scope that covers the literal path `root` and everything below it.
///
/// A scope has three globs: `selector` picks the endpoint, `narrow` limits its allow rules, and
/// `wide` extends its deny rules.
fn subtree_scope(root: &str) -> PathScope {
    let text = format!("{root}/**");
    // Compiling cannot fail, because the caller has rejected metacharacters in `root`.
    let compile = |dialect| Glob::new(&text, dialect).unwrap_or_else(|_| Glob::subtree(root));
    PathScope {
        selector: Glob::subtree(root),
        narrow: compile(Dialect::Narrow(b'/')),
        wide: compile(Dialect::Wide(b'/')),
        text: text.into(),
    }
}
