//! The unprivileged user that programs run as in a guest, and that user's environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_native::plan::{environment, sandbox_id};
use weir_native::well_known::{PROXY, TRUST_BUNDLE};

const ROOT_ID: u32 = 0;
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The guest's user. It is fixed at boot, and is also stored in a run's record, so its field names
/// are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestAccount {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) home: PathBuf,
    pub(crate) env: Vec<(OsString, OsString)>,
    /// The ports on the guest's loopback interface whose connections go to the host
    /// (`--allow-host-port`).
    pub(crate) host_ports: Vec<u16>,
}

/// The user and group that own a file.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl GuestAccount {
    /// Creates the user of a long-lived guest, from the ids that the policy asks for and the
    /// `--env` settings.
    pub fn long_lived(
        user: Option<u32>,
        group: Option<u32>,
        env_overrides: Vec<(OsString, Option<OsString>)>,
    ) -> Result<GuestAccount, weir_native::Error> {
        let mut variables = BTreeMap::new();
        environment::apply_overrides(&mut variables, env_overrides)?;
        // The host user's own ids mean nothing on the guest's disk. Passing root's selects the
        // default ids instead.
        let owner = Owner {
            uid: sandbox_id(user, ROOT_ID)?,
            gid: sandbox_id(group, ROOT_ID)?,
        };
        Ok(GuestAccount::new(
            "user".into(),
            owner,
            weir_backend::HOME.into(),
            variables,
        ))
    }

    /// Creates a user whose environment is the guest's base variables, overridden by `variables`.
    pub(crate) fn new(
        name: String,
        owner: Owner,
        home: PathBuf,
        variables: BTreeMap<OsString, OsString>,
    ) -> GuestAccount {
        let mut env = base_variables(&name, &home);
        env.extend(variables);
        environment::add_java_trust_store(&mut env);
        GuestAccount {
            name,
            uid: owner.uid,
            gid: owner.gid,
            home,
            env: env.into_iter().collect(),
            host_ports: Vec::new(),
        }
    }

    pub(crate) fn owner(&self) -> Owner {
        Owner {
            uid: self.uid,
            gid: self.gid,
        }
    }
}

/// Returns the variables that every process in a guest starts with.
fn base_variables(user: &str, home: &Path) -> BTreeMap<OsString, OsString> {
    let mut path = OsString::from(format!("{SYSTEM_PATH}:"));
    path.push(home.join(".local/bin"));
    let general = [
        ("PATH", path),
        ("HOME", home.into()),
        ("USER", user.into()),
        ("LOGNAME", user.into()),
        ("LANG", "C.UTF-8".into()),
        ("WEIR_PROXY", format!("http://{PROXY}").into()),
    ];
    let trust = environment::TRUST_VARIABLES.map(|name| (name, TRUST_BUNDLE.into()));
    general
        .into_iter()
        .chain(trust)
        .map(|(name, value)| (name.into(), value))
        .collect()
}
