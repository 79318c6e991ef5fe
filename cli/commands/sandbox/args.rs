//! The subcommands and flags of `weir sandbox`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use weir_backend::{BackendKind, SandboxSpec};
use weir_limits::Unit;

use crate::commands::fleet::WorkspaceArg;

// The subcommands of `weir sandbox`. This is not a doc comment, because clap would show one as help
// text.
#[derive(clap::Subcommand)]
#[command(after_help = "\
Exits with 3 if no sandbox has the id, 4 if it cannot be reached just now, and 5 \
if it is suspended.
`exec` and `bash` exit with the command's status, and with 125 for all of those.

Example:
  id=$(weir sandbox create)
  echo 'x = 6' | weir sandbox python $id
  echo 'x * 7' | weir sandbox python $id
  weir sandbox rm $id")]
pub(crate) enum Command {
    /// Create a sandbox, leave it running, and print its id
    #[command(after_help = "Example:\n  id=$(weir sandbox create --policy policy.yaml)")]
    Create(Box<CreateArgs>),
    /// List this machine's sandboxes, or the whole fleet's if WEIR_GATEWAY is set
    #[command(after_help = "Example:\n  weir sandbox ls")]
    Ls {
        /// List only this machine's sandboxes, even if WEIR_GATEWAY is set
        #[arg(long, conflicts_with = "workspace")]
        local: bool,
        #[command(flatten)]
        scope: WorkspaceArg,
        /// Print the list as a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Run a command in a sandbox, with a terminal if you have one
    #[command(after_help = "Example:\n  weir sandbox exec $id -- bash")]
    Exec {
        /// The sandbox's id
        id: String,
        /// The command and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Run standard input as Python, which keeps its variables from call to call
    #[command(after_help = "Example:\n  echo '6 * 7' | weir sandbox python $id")]
    Python(CodeArgs),
    /// Run standard input as a shell script, with limits on its time and output
    #[command(after_help = "Example:\n  echo 'make test' | weir sandbox bash $id --timeout 30s")]
    Bash(CodeArgs),
    /// Copy a file in a sandbox to standard output
    #[command(after_help = "Example:\n  weir sandbox read $id report.csv > report.csv")]
    Read(FileArgs),
    /// Copy standard input to a file in a sandbox
    #[command(after_help = "Example:\n  weir sandbox write $id orders.json < orders.json")]
    Write(FileArgs),
    /// List a directory in a sandbox
    #[command(after_help = "Example:\n  weir sandbox files $id /tmp")]
    Files {
        /// The sandbox's id
        id: String,
        /// The directory. A relative path starts at /home/user
        #[arg(default_value = ".")]
        path: String,
        /// Print the listing as a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Stop everything in a sandbox, and keep its memory
    #[command(after_help = "Example:\n  weir sandbox suspend $id")]
    Suspend {
        /// The sandbox's id
        id: String,
    },
    /// Resume a suspended sandbox, or start a stopped one
    #[command(after_help = "Example:\n  weir sandbox resume $id")]
    Resume {
        /// The sandbox's id
        id: String,
    },
    /// End sandboxes and delete their files
    #[command(after_help = "Example:\n  weir sandbox rm $id")]
    Rm {
        /// The ids of the sandboxes
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Remove a sandbox's token, policy and logs from the gateway. If the sandbox is running, it
    /// keeps its last policy
    #[command(after_help = "Example:\n  weir sandbox forget $id --workspace research")]
    Forget {
        /// The sandbox's name on the gateway
        id: String,
        #[command(flatten)]
        scope: WorkspaceArg,
    },
    // weir runs this itself, as the background process that supervises one sandbox. `--new` marks
    // its first start.
    #[command(hide = true)]
    Supervise {
        id: String,
        #[arg(long)]
        new: bool,
    },
}

/// The flags of `weir sandbox create`.
#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    /// The policy file. Without one, only the hosts given with --allow can be reached
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow every program and method on ports 443 and 80 of a host, or on the given port. Deny
    /// rules still apply
    #[arg(long, value_name = "HOST[:PORT]")]
    allow: Vec<String>,
    #[arg(long, value_name = "PROFILE", help = crate::args::PROVIDER_HELP)]
    provider: Vec<String>,
    /// Pass an environment variable into the sandbox, or set one there
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// The operator file [default: weir/config.toml in the XDG config directory, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Append a record of every decision to this file, as OCSF, one JSON object a line
    #[arg(long, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// The kind of sandbox: native, or vm for a virtual machine with its own kernel
    #[arg(long, default_value_t)]
    backend: BackendKind,
    /// The image that a VM boots from
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Suspend the sandbox once it has had no call for this long, such as 30m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    suspend_after: Option<Duration>,
    /// Add a label of your own, which `ls` shows
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_tag)]
    tag: Vec<(String, String)>,
    /// Take the image, variables and resources from one of the gateway's templates
    #[arg(long, value_name = "NAME", conflicts_with_all = ["image", "env"])]
    pub(super) template: Option<String>,
    #[command(flatten)]
    scope: WorkspaceArg,
}

/// The arguments of `weir sandbox python` and `weir sandbox bash`.
#[derive(clap::Args)]
pub(crate) struct CodeArgs {
    /// The sandbox's id
    pub(super) id: String,
    /// Interrupt the code after this long, such as 30s. The default and the maximum are
    /// backend.operation_timeout
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) timeout: Option<Duration>,
    /// Print the whole result as a JSON object
    #[arg(long)]
    pub(super) json: bool,
}

/// The arguments of `weir sandbox read` and `weir sandbox write`.
#[derive(clap::Args)]
pub(crate) struct FileArgs {
    /// The sandbox's id
    pub(super) id: String,
    /// The file. A relative path starts at /home/user
    pub(super) path: String,
}

impl CreateArgs {
    /// Returns the spec that the flags describe, without anything from `--template`.
    pub(super) fn into_spec(self) -> SandboxSpec {
        SandboxSpec {
            backend: self.backend,
            image: self.image,
            policy: self.policy,
            allow: self.allow,
            config: self.config,
            audit_log: self.audit_log,
            env: self.env,
            credentials: true,
            providers: self.provider,
            suspend_after: self.suspend_after,
            tags: self.tag.into_iter().collect(),
            workspace: self.scope.workspace,
            ..SandboxSpec::default()
        }
    }
}

/// Parses a positive duration such as `30s`. A number without a unit is in seconds.
fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let bare_seconds = || text.parse::<u64>().ok()?.checked_mul(1000);
    match Unit::Milliseconds.parse(text).or_else(bare_seconds) {
        Some(milliseconds @ 1..) => Ok(Duration::from_millis(milliseconds)),
        _ => Err("it is a whole number of ms, s, m, h or d, such as 30s, and more than zero"),
    }
}

fn parse_tag(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("it is KEY=VALUE"),
    }
}
