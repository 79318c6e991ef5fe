//! This module builds the command's environment: a short list of variables from the host, and those
//! that make the sandbox usable.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::Error;
use crate::well_known::{JAVA_TRUST_STORE, PROXY, TRUST_BUNDLE};

/// The command inherits these variables from the host, and those that begin with one of the
/// prefixes below.
const INHERITED: [&str; 8] = [
    "SHELL",
    "TERM",
    "COLORTERM",
    "LANG",
    "TZ",
    "NO_COLOR",
    "VIRTUAL_ENV",
    "JAVA_HOME",
];
const INHERITED_PREFIXES: [&str; 5] = ["LC_", "RUSTUP_", "PYENV_", "GIT_AUTHOR_", "GIT_COMMITTER_"];
/// The variables that point clients at a file of root certificates.
pub const TRUST_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
/// The usual places for global installs belong to the host and are read-only, so these variables
/// send installs to the sandbox's home.
const INSTALL_PREFIXES: [&str; 3] = ["CARGO_INSTALL_ROOT", "NPM_CONFIG_PREFIX", "PYTHONUSERBASE"];
const INSTALL_BINS: [&str; 3] = ["GOBIN", "PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"];

/// Returns the user name for the sandbox. It is the user's own, unless that is root's or is not
/// valid in `/etc/passwd`.
pub fn user_name() -> String {
    let is_plain = |name: &str| {
        name.chars()
            .all(|c| c.is_alphanumeric() || "._-@".contains(c))
    };
    match env::var("USER") {
        Ok(name) if !name.is_empty() && name != "root" && is_plain(&name) => name,
        _ => "sandbox".into(),
    }
}

/// Returns the default environment of a sandbox with this `home` and `user` name.
pub(super) fn variables(home: &Path, user: &str) -> BTreeMap<OsString, OsString> {
    let is_inherited = |name: &str, value: &OsString| {
        INHERITED.contains(&name)
            || INHERITED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            // Cargo must write there, which it can do only under the home.
            || (name == "CARGO_HOME" && Path::new(value).starts_with(home))
    };
    let mut variables: BTreeMap<_, _> = env::vars_os()
        .filter(|(name, value)| name.to_str().is_some_and(|name| is_inherited(name, value)))
        .collect();

    let installs = home.join(".installs");
    let mut path = env::var_os("PATH")
        .filter(|path| !path.is_empty())
        .unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    path.push(":");
    path.push(installs.join("bin"));

    let mut set = |names: &[&str], value: OsString| {
        variables.extend(names.iter().map(|n| (n.into(), value.clone())))
    };
    set(&["PATH"], path);
    set(&["HOME"], home.into());
    set(&["USER", "LOGNAME"], user.into());
    set(&["WEIR_PROXY"], format!("http://{PROXY}").into());
    // Debian's pip refuses to install outside a virtual environment, though here it can only write
    // to the home.
    set(&["PIP_BREAK_SYSTEM_PACKAGES"], "1".into());
    set(&TRUST_VARIABLES, TRUST_BUNDLE.into());
    set(&INSTALL_BINS, installs.join("bin").into());
    set(&INSTALL_PREFIXES, installs.into());
    variables
}

/// Points Java at the sandbox's trust store, through a variable that every JDK reads. The user's
/// own options come after ours, and take precedence.
pub fn add_java_trust_store(variables: &mut BTreeMap<OsString, OsString>) {
    let mut options = OsString::from(format!("-Djavax.net.ssl.trustStore={JAVA_TRUST_STORE}"));
    if let Some(user_options) = variables.get(std::ffi::OsStr::new("JAVA_TOOL_OPTIONS")) {
        options.extend([" ".as_ref(), user_options.as_os_str()]);
    }
    variables.insert("JAVA_TOOL_OPTIONS".into(), options);
}

/// Applies the `--env` flags, and returns the names whose values came from the host.
pub fn apply_overrides(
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
