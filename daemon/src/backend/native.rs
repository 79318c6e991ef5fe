//! A native sandbox joined to its supervisor. `weir run` and `weir sandbox` share all of this.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::net::{TcpListener, UdpSocket};
use weir_native::{
    FilesystemPolicy, NativeSandbox, PlanOptions, PrespawnedInit, RefusedPorts, SandboxPlan, SandboxSockets,
};
use weir_net::CertificateAuthority;
use weir_supervisor::{CallerSource, Supervisor};

use crate::config::inputs::LoadedConfig;
use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::paths::state_dir;
use crate::report::Reporter;
use crate::trusted::RunMarker;

/// What the operator file and the policy say of a sandbox. It must not be able to change them, nor `files`.
pub fn spec<'a>(
    LoadedConfig { config, policy, .. }: &'a LoadedConfig,
    files: impl Iterator<Item = &'a PathBuf>,
) -> Result<PlanOptions, DaemonError> {
    let ((user, group), credentials, mut ports) = (policy.run_as(), &config.credentials, policy.ports());
    if credentials.has_inference_routes() && !ports.contains(&443) {
        ports.push(443);
    }
    Ok(PlanOptions {
        filesystem: policy.filesystem().map(|listed| {
            let wanted = |path: &&PathBuf| !listed.baseline.contains(path) || path.exists();
            FilesystemPolicy {
                read_only: listed.read_only.iter().filter(wanted).cloned().collect(),
                read_write: listed.read_write.iter().filter(wanted).cloned().collect(),
                include_workdir: listed.include_workdir,
            }
        }),
        user,
        group,
        state_dir: state_dir()?,
        trusted_files: config.trusted_files().chain(files).cloned().collect(),
        secret_files: config.hidden_files().cloned().collect(),
        ports,
        ..PlanOptions::default()
    })
}

/// For those of the `exposed` files that decide what a sandbox may do.
pub fn marks(
    exposed: &[PathBuf],
    LoadedConfig { config, inputs, .. }: &LoadedConfig,
) -> Result<Vec<RunMarker>, DaemonError> {
    let decides = |path: &&PathBuf| inputs.protected_policy_file() == Some(path) || config.keeps_copy_of(path);
    exposed.iter().filter(decides).map(|path| RunMarker::new(path, inputs.reporter())).collect()
}

/// What a workload trusts beside the system's roots, in PEM: the supervisor's CA, and then the operator's own roots,
/// which its clients meet wherever weir does not terminate TLS.
pub fn added_roots(ca: &CertificateAuthority, assembly: &Daemon) -> String {
    ca.certificate_pem() + &weir_native::certificates_pem(&assembly.loaded.config.trust.extra_roots())
}

/// Starts the sandbox, and serves its connections for as long as `main` takes.
pub fn run<T, E: From<DaemonError>>(
    (plan, early): (SandboxPlan, PrespawnedInit),
    mut assembly: Daemon,
    main: impl AsyncFnOnce(&Supervisor, NativeSandbox) -> Result<T, E>,
) -> Result<T, E> {
    let has_agent = plan.has_agent();
    let reporter = assembly.reporter().clone();
    // These outlive the sandbox.
    let _marks = marks(plan.exposed_files(), &assembly.loaded)?;
    // The kernel makes the namespaces while we make the CA.
    let starting = plan.start(early, &assembly.limits).map_err(DaemonError::other)?;
    let ca = assembly.new_ca()?;
    let (sandbox, network) = starting.finish_setup(&added_roots(&ca, &assembly)).map_err(DaemonError::other)?;
    sandbox.warnings().iter().for_each(|warning| reporter.note(format_args!("warning: {warning}")));
    assembly.context.resolve_path = Some(Box::new(sandbox.resolver()));
    assembly.context.read_only_files = Some(sandbox.read_only_files().map_err(DaemonError::other)?);

    let SandboxSockets { dns_udp, dns_tcp, proxy, sock_diag, proc_dir, mut capture, refused_ports: refusals } = network;
    let own_listeners = assembly.context.own_listeners.clone();
    let callers = CallerSource::in_sandbox(sock_diag, proc_dir);
    let callers = || Ok(if has_agent { callers.under_agent() } else { callers });
    let outcome = assembly.run(ca, callers, async |supervisor, _| {
        let sockets =
            || Ok((UdpSocket::from_std(dns_udp)?, TcpListener::from_std(dns_tcp)?, TcpListener::from_std(proxy)?));
        let (dns_udp, dns_tcp, proxy) = sockets().map_err(DaemonError::cannot::<io::Error>("serve the sandbox"))?;
        let captured = async || capture.accept().await.map(|captured| (captured.stream, captured.destination));
        tokio::select! {
            outcome = main(supervisor, sandbox) => outcome,
            never = supervisor.serve_captured(captured) => never,
            never = supervisor.serve_proxy(proxy) => never,
            never = supervisor.serve_dns(dns_udp, dns_tcp) => never,
        }
    });
    if !has_agent {
        suggest_host_ports(&refusals, &own_listeners, &reporter);
    }
    outcome
}

/// Tells the user about each service of the host that the command looked for on the sandbox's own loopback.
fn suggest_host_ports(refusals: &RefusedPorts, own_listeners: &[SocketAddr], reporter: &Reporter) {
    for port in refusals.open_on_host() {
        if own_listeners.iter().all(|own| own.port() != port) {
            reporter.note(format_args!(
                "a connection to localhost:{port} was refused, since the sandbox has a localhost of its own; to reach \
                 this machine's, add --allow-host-port {port}"
            ));
        }
    }
}
