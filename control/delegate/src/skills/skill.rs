//! This module defines one [`Skill`]: how it is parsed from its files, rendered for a model, copied
//! into a sandbox, and run there.

use std::collections::BTreeMap;
use std::path::Path;

use weir_backend::Sandbox;
use weir_limits::Limits;
use weir_text::hex;

use super::front_matter::{FrontMatter, FrontMatterError};
use crate::error::Error;
use crate::text::{fingerprint, prefix, sanitize_name};

/// The file that makes a folder a skill. It has YAML front matter, followed by the instructions.
pub(super) const SKILL_FILE: &str = "SKILL.md";
pub(super) const MAX_NAME_BYTES: usize = 64;
const MAX_REVISION_BYTES: usize = 32;
/// An error quotes at most this much of an unknown script's name.
const MAX_QUOTED_SCRIPT_BYTES: usize = 128;
/// A skill's directory name includes this many digits of its digest.
const DIRECTORY_DIGEST_DIGITS: usize = 16;

/// The sandbox directory that skills are copied into.
const SKILLS_DIR: &str = "/home/user/weir_plugins";
/// A file in a skill's directory that holds its digest, and shows that the copy is complete.
const DIGEST_FILE: &str = ".weir-digest";

/// A Python program that changes directory and executes a script. It takes a JSON list of the
/// directory and the arguments, hex-encoded so that the shell that starts it interprets none of
/// their characters.
const LAUNCHER: &str = r#"import json, os, sys
argv = json.loads(bytes.fromhex(sys.argv[1]))
os.chdir(argv.pop(0))
if os.path.isabs(argv[0]): os.chmod(argv[0], 0o755)
os.execvp(argv[0], argv)"#;

/// One skill, with all of its files in memory.
pub(crate) struct Skill {
    pub(crate) name: String,
    pub(crate) description: String,
    /// The tools that the skill unlocks, as names or globs.
    pub(crate) tools: Vec<String>,
    instructions: String,
    /// The version that the skill's author gave it.
    revision: String,
    /// A digest of the names and contents of all the files.
    digest: String,
    files: BTreeMap<String, Vec<u8>>,
}

/// The reason why a `SKILL.md` is invalid.
#[derive(Debug, thiserror::Error)]
pub(super) enum SkillParseError {
    #[error("it is not UTF-8 text")]
    NotText,
    #[error(transparent)]
    FrontMatter(#[from] FrontMatterError),
    #[error("a skill's name is up to {MAX_NAME_BYTES} letters, digits, `-` and `_`")]
    InvalidName,
    #[error("it has no `description`")]
    NoDescription,
}

impl Skill {
    /// Parses a skill from its files. If its front matter has no `name`, it is named after
    /// `folder`.
    pub(super) fn parse(
        folder: &Path,
        files: BTreeMap<String, Vec<u8>>,
        limits: &Limits,
    ) -> Result<Self, SkillParseError> {
        let text = files
            .get(SKILL_FILE)
            .and_then(|bytes| str::from_utf8(bytes).ok())
            .ok_or(SkillParseError::NotText)?;
        let (front_matter, instructions) = FrontMatter::split(text, limits)?;
        let first_value = |keys: &[&str]| front_matter.values(keys).first().copied();

        let name = first_value(&["name"])
            .or_else(|| folder.file_name()?.to_str())
            .unwrap_or_default();
        if name.is_empty() || name.len() > MAX_NAME_BYTES || sanitize_name(name) != name {
            return Err(SkillParseError::InvalidName);
        }
        let description = first_value(&["description"]).ok_or(SkillParseError::NoDescription)?;
        let revision = first_value(&["revision", "version", "metadata.version"]).unwrap_or("0");

        Ok(Self {
            name: name.into(),
            description: description.into(),
            tools: declared_tools(&front_matter),
            instructions: instructions.into(),
            revision: sanitize_name(prefix(revision, MAX_REVISION_BYTES)),
            digest: fingerprint(
                files
                    .iter()
                    .flat_map(|(name, content)| [name.as_bytes(), content]),
            ),
            files,
        })
    }

    /// Returns the paths of the skill's scripts, relative to its `scripts` folder.
    pub(crate) fn scripts(&self) -> impl Iterator<Item = &str> {
        self.files
            .keys()
            .filter_map(|name| name.strip_prefix("scripts/"))
    }

    pub(crate) fn has_scripts(&self) -> bool {
        self.scripts().next().is_some()
    }

    /// Returns the skill's directory in a sandbox. Any change to its files gives a different
    /// directory.
    pub(crate) fn directory(&self) -> String {
        format!(
            "{SKILLS_DIR}/{}/{}-{}",
            self.name,
            self.revision,
            prefix(&self.digest, DIRECTORY_DIGEST_DIGITS)
        )
    }

    /// Returns the instructions, with `${SKILL_DIR}` and `$ARGUMENTS` substituted. If they do not
    /// mention `$ARGUMENTS`, any arguments are appended.
    pub(crate) fn render(&self, arguments: &str) -> String {
        let text = self.instructions.replace("${SKILL_DIR}", &self.directory());
        if text.contains("$ARGUMENTS") || arguments.is_empty() {
            return text.replace("$ARGUMENTS", arguments);
        }
        format!("{text}\n\nArguments: {arguments}")
    }

    /// Copies the skill's files into the sandbox, unless a complete copy is already there.
    pub(crate) async fn install(&self, sandbox: &dyn Sandbox) -> Result<(), Error> {
        let directory = self.directory();
        let digest_path = format!("{directory}/{DIGEST_FILE}");
        let installed_digest = sandbox
            .read_file(&digest_path, 0, self.digest.len() as u64)
            .await;
        if installed_digest.is_ok_and(|content| content.bytes == self.digest.as_bytes()) {
            return Ok(());
        }

        for (name, content) in &self.files {
            sandbox
                .write_file(&format!("{directory}/{name}"), content)
                .await?;
        }
        // The digest is written last, so that an interrupted copy is made again.
        Ok(sandbox
            .write_file(&digest_path, self.digest.as_bytes())
            .await?)
    }

    /// Returns a shell command that runs one of the skill's scripts in the skill's directory, with
    /// exactly these arguments.
    pub(crate) fn launch_command(
        &self,
        script: &str,
        arguments: &[String],
    ) -> Result<String, Error> {
        let script = script.strip_prefix("scripts/").unwrap_or(script);
        if !self.scripts().any(|known| known == script) {
            let script = prefix(script, MAX_QUOTED_SCRIPT_BYTES).into();
            return Err(Error::NoScript {
                skill: self.name.clone(),
                script,
            });
        }

        let directory = self.directory();
        let mut words = vec![directory.clone()];
        if script.ends_with(".py") {
            words.push("python3".into());
        } else if script.ends_with(".sh") {
            words.push("bash".into());
        }
        words.push(format!("{directory}/scripts/{script}"));
        words.extend_from_slice(arguments);

        let json = serde_json::Value::from(words).to_string();
        Ok(format!(
            "exec python3 -I -c '{LAUNCHER}' {}",
            hex(json.as_bytes())
        ))
    }
}

/// Returns the tools that the front matter declares. A value may list several, separated by spaces
/// or commas.
fn declared_tools(front_matter: &FrontMatter) -> Vec<String> {
    let values =
        front_matter.values(&["allowed-tools", "tools_required", "metadata.tools_required"]);
    let names = values
        .into_iter()
        .flat_map(|value| value.split([' ', ',', '\n']))
        .filter(|name| !name.is_empty());
    // Skills written for other hosts name a tool `mcp__SERVER__TOOL`.
    names
        .map(|name| name.trim_start_matches("mcp__").into())
        .collect()
}
