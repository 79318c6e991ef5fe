//! `weir proxy`: the supervisor alone, for a workload that something else confines.

use std::fs::{self, DirBuilder};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};
use weir_supervisor::Callers;

use crate::assemble::{Assembly, Options, listen};
use crate::config::{Config, state_dir};
use crate::{Failure, note};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  weir proxy --policy policy.yaml --listen 127.0.0.1:3128 --state-dir state &
  curl --proxy 127.0.0.1:3128 --cacert state/ca.pem https://api.github.com/zen")]
pub(crate) struct Args {
    /// The policy
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Serve CONNECT and absolute-form requests on this address, such as 127.0.0.1:3128
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Write ca.pem, which clients must trust, here [default: $WEIR_STATE_DIR, else the XDG state directory]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let config = Config::load(self.options.config.as_deref())?;
        let mut policy = crate::policy::load(Some(&self.policy), &config.settings)?;
        policy.resolve_binaries(|path| path.canonicalize().ok());
        let mut assembly = Assembly::new(&self.options, config, &policy)?;
        // Before ca.pem is replaced, which would break a proxy that already has this port.
        let socket = assembly.bind(self.listen)?;
        let ca = assembly.new_ca()?;
        assembly.state_dir.clone_from(&self.state_dir);
        let ca_file = self.state_dir.map_or_else(state_dir, Ok)?.join("ca.pem");
        publish(&ca_file, &ca.certificate_pem()).map_err(Failure::to(format!("write {}", ca_file.display())))?;

        let callers =
            || Callers::on_this_host().map_err(Failure::to("identify callers (see `binaries` under [identity])"));
        assembly.run((policy, ca), callers, async |supervisor, admin| {
            let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
            let (mut terminate, mut interrupt) =
                terminate.and_then(|t| Ok((t, interrupt?))).map_err(Failure::to("catch signals"))?;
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
}

/// Whoever waits for the file never sees half of it.
fn publish(file: &Path, text: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(Path::new(".")))?;
    let draft = file.with_extension(format!("{}.tmp", std::process::id()));
    fs::write(&draft, text)?;
    fs::rename(&draft, file)
}
