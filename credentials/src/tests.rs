//! Providers from an operator file's text, with a network that ends in the test.

mod injection;
mod loading;
mod profiles;
mod redaction;
mod signing;
mod tokens;

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use weir_l7::Authority;
use weir_l7::http::{HeadScanner, Request, RequestHead};
use weir_limits::{BufferPool, Layer, Limits, Settings};
use weir_net::{BoxedFuture, BufferedStream, Dialer, Network, NetworkConfig};
use weir_policy::Policy;

use crate::{
    CredentialError, CredentialInputs, CredentialReload, CredentialScope, Credentials, InferenceConfig, ProviderConfig,
    TokenCache,
};

const KEY: &str = "openshell:resolve:env:v1_KEY";
const SECRET: &str = "s3cr3t+/canary=";
const REST: &str = "{ host: a.test, port: 443, protocol: rest, enforcement: enforce, access: full }";
const PROVIDER: &str = "[[provider]]\nname = 'p'\nprofile = 'p.yaml'\n";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    provider: Vec<ProviderConfig>,
    inference: InferenceConfig,
}

/// What a supervisor is started with.
struct Start {
    config: String,
    /// `p.yaml`, after its name.
    profile: String,
    endpoints: &'static str,
    opened: Vec<String>,
    variables: Vec<(&'static str, String)>,
    figures: Vec<(&'static str, &'static str)>,
    directory: TempDir,
    issuer: Issuer,
}

/// A token endpoint that gives each connection the next of its replies after a second, or else never answers.
#[derive(Clone, Default)]
struct Issuer {
    replies: Arc<Mutex<VecDeque<String>>>,
    forms: Arc<Mutex<Vec<String>>>,
    /// The `Authorization` of each request.
    logins: Arc<Mutex<Vec<Option<String>>>>,
}

struct Rig {
    credentials: Arc<Credentials>,
    policy: Policy,
    tokens: TokenCache,
}

impl Start {
    /// One provider with this one credential, bound to a.test.
    fn with(credential: &str) -> Self {
        Self {
            config: PROVIDER.into(),
            profile: format!("credentials: [{{ name: key, env_vars: [KEY], {credential} }}]\nendpoints: [{REST}]"),
            endpoints: "",
            opened: Vec::new(),
            variables: vec![("KEY", SECRET.into())],
            figures: Vec::new(),
            directory: TempDir::new().unwrap(),
            issuer: Issuer::default(),
        }
    }

    async fn try_load(&self) -> Result<Rig, String> {
        self.try_load_as(None).await
    }

    /// Loads as a running supervisor does, with no command's output.
    async fn reload(&self) -> Rig {
        let reload = CredentialReload {
            current: &Default::default(),
            command_outputs: &Default::default(),
            reuse_profiles_of: None,
            check_file: &|_| Ok(()),
        };
        self.try_load_as(Some(&reload)).await.unwrap()
    }

    async fn try_load_as(&self, reload: Option<&CredentialReload<'_>>) -> Result<Rig, String> {
        let directory: &Path = self.directory.path();
        std::fs::write(directory.join("p.yaml"), format!("id: p\ndisplay_name: P\n{}", self.profile)).unwrap();
        let config: Config = toml::from_str(&self.config).map_err(|error| error.message().to_owned())?;
        let mut settings = Settings::default();
        self.figures.iter().for_each(|(id, figure)| settings.set(Layer::Operator, id, figure).unwrap());
        let entry = format!("{{ binaries: [{{ path: '/**' }}], endpoints: [{}] }}", self.endpoints);
        let policy = format!("version: 1\nnetwork_policies:\n  mine: {entry}");
        let (mut policy, limits) = (Policy::parse("f", policy.as_bytes(), &settings).unwrap(), Limits::new(&settings));
        let variables = &self.variables;
        let setup = CredentialInputs {
            providers: &config.provider,
            provider_args: &self.opened,
            inference: &config.inference,
            directory,
            state_dir: Some(directory),
            environment: &|name| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.into()),
            limits: &limits,
        };
        let credentials = match reload {
            Some(reload) => Credentials::reload(&setup, &mut policy, reload),
            None => Credentials::load(&setup, &mut policy).await,
        };
        let credentials = credentials.map_err(|error| error.to_string())?;
        let (issuer, buffers) = (self.issuer.clone(), BufferPool::new(&limits));
        let network = Network::with_transport(issuer.clone(), issuer, NetworkConfig::default(), &buffers);
        Ok(Rig { credentials: Arc::new(credentials), policy, tokens: TokenCache::new(Arc::new(network), &limits) })
    }

    async fn load(&self) -> Rig {
        self.try_load().await.unwrap()
    }

    async fn assert_refused(&self, cause: &str) {
        let error = self.try_load().await.err().unwrap_or_else(|| panic!("loaded, in place of: {cause}"));
        assert!(error.contains(cause) && !error.contains(SECRET), "{error}\nin place of: {cause}");
    }
}

impl Rig {
    fn loan(&self, host: &str, request: &Request) -> CredentialScope {
        let to = Authority::parse(host, Some(443)).unwrap();
        CredentialScope::new(&self.credentials, &self.tokens, &to, &request.target, true)
    }

    /// The target and the fields that a.test is sent, but for Host and Accept-Encoding.
    async fn sent(&self, target: &str, fields: &str) -> Result<String, CredentialError> {
        let request = get(target, fields);
        let sent = self.loan("a.test", &request).inject_head(&request, false).await?.unwrap();
        assert_eq!(sent.fields.get("accept-encoding"), Some(&b"identity"[..]));
        let fields = sent.fields.iter().filter(|(name, _)| !["Host", "Accept-Encoding"].contains(name));
        let fields = fields.map(|(name, value)| format!(" {name}: {}", String::from_utf8_lossy(value)));
        Ok(format!("{}{}", sent.target.as_str(), fields.collect::<String>()))
    }
}

fn get(target: &str, fields: &str) -> Request {
    parse(&format!("GET {target} HTTP/1.1\nHost: a.test\n{fields}"))
}

fn parse(head: &str) -> Request {
    let head = format!("{}\r\n\r\n", head.trim_end().replace('\n', "\r\n"));
    match RequestHead::parse(&mut HeadScanner::default(), head.as_bytes(), &Limits::default()).unwrap().unwrap().0 {
        RequestHead::Request(request) => request,
        RequestHead::Connect(_) => panic!("not a request"),
    }
}

impl weir_net::DnsLookup for Issuer {
    fn lookup<'a>(&'a self, _: &'a weir_l7::Host) -> BoxedFuture<'a, Option<weir_net::ResolvedAddresses>> {
        Box::pin(async { None })
    }
}

impl Dialer for Issuer {
    fn dial<'a>(&'a self, _: SocketAddr, buffers: &'a BufferPool) -> BoxedFuture<'a, io::Result<BufferedStream>> {
        let ((near, mut far), issuer) = (duplex(1 << 20), self.clone());
        tokio::spawn(async move {
            let mut request = vec![0; 4096];
            let length = far.read(&mut request).await.unwrap();
            let request = String::from_utf8_lossy(&request[..length]);
            issuer.forms.lock().unwrap().push(request.split_once("\r\n\r\n").unwrap().1.into());
            let login = request.lines().find_map(|line| line.strip_prefix("Authorization: "));
            issuer.logins.lock().unwrap().push(login.map(str::to_owned));
            tokio::time::sleep(Duration::from_secs(1)).await;
            let reply = issuer.replies.lock().unwrap().pop_front();
            match reply {
                Some(reply) => far.write_all(reply.as_bytes()).await.unwrap(),
                None => drop(far.read(&mut [0]).await),
            }
        });
        Box::pin(async { Ok(BufferedStream::new(near, buffers)) })
    }
}
