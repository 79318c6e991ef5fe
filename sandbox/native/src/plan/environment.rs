//! The command's variables: a short list from the host, and those that make the sandbox usable.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{JAVA_TRUST_STORE, TRUST_BUNDLE};
use crate::error::Error;
use crate::inside::PROXY;

const INHERITED: [&str; 8] = ["SHELL", "TERM", "COLORTERM", "LANG", "TZ", "NO_COLOR", "VIRTUAL_ENV", "JAVA_HOME"];
const INHERITED_PREFIXES: [&str; 5] = ["LC_", "RUSTUP_", "PYENV_", "GIT_AUTHOR_", "GIT_COMMITTER_"];
/// The variables that point clients at a file of roots.
pub const TRUST: [&str; 5] =
    ["SSL_CERT_FILE", "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"];
/// The usual places for global installs are the host's, and read-only, so these send them to the sandbox's home.
const INSTALL_PREFIXES: [&str; 3] = ["CARGO_INSTALL_ROOT", "NPM_CONFIG_PREFIX", "PYTHONUSERBASE"];
const INSTALL_BINS: [&str; 3] = ["GOBIN", "PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"];

/// The caller's name, unless that is root's or cannot stand in `/etc/passwd`.
pub(crate) fn user_name() -> String {
    let plain = |name: &String| name.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    let name = env::var("USER").ok().filter(|name| !name.is_empty() && name != "root" && plain(name));
    name.unwrap_or_else(|| "sandbox".into())
}

pub(super) fn variables(home: &Path, user: &str) -> BTreeMap<OsString, OsString> {
    let is_inherited = |name: &str, value: &OsString| {
        INHERITED.contains(&name)
            || INHERITED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            // Cargo must write there, which it can only under the home.
            || (name == "CARGO_HOME" && Path::new(value).starts_with(home))
    };
    let mut variables: BTreeMap<_, _> =
        env::vars_os().filter(|(name, value)| name.to_str().is_some_and(|name| is_inherited(name, value))).collect();
    let installs = home.join(".installs");
    let mut path = env::var_os("PATH").filter(|path| !path.is_empty()).unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    path.push(":");
    path.push(installs.join("bin"));

    let mut set = |names: &[&str], value: OsString| variables.extend(names.iter().map(|n| (n.into(), value.clone())));
    set(&["PATH"], path);
    set(&["HOME"], home.into());
    set(&["USER", "LOGNAME"], user.into());
    set(&["WEIR_PROXY"], format!("http://{PROXY}").into());
    // Debian's pip refuses to install outside a virtual environment, though here it can only write to the home.
    set(&["PIP_BREAK_SYSTEM_PACKAGES"], "1".into());
    set(&TRUST, TRUST_BUNDLE.into());
    set(&INSTALL_BINS, installs.join("bin").into());
    set(&INSTALL_PREFIXES, installs.into());
    variables
}

/// Every JDK reads this variable, wherever it is unpacked. The user's own options come after ours, and win.
pub(crate) fn add_java_trust_store(variables: &mut BTreeMap<OsString, OsString>) {
    let mut options = OsString::from(format!("-Djavax.net.ssl.trustStore={JAVA_TRUST_STORE}"));
    if let Some(own) = variables.get(std::ffi::OsStr::new("JAVA_TOOL_OPTIONS")) {
        options.extend([" ".as_ref(), own.as_os_str()]);
    }
    variables.insert("JAVA_TOOL_OPTIONS".into(), options);
}

/// Applies `--env`, and returns the names whose values came from the host.
pub(crate) fn apply_overrides(
    variables: &mut BTreeMap<OsString, OsString>,
    overrides: Vec<(OsString, Option<OsString>)>,
) -> Result<Vec<OsString>, Error> {
    let mut copied = Vec::new();
    for (name, value) in overrides {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(Error::VariableName(name));
        }
        if value.is_none() {
            copied.push(name.clone());
        }
        if let Some(value) = value.or_else(|| env::var_os(&name)) {
            variables.insert(name, value);
        }
    }
    Ok(copied)
}
