//! Coding agents: what their profiles put into a sandbox, and what to tell someone who starts one without a profile.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use weir_audit::DenialSummary;
use weir_daemon::OperatorConfig;
use weir_daemon::paths::state_dir;
use weir_policy::AgentSpec;

use crate::output::note;

const CHATGPT_EXPORT: &str = "export CHATGPT_ACCESS_TOKEN=$(jq -r .tokens.access_token ~/.codex/auth.json) \
    CHATGPT_ACCOUNT_ID=$(jq -r .tokens.account_id ~/.codex/auth.json)";

/// The agents' profiles that apply to one command.
pub(crate) struct AgentProfiles(Vec<AgentSpec>);

impl AgentProfiles {
    pub(crate) fn of(config: &OperatorConfig, command: &[OsString]) -> Self {
        Self(config.credentials.agents(program_name(command)).cloned().collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn files(&self) -> Vec<(PathBuf, String)> {
        self.0.iter().flat_map(|agent| &agent.files).map(|(path, text)| (path.into(), text.clone())).collect()
    }

    /// Gives each notice that this user has not had yet, and marks the denials to expect.
    pub(crate) fn begin(&self, summary: &DenialSummary) {
        for agent in &self.0 {
            summary.add_expected(agent.expected_denials.iter().cloned());
            let notices_dir = state_dir().ok().map(|state| state.join("notices"));
            let marker =
                notices_dir.as_ref().map(|notices_dir| notices_dir.join(agent.command.replace(['/', '.'], "_")));
            if let Some(notice) = agent.notice.as_ref().filter(|_| !marker.as_ref().is_some_and(|file| file.exists())) {
                note(notice.escape_debug().to_string().replace("\\'", "'"));
                // If that cannot be noted, it is said again.
                let _ = notices_dir.map(fs::create_dir_all).and(marker).map(File::create);
            }
        }
    }
}

/// The command line that would let a known agent reach its model.
pub(crate) fn hint(command: &[OsString]) -> Option<String> {
    let has = |names: &[&str]| names.iter().any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()));
    let logged_in = || std::env::home_dir().is_some_and(|home| home.join(".codex/auth.json").exists());
    let (profile, export) = match program_name(command) {
        "claude" if has(&["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"]) => {
            ("claude-code", None)
        }
        "claude" => (
            "claude-code",
            Some("export ANTHROPIC_API_KEY=...  # or CLAUDE_CODE_OAUTH_TOKEN, from `claude setup-token`"),
        ),
        "codex" if has(&["CHATGPT_ACCESS_TOKEN"]) => ("codex-chatgpt", None),
        "codex" if has(&["CODEX_API_KEY", "OPENAI_API_KEY"]) => ("codex", None),
        "codex" if logged_in() => ("codex-chatgpt", Some(CHATGPT_EXPORT)),
        "codex" => ("codex", Some("export OPENAI_API_KEY=...")),
        _ => return None,
    };
    let mut rest: Vec<_> = std::env::args_os().skip(2).map(|word| shell_quote(&word)).collect();
    // The agent's profile sets the same variable as that of its maker's API.
    let (api, flags) = (if profile == "claude-code" { "anthropic" } else { "openai" }, rest.len() - command.len());
    if let Some(at) = rest[..flags].windows(2).position(|pair| pair == ["--provider", api]) {
        rest.drain(at..at + 2);
    }
    rest.retain(|word| *word != format!("--provider={api}"));
    let export = export.map(|line| format!("      {line}\n")).unwrap_or_default();
    let (name, rest) = (program_name(command), rest.join(" "));
    Some(format!(
        "{name} has no provider of its own to reach its model with. This gives it one, and keeps the key outside:\n\
         {export}      weir run --provider {profile} {rest}"
    ))
}

fn program_name(command: &[OsString]) -> &str {
    command.first().and_then(|program| Path::new(program).file_name()?.to_str()).unwrap_or_default()
}

/// One word for a shell, and only text for a terminal.
fn shell_quote(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-+=.,:/@".contains(c)) {
        word.into_owned()
    } else if word.contains(char::is_control) {
        let escape =
            |c: char| if c.is_control() || "'\\".contains(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
        format!("$'{}'", word.chars().map(escape).collect::<String>())
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
