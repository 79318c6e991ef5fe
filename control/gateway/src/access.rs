//! The file that `WEIR_GATEWAY` names: where a gateway is, how to know it, and a token.

use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use weir_limits::process::CONFIG_BYTES;

const FILE_VERSION: u32 = 1;

/// The way to one fleet's gateways. It holds a secret, and so has no `Debug`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GatewayAccess {
    #[serde(default = "default_version")]
    version: u32,
    /// `HOST:PORT`, or several with commas between them. Any one that answers is used.
    pub address: String,
    /// The name in the gateway's certificate, if that is not the address's host.
    pub server_name: Option<String>,
    /// The only certificates that are trusted, as PEM.
    pub ca: String,
    /// The secret.
    pub token: String,
}

/// Why a file is of no use. It never quotes the file.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the gateway file {}: {cause}", path.display())]
pub struct AccessError {
    path: PathBuf,
    cause: String,
}

fn default_version() -> u32 {
    FILE_VERSION
}

impl GatewayAccess {
    pub(crate) fn new(address: &str, server_name: Option<String>, ca: String, token: String) -> Self {
        Self { version: FILE_VERSION, address: address.into(), server_name, ca, token }
    }

    /// Reads a file such as `admin.toml`.
    pub fn read(path: &Path) -> Result<Self, AccessError> {
        let failed = |cause: String| AccessError { path: path.into(), cause };
        let bytes = weir_files::read(path, CONFIG_BYTES.row().default).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => failed(format!("{error} ({})", CONFIG_BYTES.id())),
            _ => failed(error.to_string()),
        })?;
        let text = weir_policy::decode_text("", &bytes).map_err(|_| failed("it is not text".into()))?;
        let access: Self = toml::from_str(&text).map_err(|error| {
            let line = text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&b| b == b'\n').count();
            failed(format!("line {}: {}", line + 1, error.message()))
        })?;
        match access.version {
            FILE_VERSION => Ok(access),
            other => Err(failed(format!("it has version {other}, which this weir does not read"))),
        }
    }

    /// The same gateways, as someone else.
    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    /// The file's text.
    pub fn to_toml(&self) -> String {
        let line = |key: &str, value: &str| format!("{key} = {}\n", serde_json::Value::from(value));
        let name = self.server_name.as_ref().map(|name| line("server_name", name)).unwrap_or_default();
        let (address, token, ca) = (line("address", &self.address), line("token", &self.token), line("ca", &self.ca));
        format!("version = {FILE_VERSION}\n{address}{name}{token}{ca}")
    }

    /// Replaces `path`, for its owner alone.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        crate::write_private(path, self.to_toml().as_bytes())
    }
}
