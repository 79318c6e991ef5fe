//! `weir run`: a command in a sandbox, with a supervisor of its own.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;

use tokio::net::{TcpListener, UdpSocket};
use weir_policy::{Allow, Policy};
use weir_sandbox::{Filesystem, Home, Network, Plan, Spec};
use weir_supervisor::Callers;

use crate::assemble::{Assembly, Options};
use crate::config::{Config, state_dir};
use crate::{Failure, note, print};

/// The exit status when the fault is weir's, and not the command's.
pub(crate) const WEIR_FAILED: u8 = 125;

#[derive(clap::Args)]
#[command(after_help = "\
Exits with the command's status: 125 if weir itself fails, 126 if the command can't be run, 127 if it isn't found.

Example:
  weir run --allow api.github.com -- curl https://api.github.com/zen")]
pub(crate) struct Args {
    /// The policy. Without one, only what --allow names can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Open ports 443 and 80 of a host, or the port given, to every program and method. Deny rules still win
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<Allow>,
    /// Pass a variable in, or set one
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Let the command read a path
    #[arg(long, value_name = "PATH")]
    ro: Vec<PathBuf>,
    /// Let the command read and write a path
    #[arg(long, value_name = "PATH")]
    rw: Vec<PathBuf>,
    /// Use this directory as the home [default: one for each project, under the state directory]
    #[arg(long, value_name = "DIR")]
    home: Option<PathBuf>,
    /// Use a home that is gone when the command ends
    #[arg(long, conflicts_with = "home")]
    ephemeral: bool,
    /// Print the mounts, variables and hosts, and run nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: Options,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let config = Config::load(self.options.config.as_deref())?;
        let mut policy = crate::policy::load(self.policy.as_deref(), &config.settings)?;
        self.allow.iter().for_each(|allow| policy.allow(allow.clone()));
        let plan = Plan::new(self.spec(&config, &policy)?).map_err(Failure::new)?;
        if self.dry_run {
            let hosts: String = policy.destinations().iter().map(|host| format!("  {host}\n")).collect();
            print(io::stdout(), &format!("{plan}Hosts:\n{}", if hosts.is_empty() { "  none\n" } else { &hosts }));
            return Ok(ExitCode::SUCCESS);
        }

        let assembly = Assembly::new(&self.options, config, &policy)?;
        // The kernel makes the namespaces while we make the CA.
        let starting = plan.start(&assembly.limits).map_err(Failure::new)?;
        let ca = assembly.new_ca()?;
        let (sandbox, network) = starting.trust(&ca.certificate_pem()).map_err(Failure::new)?;
        sandbox.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
        policy.resolve_binaries(|path| sandbox.resolve(path));

        let Network { dns_udp, dns_tcp, proxy, sock_diag, proc_dir, mut capture } = network;
        let callers = || Ok(Callers::in_sandbox(sock_diag, proc_dir));
        assembly.run((policy, ca), callers, async |supervisor, _| {
            let sockets =
                || Ok((UdpSocket::from_std(dns_udp)?, TcpListener::from_std(dns_tcp)?, TcpListener::from_std(proxy)?));
            let (dns_udp, dns_tcp, proxy) = sockets().map_err(Failure::to::<io::Error>("serve the sandbox"))?;
            let captured = async || capture.accept().await.map(|captured| (captured.stream, captured.destination));
            let status = tokio::select! {
                status = sandbox.run() => status,
                never = supervisor.serve_captured(captured) => never,
                never = supervisor.serve_proxy(proxy) => never,
                never = supervisor.serve_dns(dns_udp, dns_tcp) => never,
            };
            supervisor.settle().await;
            print(io::stderr(), &supervisor.summary().to_string());
            status.map(ExitCode::from).map_err(Failure::new)
        })
    }

    fn spec(&self, config: &Config, policy: &Policy) -> Result<Spec, Failure> {
        let (user, group) = policy.run_as();
        Ok(Spec {
            command: self.command.clone(),
            env: self.env.iter().map(|setting| variable(setting)).collect(),
            read_only: self.ro.clone(),
            read_write: self.rw.clone(),
            home: if self.ephemeral { Home::Ephemeral } else { self.home.clone().map_or(Home::Project, Home::Dir) },
            filesystem: policy.filesystem().map(|listed| {
                let wanted = |path: &&PathBuf| !listed.baseline.contains(path) || path.exists();
                Filesystem {
                    read_only: listed.read_only.iter().filter(wanted).cloned().collect(),
                    read_write: listed.read_write.iter().filter(wanted).cloned().collect(),
                    include_workdir: listed.include_workdir,
                }
            }),
            user,
            group,
            state_dir: state_dir()?,
            trusted_files: config.files.iter().chain(&self.policy).chain(&self.options.audit_log).cloned().collect(),
            ports: policy.ports(),
        })
    }
}

fn variable(setting: &OsStr) -> (OsString, Option<OsString>) {
    let mut parts = setting.as_bytes().splitn(2, |byte| *byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    (parts.next().unwrap_or_default(), parts.next())
}
