//! Runs a long-lived sandbox in a VM: boots or restores its guest, serves its control socket, and
//! suspends it to a snapshot.

use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use weir_backend::{ClaimedSandbox, SandboxInstance, Suspension, async_trait};
use weir_limits::Limits;
use weir_net::CertificateAuthority;
use weir_supervisor::{CallerSource, Supervisor};
use weir_vm::{ChannelStream, GuestAccount, ImageStore, Vm, VmOptions, VmStart, VmStorage};

use super::network::{GuestNetwork, connect_to_guest, path_resolver};
use crate::backend::interface::{PlannedSandbox, ReadySandbox, StartedSandbox};
use crate::backend::published::PublishedPorts;
use crate::backend::roots::root_certificates_pem;
use crate::backend::spec::LaunchSpec;
use crate::daemon::Daemon;
use crate::error::DaemonError;
use crate::paths::state_dir;
use crate::report::Reporter;

/// The supervisor's state that is stored in a snapshot, because programs in the guest may have
/// cached the CA, and the fake IPs with which the supervisor answers DNS queries.
#[derive(Serialize, Deserialize)]
struct SnapshotState {
    ca_key: String,
    #[serde(rename = "stand_ins")]
    fake_ips: Vec<String>,
}

/// The plan for a long-lived guest.
pub(super) struct PlannedLongLived {
    claim: Rc<ClaimedSandbox>,
    image_name: String,
    account: GuestAccount,
}

impl PlannedLongLived {
    pub(super) fn new(
        claim: Rc<ClaimedSandbox>,
        image_name: String,
        spec: LaunchSpec,
    ) -> Result<Self, DaemonError> {
        let account = GuestAccount::long_lived(spec.user, spec.group, spec.env)
            .map_err(DaemonError::other)?;
        Ok(Self {
            claim,
            image_name,
            account,
        })
    }
}

impl fmt::Display for PlannedLongLived {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "A long-lived VM, from the image {}", self.image_name)
    }
}

impl PlannedSandbox for PlannedLongLived {
    fn start(self: Box<Self>, daemon: &mut Daemon) -> Result<StartedSandbox, DaemonError> {
        let Self {
            claim,
            image_name,
            account,
        } = *self;
        let limits = daemon.limits.clone();
        let options = VmOptions {
            images: &ImageStore::new(&state_dir()?),
            image_name: &image_name,
            storage: VmStorage::LongLived {
                directory: claim.directory(),
                snapshot: &claim.snapshot_path(),
            },
            account: &account,
        };
        let (vm, start) = Vm::start(&options, &limits).map_err(DaemonError::other)?;
        let vm = Arc::new(vm);

        let (ca, restored_fake_ips) = match &start {
            VmStart::Resumed { supervisor_state } => {
                let state: SnapshotState = serde_json::from_str(supervisor_state)
                    .map_err(DaemonError::cannot("read the snapshot"))?;
                let ca = CertificateAuthority::restore(&daemon.context.id, &state.ca_key, &limits)
                    .map_err(DaemonError::other)?;
                (ca, state.fake_ips)
            }
            VmStart::Cold { .. } => (daemon.new_ca()?, Vec::new()),
        };
        vm.finish_boot(&root_certificates_pem(&ca, daemon))
            .map_err(DaemonError::other)?;
        daemon.context.resolve_path = Some(path_resolver(&vm));

        let reporter = daemon.reporter().clone();
        let sandbox = ReadyLongLived {
            vm: Arc::clone(&vm),
            claim,
            start,
            ca_key: ca.key_pem(),
            limits,
            reporter,
        };
        Ok(StartedSandbox {
            ca,
            callers: CallerSource::in_guest(),
            network: Box::new(GuestNetwork {
                vm: Arc::clone(&vm),
                restored_fake_ips,
            }),
            sandbox: Box::new(sandbox),
            // This is the last reference, so dropping it kills QEMU.
            after_exit: Box::new(move || drop(vm)),
        })
    }
}

/// A long-lived guest that has booted or been restored.
struct ReadyLongLived {
    vm: Arc<Vm>,
    claim: Rc<ClaimedSandbox>,
    start: VmStart,
    ca_key: String,
    limits: Limits,
    reporter: Reporter,
}

#[async_trait(?Send)]
impl ReadySandbox for ReadyLongLived {
    async fn run(
        self: Box<Self>,
        supervisor: &Supervisor,
        published: PublishedPorts,
    ) -> Result<u8, DaemonError> {
        let Self {
            vm,
            claim,
            start,
            ca_key,
            limits,
            reporter,
        } = *self;
        let started_cold = matches!(start, VmStart::Cold { .. });
        let mut warnings = Vec::new();
        if let VmStart::Cold {
            snapshot_problem: Some(problem),
        } = start
        {
            warnings.push(format!("the sandbox's memory was not restored: {problem}"));
        }

        let instance = VmInstance {
            vm: &vm,
            supervisor,
            ca_key,
            reporter: &reporter,
        };
        let serve = async {
            let served = claim
                .serve(&instance, started_cold, warnings, &limits)
                .await;
            served.map_err(DaemonError::cannot("serve the control socket"))?;
            Ok(0)
        };
        published
            .serve_during(serve, supervisor, &reporter, |port| {
                connect_to_guest(Arc::clone(&vm), port)
            })
            .await
    }
}

/// A guest as the control server drives it.
struct VmInstance<'a> {
    vm: &'a Arc<Vm>,
    supervisor: &'a Supervisor,
    ca_key: String,
    reporter: &'a Reporter,
}

impl SandboxInstance for VmInstance<'_> {
    type Stream = ChannelStream;
    type Error = io::Error;

    async fn open_agent_stream(&self) -> io::Result<ChannelStream> {
        self.vm.open_agent_stream().await
    }

    async fn suspend(&self) -> io::Result<Suspension> {
        let supervisor = self.supervisor.clone();
        let ca_key = self.ca_key.clone();
        // The fake IPs are read only once the guest is paused, so that it cannot learn a new one
        // afterwards.
        let read_state = move || {
            serde_json::json!(SnapshotState {
                ca_key,
                fake_ips: supervisor.fake_ip_snapshot()
            })
            .to_string()
        };

        let vm = Arc::clone(self.vm);
        tokio::task::spawn_blocking(move || vm.suspend(read_state))
            .await?
            .map_err(io::Error::other)?;
        Ok(Suspension::OnDisk)
    }

    async fn resume(&self) -> io::Result<()> {
        Err(io::Error::other("only a new supervisor resumes a VM"))
    }

    async fn wait_for_exit(&self) {
        let cause = self.vm.wait_for_exit().await;
        self.reporter.note(cause);
    }
}
