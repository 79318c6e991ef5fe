//! Builds credentials for a test. A [`TestSetup`] describes the configuration, and loading it gives
//! a [`TestHarness`].

use std::sync::Arc;

use serde::Deserialize;
use tempfile::TempDir;
use weir_l7::Authority;
use weir_l7::http::{HeadScanner, Request, RequestHead};
use weir_limits::{BufferPool, Layer, Limits, Settings};
use weir_net::{Network, NetworkConfig};
use weir_policy::Policy;

use super::mock_issuer::MockIssuer;
use crate::{
    CommandOutputs, CredentialError, CredentialInputs, CredentialReload, CredentialScope,
    Credentials, InferenceConfig, ProviderConfig, TokenCache,
};

/// The placeholder for the variable `KEY`.
pub(super) const PLACEHOLDER: &str = "openshell:resolve:env:v1_KEY";
/// The default value of `KEY`. Its punctuation differs in each encoding.
pub(super) const SECRET: &str = "s3cr3t+/canary=";
/// An endpoint that allows every request to a.test.
pub(super) const REST_ENDPOINT: &str =
    "{ host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full }";
/// The start of an operator file with the provider `p`, whose profile is `p.yaml`.
pub(super) const PROVIDER_TABLE: &str = "[[provider]]\nname = 'p'\nprofile = 'p.yaml'\n";

// These are the values of `inject_head`'s parameter `will_be_signed`.
pub(super) const TO_BE_SIGNED: bool = true;
pub(super) const NOT_SIGNED: bool = false;
// These are the values of the parameter `is_protected`, which says that the upstream connection has
// TLS or is private.
pub(super) const PROTECTED: bool = true;
pub(super) const CLEARTEXT: bool = false;

type LoadResult = Result<TestHarness, Box<dyn std::error::Error>>;

/// The parts of an operator file that this crate reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct OperatorFile {
    provider: Vec<ProviderConfig>,
    inference: InferenceConfig,
}

/// The configuration that a supervisor is started with.
pub(super) struct TestSetup {
    /// The operator file.
    pub(super) config: String,
    /// The profile `p.yaml`, without its id and display name.
    pub(super) profile: String,
    /// The endpoints of the policy's one entry, `mine`.
    pub(super) endpoints: &'static str,
    /// The values of `--provider`.
    pub(super) provider_args: Vec<String>,
    /// The environment.
    pub(super) variables: Vec<(&'static str, String)>,
    /// The ids and values of the limits to override.
    pub(super) limits: Vec<(&'static str, &'static str)>,
    /// The operator file's directory, which is also the state directory.
    pub(super) directory: TempDir,
    /// The server that every connection reaches.
    pub(super) issuer: MockIssuer,
}

/// Loaded credentials, with the policy and the token cache that go with them.
pub(super) struct TestHarness {
    pub(super) credentials: Arc<Credentials>,
    pub(super) policy: Policy,
    pub(super) tokens: TokenCache,
}

/// The default has one provider with one credential, which is in `KEY` and is bound to a.test.
impl Default for TestSetup {
    fn default() -> Self {
        Self::with_credential("")
    }
}

impl TestSetup {
    /// Returns the default setup, with these YAML keys added to its credential.
    pub(super) fn with_credential(keys: &str) -> Self {
        Self {
            config: PROVIDER_TABLE.into(),
            profile: format!(
                "credentials: [{{ name: key, env_vars: [KEY], {keys} }}]\nendpoints: [{REST_ENDPOINT}]"
            ),
            endpoints: "",
            provider_args: Vec::new(),
            variables: vec![("KEY", SECRET.into())],
            limits: Vec::new(),
            directory: TempDir::new().unwrap(),
            issuer: MockIssuer::default(),
        }
    }

    /// Loads as a supervisor does at start-up.
    pub(super) async fn load(&self) -> TestHarness {
        self.try_load(None).await.unwrap()
    }

    /// Loads as a running supervisor does, before any command has run.
    pub(super) async fn reload(&self) -> TestHarness {
        let reload = CredentialReload {
            current: &Credentials::default(),
            command_outputs: &CommandOutputs::default(),
            reuse_profiles_of: None,
            check_file: &|_| Ok(()),
        };
        self.try_load(Some(&reload)).await.unwrap()
    }

    /// Asserts that loading fails with a message that contains `cause` and does not contain the
    /// secret.
    pub(super) async fn assert_load_fails(&self, cause: &str) {
        let Err(error) = self.try_load(None).await else {
            panic!("it loaded; expected: {cause}")
        };
        let message = error.to_string();
        assert!(
            message.contains(cause) && !message.contains(SECRET),
            "{message}\nexpected: {cause}"
        );
    }

    /// Loads as at start-up, or as a running supervisor does if there is a `reload`.
    async fn try_load(&self, reload: Option<&CredentialReload<'_>>) -> LoadResult {
        let directory = self.directory.path();
        std::fs::write(
            directory.join("p.yaml"),
            format!("id: p\ndisplay_name: P\n{}", self.profile),
        )
        .unwrap();
        // The error's full form quotes the file, so the daemon shows only its message.
        let config: OperatorFile =
            toml::from_str(&self.config).map_err(|error| error.message().to_owned())?;

        let mut settings = Settings::default();
        for (id, value) in &self.limits {
            settings.set(Layer::Operator, id, value).unwrap();
        }
        let limits = Limits::new(&settings);
        let entry = format!(
            "{{ binaries: [{{ path: '/**' }}], endpoints: [{}] }}",
            self.endpoints
        );
        let policy_text = format!("version: 1\nnetwork_policies:\n  mine: {entry}");
        let mut policy = Policy::parse("f", policy_text.as_bytes(), &settings).unwrap();

        let variables = &self.variables;
        let inputs = CredentialInputs {
            providers: &config.provider,
            provider_args: &self.provider_args,
            inference: &config.inference,
            directory,
            state_dir: Some(directory),
            environment: &|wanted| {
                variables
                    .iter()
                    .find(|(name, _)| *name == wanted)
                    .map(|(_, value)| value.into())
            },
            limits: &limits,
        };
        let credentials = match reload {
            Some(reload) => Credentials::reload(&inputs, &mut policy, reload)?,
            None => Credentials::load(&inputs, &mut policy).await?,
        };

        let buffers = BufferPool::new(&limits);
        let network = Network::with_transport(
            self.issuer.clone(),
            self.issuer.clone(),
            NetworkConfig::default(),
            &buffers,
        );
        Ok(TestHarness {
            credentials: Arc::new(credentials),
            policy,
            tokens: TokenCache::new(Arc::new(network), &limits),
        })
    }
}

impl TestHarness {
    /// Returns the scope of `request`, sent to `host` over TLS.
    pub(super) fn scope(&self, host: &str, request: &Request) -> CredentialScope {
        CredentialScope::new(
            &self.credentials,
            &self.tokens,
            &authority(host),
            &request.target,
            PROTECTED,
        )
    }

    /// Injects secrets into a GET to a.test. Returns the target and the headers that go upstream on
    /// one line, such as `/path A: value`, leaving out Host and Accept-Encoding.
    pub(super) async fn inject(
        &self,
        target: &str,
        fields: &str,
    ) -> Result<String, CredentialError> {
        let request = get(target, fields);
        let sent = self
            .scope("a.test", &request)
            .inject_head(&request, NOT_SIGNED)
            .await?
            .unwrap();
        assert_eq!(sent.fields.get("accept-encoding"), Some(&b"identity"[..]));

        let mut line = sent.target.as_str().to_owned();
        for (name, value) in sent
            .fields
            .iter()
            .filter(|(name, _)| !["Host", "Accept-Encoding"].contains(name))
        {
            line += &format!(" {name}: {}", String::from_utf8_lossy(value));
        }
        Ok(line)
    }
}

/// Parses `host`, with the port 443 unless it has another.
pub(super) fn authority(host: &str) -> Authority {
    Authority::parse(host, Some(443)).unwrap()
}

/// Returns a GET to a.test. `fields` has one header on each line.
pub(super) fn get(target: &str, fields: &str) -> Request {
    parse_request(&format!("GET {target} HTTP/1.1\nHost: a.test\n{fields}"))
}

/// Parses a request's head, whose lines end in a bare newline.
pub(super) fn parse_request(head: &str) -> Request {
    let head = format!("{}\r\n\r\n", head.trim_end().replace('\n', "\r\n"));
    match RequestHead::parse(
        &mut HeadScanner::default(),
        head.as_bytes(),
        &Limits::default(),
    ) {
        Ok(Some((RequestHead::Request(request), _length))) => request,
        _ => panic!("not a request: {head}"),
    }
}
