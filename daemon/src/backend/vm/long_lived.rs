//! Supervising a long-lived VM.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weir_backend::{ClaimedSandbox, SandboxInstance, Suspension};
use weir_daemon::paths::state_dir;
use weir_daemon::{Daemon, environment};
use weir_net::CertificateAuthority;
use weir_supervisor::Supervisor;
use weir_vm::{ChannelStream, GuestAccount, ImageStore, Vm, VmStart, VmStorage};

use crate::error::CliError;

/// What a guest's memory takes for granted of its supervisor: programs hold on to the CA and to addresses.
#[derive(Serialize, Deserialize)]
struct Memo {
    ca_key: String,
    stand_ins: Vec<String>,
}

pub(super) fn run(resident: &ClaimedSandbox, assembly: Daemon) -> Result<(), CliError> {
    let (asked, limits) = (resident.spec(), assembly.limits.clone());
    let variables = environment::variables(&assembly.loaded.config, &asked.env)?;
    let account = GuestAccount::long_lived(assembly.loaded.policy.run_as(), variables).map_err(CliError::new)?;
    let image = (&ImageStore::new(&state_dir()?), asked.image.as_deref().unwrap_or(ImageStore::DEFAULT));
    let storage = VmStorage::LongLived { directory: resident.directory(), snapshot: &resident.snapshot_path() };
    let (vm, began) = Vm::start(image, storage, &account, &limits).map_err(CliError::new)?;

    let cold = matches!(began, VmStart::Cold(_));
    let (ca, stand_ins, warnings) = match began {
        VmStart::Resumed(memo) => {
            let Memo { ca_key, stand_ins } =
                serde_json::from_str(&memo).map_err(CliError::cannot("read the snapshot"))?;
            (
                CertificateAuthority::restore(&assembly.context.id, &ca_key, &limits).map_err(CliError::new)?,
                stand_ins,
                Vec::new(),
            )
        }
        VmStart::Cold(cause) => {
            let warning = cause.map(|cause| format!("the sandbox's memory was not restored: {cause}"));
            (assembly.new_ca()?, Vec::new(), warning.into_iter().collect())
        }
    };
    vm.finish_boot(&weir_daemon::backend::native::added_roots(&ca, &assembly)).map_err(CliError::new)?;
    let (vm, ca_key) = (Arc::new(vm), ca.key_pem());
    weir_daemon::backend::vm::run(&vm, assembly, ca, &stand_ins, async |supervisor| {
        let machine = Connected { vm: &vm, supervisor, ca_key };
        resident.serve(&machine, cold, warnings, &limits).await.map_err(CliError::cannot("serve the control socket"))
    })
}

struct Connected<'a> {
    vm: &'a Arc<Vm>,
    supervisor: &'a Supervisor,
    ca_key: String,
}

impl SandboxInstance for Connected<'_> {
    type Stream = ChannelStream;
    type Error = io::Error;

    async fn open_agent_stream(&self) -> io::Result<ChannelStream> {
        self.vm.open_agent_stream().await
    }

    async fn suspend(&self) -> io::Result<Suspension> {
        let (vm, supervisor, ca_key) = (Arc::clone(self.vm), self.supervisor.clone(), self.ca_key.clone());
        let memo = move || serde_json::json!(Memo { ca_key, stand_ins: supervisor.fake_ip_snapshot() }).to_string();
        tokio::task::spawn_blocking(move || vm.suspend(memo)).await?.map_err(io::Error::other)?;
        Ok(Suspension::OnDisk)
    }

    async fn resume(&self) -> io::Result<()> {
        Err(io::Error::other("only a new supervisor resumes a VM"))
    }

    async fn wait_for_exit(&self) {
        crate::output::note(self.vm.wait_for_exit().await);
    }
}
