//! A native sandbox joined to its supervisor. `weir run` and `weir sandbox` share all of this.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use tokio::net::{TcpListener, UdpSocket};
use weir_net::Ca;
use weir_sandbox::{Filesystem, HeadStart, Network, Plan, Refusals, Sandbox, Spec};
use weir_supervisor::{Callers, Supervisor};

use super::assemble::Assembly;
use super::inputs::Loaded;
use crate::places::state_dir;
use crate::trusted::Mark;
use crate::{Failure, note};

/// What the operator file and the policy say of a sandbox. It must not be able to change them, nor `files`.
pub(crate) fn spec<'a>(
    Loaded { config, policy, .. }: &'a Loaded,
    files: impl Iterator<Item = &'a PathBuf>,
) -> Result<Spec, Failure> {
    let ((user, group), credentials, mut ports) = (policy.run_as(), &config.credentials, policy.ports());
    if credentials.has_routes() && !ports.contains(&443) {
        ports.push(443);
    }
    Ok(Spec {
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
        trusted_files: config.trusted_files().chain(files).cloned().collect(),
        secret_files: config.hidden_files().cloned().collect(),
        ports,
        ..Spec::default()
    })
}

/// For those of the `exposed` files that decide what a sandbox may do.
pub(crate) fn marks(exposed: &[PathBuf], Loaded { config, inputs, .. }: &Loaded) -> Result<Vec<Mark>, Failure> {
    let decides = |path: &&PathBuf| inputs.guarded_policy() == Some(path) || config.keeps_copy_of(path);
    exposed.iter().filter(decides).map(|path| Mark::new(path)).collect()
}

/// What a workload trusts beside the system's roots, in PEM: the supervisor's CA, and then the operator's own roots,
/// which its clients meet wherever weir does not terminate TLS.
pub(crate) fn added_roots(ca: &Ca, assembly: &Assembly) -> String {
    ca.certificate_pem() + &weir_sandbox::certificates_pem(&assembly.loaded.config.trust.extra_roots())
}

/// Starts the sandbox, and serves its connections for as long as `main` takes.
pub(crate) fn run<T>(
    (plan, early): (Plan, HeadStart),
    mut assembly: Assembly,
    main: impl AsyncFnOnce(&Supervisor, Sandbox) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let has_agent = plan.has_agent();
    // These outlive the sandbox.
    let _marks = marks(plan.exposed(), &assembly.loaded)?;
    // The kernel makes the namespaces while we make the CA.
    let starting = plan.start(early, &assembly.limits).map_err(Failure::new)?;
    let ca = assembly.new_ca()?;
    let (sandbox, network) = starting.trust(&added_roots(&ca, &assembly)).map_err(Failure::new)?;
    sandbox.warnings().iter().for_each(|warning| note(format_args!("warning: {warning}")));
    assembly.around.resolve = Some(Box::new(sandbox.resolver()));
    assembly.around.frozen = Some(sandbox.frozen().map_err(Failure::new)?);

    let Network { dns_udp, dns_tcp, proxy, sock_diag, proc_dir, mut capture, refusals } = network;
    let own_listeners = assembly.around.own_listeners.clone();
    let callers = Callers::in_sandbox(sock_diag, proc_dir);
    let callers = || Ok(if has_agent { callers.under_agent() } else { callers });
    let outcome = assembly.run(ca, callers, async |supervisor, _| {
        let sockets =
            || Ok((UdpSocket::from_std(dns_udp)?, TcpListener::from_std(dns_tcp)?, TcpListener::from_std(proxy)?));
        let (dns_udp, dns_tcp, proxy) = sockets().map_err(Failure::to::<io::Error>("serve the sandbox"))?;
        let captured = async || capture.accept().await.map(|captured| (captured.stream, captured.destination));
        tokio::select! {
            outcome = main(supervisor, sandbox) => outcome,
            never = supervisor.serve_captured(captured) => never,
            never = supervisor.serve_proxy(proxy) => never,
            never = supervisor.serve_dns(dns_udp, dns_tcp) => never,
        }
    });
    if !has_agent {
        suggest_host_ports(&refusals, &own_listeners);
    }
    outcome
}

/// Tells the user about each service of the host that the command looked for on the sandbox's own loopback.
fn suggest_host_ports(refusals: &Refusals, own_listeners: &[SocketAddr]) {
    for port in refusals.ports_open_on_host() {
        if own_listeners.iter().all(|own| own.port() != port) {
            note(format_args!(
                "a connection to localhost:{port} was refused, since the sandbox has a localhost of its own; to reach \
                 this machine's, add --allow-host-port {port}"
            ));
        }
    }
}
