//! Supervising a long-lived VM.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weir_backend::{Kept, Machine, Resident};
use weir_net::Ca;
use weir_sandbox::vm::{Account, Began, Images, Storage, Stream, Vm};
use weir_supervisor::Supervisor;

use crate::Failure;
use crate::places::state_dir;
use crate::supervisor::assemble::Assembly;
use crate::supervisor::environment;

/// What a guest's memory takes for granted of its supervisor: programs hold on to the CA and to addresses.
#[derive(Serialize, Deserialize)]
struct Memo {
    ca_key: String,
    stand_ins: Vec<String>,
}

pub(super) fn run(resident: &Resident, assembly: Assembly) -> Result<(), Failure> {
    let (asked, limits) = (resident.spec(), assembly.limits.clone());
    let variables = environment::variables(&assembly.loaded.config, &asked.env)?;
    let account = Account::long_lived(assembly.loaded.policy.run_as(), variables).map_err(Failure::new)?;
    let image = (&Images::in_state(&state_dir()?), asked.image.as_deref().unwrap_or(Images::DEFAULT));
    let storage = Storage::Kept { directory: resident.directory(), snapshot: &resident.snapshot() };
    let (vm, began) = Vm::start(image, storage, &account, &limits).map_err(Failure::new)?;

    let cold = matches!(began, Began::Cold(_));
    let (ca, stand_ins, warnings) = match began {
        Began::Resumed(memo) => {
            let Memo { ca_key, stand_ins } = serde_json::from_str(&memo).map_err(Failure::to("read the snapshot"))?;
            (Ca::restore(&assembly.around.id, &ca_key, &limits).map_err(Failure::new)?, stand_ins, Vec::new())
        }
        Began::Cold(cause) => {
            let warning = cause.map(|cause| format!("the sandbox's memory was not restored: {cause}"));
            (assembly.new_ca()?, Vec::new(), warning.into_iter().collect())
        }
    };
    vm.greet(&crate::supervisor::confine::added_roots(&ca, &assembly)).map_err(Failure::new)?;
    let (vm, ca_key) = (Arc::new(vm), ca.key_pem());
    crate::supervisor::vm::run(&vm, assembly, ca, &stand_ins, async |supervisor| {
        let machine = Connected { vm: &vm, supervisor, ca_key };
        resident.serve(&machine, cold, warnings, &limits).await.map_err(Failure::to("serve the control socket"))
    })
}

struct Connected<'a> {
    vm: &'a Arc<Vm>,
    supervisor: &'a Supervisor,
    ca_key: String,
}

impl Machine for Connected<'_> {
    type Stream = Stream;
    type Error = io::Error;

    async fn open(&self) -> io::Result<Stream> {
        self.vm.agent().await
    }

    async fn suspend(&self) -> io::Result<Kept> {
        let (vm, supervisor, ca_key) = (Arc::clone(self.vm), self.supervisor.clone(), self.ca_key.clone());
        let memo = move || serde_json::json!(Memo { ca_key, stand_ins: supervisor.stand_ins() }).to_string();
        tokio::task::spawn_blocking(move || vm.suspend(memo)).await?.map_err(io::Error::other)?;
        Ok(Kept::OnDisk)
    }

    async fn resume(&self) -> io::Result<()> {
        Err(io::Error::other("only a new supervisor resumes a VM"))
    }

    async fn ended(&self) {
        crate::note(self.vm.ended().await);
    }
}
