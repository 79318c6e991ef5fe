//! `weir proxy`: the supervisor alone, for a workload that something else confines.

use std::fs::{self, DirBuilder};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use weir_credentials::read_secret_file;
use weir_limits::Limits;
use weir_limits::credentials::SECRET_BYTES;
use weir_supervisor::Callers;

use crate::assemble::{Assembly, Options, listen};
use crate::config::{Config, state_dir};
use crate::fleet::member::Naming;
use crate::inputs::Inputs;
use crate::{Failure, note, providers};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir proxy --policy policy.yaml --listen 127.0.0.1:3128 --state-dir state &
  curl --proxy 127.0.0.1:3128 --cacert state/ca.pem https://api.github.com/zen")]
pub(crate) struct Args {
    /// The policy. With WEIR_GATEWAY set it may be left out, and serves only until the gateway has one
    #[arg(long, value_name = "FILE", required = crate::fleet::gateway_file().is_none())]
    policy: Option<PathBuf>,
    /// Serve CONNECT and absolute-form requests on this address, such as 127.0.0.1:3128
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Write ca.pem, which clients must trust, and the placeholders in env, here [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Attach a provider and open its endpoints: anthropic, aws-s3, github, openai, a profile's file, or a [[provider]]
    #[arg(long, value_name = "PROFILE")]
    provider: Vec<String>,
    /// Serve only clients that give the token in this file as their proxy password
    #[arg(long, value_name = "FILE")]
    client_token_file: Option<PathBuf>,
    /// Lend credentials to every client that reaches an address beyond loopback
    #[arg(long, conflicts_with = "client_token_file")]
    allow_any_client: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    naming: Naming,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let (policy, config, opened) =
            (self.policy.as_ref().into(), self.options.config.clone(), self.provider.clone());
        let mut inputs = Inputs { policy, config, opened, ..Inputs::default() };
        self.naming.join(None, self.state_dir.as_deref(), &mut inputs)?;
        let (config, policy) = inputs.load()?;
        let (token, placeholders) = (self.client_token(&config)?, providers::env_file(&config.credentials));
        let mut assembly = Assembly::new(&self.options, config, &policy)?;
        // Before ca.pem is replaced, which would break a proxy that already has this port.
        let socket = assembly.bind(self.listen)?;
        let ca = assembly.new_ca()?;
        assembly.around.state_dir.clone_from(&self.state_dir);
        assembly.around.resolve = Some(Box::new(|path| path.canonicalize().ok()));
        (assembly.around.is_sidecar, assembly.around.may_not_lend) = (true, self.may_not_lend());
        let ca_file = self.state_dir.map_or_else(state_dir, Ok)?.join("ca.pem");
        let env_file = ca_file.with_file_name("env");
        if !placeholders.is_empty() {
            publish(&env_file, &placeholders).map_err(Failure::to(format!("write {}", env_file.display())))?;
        }
        publish(&ca_file, &ca.certificate_pem()).map_err(Failure::to(format!("write {}", ca_file.display())))?;

        let callers =
            || Callers::on_this_host().map_err(Failure::to("identify callers (see `binaries` under [identity])"));
        assembly.run((policy, ca), callers, async |supervisor, admin| {
            let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
            let (mut terminate, mut interrupt) =
                terminate.and_then(|t| Ok((t, interrupt?))).map_err(Failure::to("catch signals"))?;
            token.into_iter().for_each(|token| supervisor.require_client_token(token));
            let listener = listen(socket)?;
            admin.inspect(|address| note(format_args!("admin on {address}")));
            let address = listener.local_addr().unwrap_or(self.listen);
            note(format_args!("listening on {address}; clients must trust {}", ca_file.display()));
            tokio::select! {
                never = supervisor.serve_proxy(listener) => never,
                _ = terminate.recv() => Ok(ExitCode::SUCCESS),
                _ = interrupt.recv() => Ok(ExitCode::SUCCESS),
            }
        })
    }

    /// Whoever reaches the proxy can use its secrets, so beyond loopback that must be limited, or meant.
    fn may_not_lend(&self) -> bool {
        !(self.listen.ip().to_canonical().is_loopback() || self.allow_any_client || self.client_token_file.is_some())
    }

    fn client_token(&self, config: &Config) -> Result<Option<String>, Failure> {
        match &self.client_token_file {
            Some(file) => read_secret_file(file, SECRET_BYTES, &Limits::new(&config.settings))
                .map(Some)
                .map_err(Failure::to(format!("read the client token {}", file.display()))),
            None if config.credentials.lends() && self.may_not_lend() => Err(Failure::new(format!(
                "anyone who reaches {} could use the credentials; listen on loopback, or pass --client-token-file \
                 or --allow-any-client",
                self.listen
            ))),
            None => Ok(None),
        }
    }
}

/// Whoever waits for the file never sees half of it.
fn publish(file: &Path, text: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(Path::new(".")))?;
    let draft = file.with_extension(format!("{}.tmp", std::process::id()));
    fs::write(&draft, text)?;
    fs::rename(&draft, file)
}
