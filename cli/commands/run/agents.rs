//! This module adapts `weir run` to coding agents such as Claude Code and Codex.
//!
//! A *provider profile* describes a service's endpoints and credentials, and is attached with
//! `--provider`. This module applies a profile's `agent` section, and suggests a profile when an
//! agent is run without one.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use weir_audit::DenialSummary;
use weir_daemon::OperatorConfig;
use weir_daemon::paths::state_dir;
use weir_policy::AgentSpec;

use crate::output::note;

/// The shell command that exports the tokens which `codex login` has saved.
const CHATGPT_EXPORT: &str = "export CHATGPT_ACCESS_TOKEN=$(jq -r .tokens.access_token ~/.codex/auth.json) \
    CHATGPT_ACCOUNT_ID=$(jq -r .tokens.account_id ~/.codex/auth.json)";
const CLAUDE_EXPORT: &str = "export ANTHROPIC_API_KEY=...  \
                             # or CLAUDE_CODE_OAUTH_TOKEN, from `claude setup-token`";

/// The `agent` sections of the provider profiles that apply to one command.
pub(crate) struct AgentProfiles(Vec<AgentSpec>);

impl AgentProfiles {
    /// Finds the profiles that apply to `command`.
    pub(crate) fn of(config: &OperatorConfig, command: &[OsString]) -> Self {
        Self(
            config
                .credentials
                .agents(program_name(command))
                .cloned()
                .collect(),
        )
    }

    /// Returns whether no profile applies.
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the path and the text of each file that the profiles create in the sandbox.
    pub(crate) fn files(&self) -> Vec<(PathBuf, String)> {
        self.0
            .iter()
            .flat_map(|agent| &agent.files)
            .map(|(path, text)| (path.into(), text.clone()))
            .collect()
    }

    /// Tells the summary which denials to expect, and prints each notice that this user has not
    /// seen yet.
    pub(crate) fn begin(&self, summary: &DenialSummary) {
        for agent in &self.0 {
            summary.add_expected(agent.expected_denials.iter().cloned());
            if let Some(notice) = &agent.notice {
                print_notice_once(&agent.command, notice);
            }
        }
    }
}

/// Prints an agent's notice, unless a marker file in the state directory shows that it was printed
/// before.
fn print_notice_once(agent_name: &str, notice: &str) {
    let notices_dir = state_dir().ok().map(|state_dir| state_dir.join("notices"));
    let marker_name = agent_name.replace(['/', '.'], "_");
    if notices_dir
        .as_ref()
        .is_some_and(|dir| dir.join(&marker_name).exists())
    {
        return;
    }
    // The notice comes from a profile file, so control characters are escaped. Apostrophes need not
    // be.
    note(notice.escape_debug().to_string().replace("\\'", "'"));

    // If the marker cannot be written, the notice is simply printed again next time.
    if let Some(dir) = notices_dir {
        let _ = fs::create_dir_all(&dir);
        let _ = File::create(dir.join(marker_name));
    }
}

/// The way to give a known agent access to its model.
struct Suggestion {
    /// The provider profile for the agent.
    profile: &'static str,
    /// The profile for the same vendor's plain API. It sets the same variable, so the two cannot be
    /// combined.
    conflicting_profile: &'static str,
    /// The shell command that sets the secret, or `None` if the secret is already in the
    /// environment.
    export: Option<&'static str>,
}

impl Suggestion {
    fn for_program(program: &str) -> Option<Self> {
        let claude = |export| Self {
            profile: "claude-code",
            conflicting_profile: "anthropic",
            export,
        };
        let codex = |profile, export| Self {
            profile,
            conflicting_profile: "openai",
            export,
        };
        let suggestion = match program {
            "claude"
                if any_is_set(&[
                    "ANTHROPIC_API_KEY",
                    "ANTHROPIC_AUTH_TOKEN",
                    "CLAUDE_CODE_OAUTH_TOKEN",
                ]) =>
            {
                claude(None)
            }
            "claude" => claude(Some(CLAUDE_EXPORT)),
            "codex" if any_is_set(&["CHATGPT_ACCESS_TOKEN"]) => codex("codex-chatgpt", None),
            "codex" if any_is_set(&["CODEX_API_KEY", "OPENAI_API_KEY"]) => codex("codex", None),
            "codex" if has_codex_login() => codex("codex-chatgpt", Some(CHATGPT_EXPORT)),
            "codex" => codex("codex", Some("export OPENAI_API_KEY=...")),
            _ => return None,
        };
        Some(suggestion)
    }
}

/// Returns a message with the command line that would let a known agent reach its model, or `None`
/// for other programs.
pub(crate) fn hint(command: &[OsString]) -> Option<String> {
    let name = program_name(command);
    let Suggestion {
        profile,
        conflicting_profile,
        export,
    } = Suggestion::for_program(name)?;

    // These are the arguments after `weir run`: weir's own flags, and then the command.
    let mut args: Vec<_> = std::env::args_os()
        .skip(2)
        .map(|arg| shell_quote(&arg))
        .collect();
    let flags = &args[..args.len() - command.len()];
    if let Some(index) = flags
        .windows(2)
        .position(|pair| pair == ["--provider", conflicting_profile])
    {
        args.drain(index..index + 2);
    }
    args.retain(|arg| *arg != format!("--provider={conflicting_profile}"));

    let export = export
        .map(|line| format!("      {line}\n"))
        .unwrap_or_default();
    Some(format!(
        "{name} has no provider of its own to reach its model with. This gives it one, and \
         keeps the key outside:\n{export}      weir run --provider {profile} {}",
        args.join(" ")
    ))
}

fn any_is_set(variables: &[&str]) -> bool {
    variables
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()))
}

fn has_codex_login() -> bool {
    // `std::env::home_dir` is avoided because it falls back to NSS, which a statically linked
    // binary cannot load.
    std::env::var_os("HOME")
        .is_some_and(|home| !home.is_empty() && Path::new(&home).join(".codex/auth.json").exists())
}

/// Returns the file name of the command's program, without its directory.
fn program_name(command: &[OsString]) -> &str {
    command
        .first()
        .and_then(|program| Path::new(program).file_name()?.to_str())
        .unwrap_or_default()
}

/// Quotes a word for a shell. Control characters are escaped, so the result is also safe to print
/// on a terminal.
fn shell_quote(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    if !word.is_empty()
        && word
            .chars()
            .all(|c| c.is_alphanumeric() || "_-+=.,:/@".contains(c))
    {
        word.into_owned()
    } else if word.contains(char::is_control) {
        let escape = |c: char| {
            if c.is_control() || "'\\".contains(c) {
                format!("\\u{:04x}", u32::from(c))
            } else {
                c.into()
            }
        };
        format!("$'{}'", word.chars().map(escape).collect::<String>())
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
