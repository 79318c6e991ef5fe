//! Agent Skills: instructions, the tools that they need, and scripts that run only inside the sandbox.
//!
//! A skill is read whole, once, so an edit on the host cannot change its code in the middle of a turn.

pub(crate) mod front_matter;
use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use weir_backend::Sandbox;
use weir_limits::Limits;
use weir_limits::delegate::{SKILL_BYTES, SKILL_FILES};
use weir_text::hex;

use crate::skills::front_matter::FrontMatter;
use crate::text::{fingerprint, prefix, sanitize_name};
use crate::{Config, Error};

const SKILLS_DIR: &str = "/home/user/weir_plugins";
const DIGEST_FILE: &str = ".weir-digest";

/// Takes the argument list as hex, so that the shell that starts it sees none of its characters.
const LAUNCHER: &str = r#"import json, os, sys
argv = json.loads(bytes.fromhex(sys.argv[1]))
os.chdir(argv.pop(0))
if os.path.isabs(argv[0]): os.chmod(argv[0], 0o755)
os.execvp(argv[0], argv)"#;

pub(crate) struct Skills(pub(crate) Vec<Skill>);

pub(crate) struct Skill {
    pub(crate) name: String,
    pub(crate) description: String,
    /// Names or globs.
    pub(crate) tools: Vec<String>,
    body: String,
    revision: String,
    digest: String,
    files: BTreeMap<String, Vec<u8>>,
}

/// What all the skills have taken so far.
struct SkillReader<'a> {
    limits: &'a Limits,
    entries: usize,
    bytes: usize,
}

impl Skills {
    pub(crate) fn load(config: &Config, limits: &Limits) -> Result<Self, Error> {
        let (mut reader, mut skills) = (SkillReader { limits, entries: 0, bytes: 0 }, Vec::<Skill>::new());
        let is_skill = |folder: &PathBuf| folder.join("SKILL.md").exists();
        for root in config.skills.iter().map(|root| config.directory().join(root)) {
            let folders = if is_skill(&root) { vec![root] } else { reader.entries(&root)? };
            for folder in folders.into_iter().filter(is_skill) {
                let invalid = |cause| Error::Skill { path: folder.join("SKILL.md"), cause };
                let skill = Skill::new(&folder, reader.files(&folder)?, limits).map_err(invalid)?;
                if skills.iter().any(|other| other.name == skill.name) {
                    return Err(invalid(format!("another skill is named `{}`", skill.name)));
                }
                skills.push(skill);
            }
        }
        Ok(Self(skills))
    }

    pub(crate) fn get(&self, name: &str) -> Result<&Skill, Error> {
        self.0.iter().find(|skill| skill.name == name).ok_or_else(|| Error::NoSkill(prefix(name, 64).into()))
    }
}

impl SkillReader<'_> {
    /// Leaves out hidden files, such as `.git` and `.env`.
    fn entries(&mut self, folder: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut paths = Vec::new();
        for entry in fs::read_dir(folder).map_err(Error::file(folder))? {
            let entry = entry.map_err(Error::file(folder))?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                self.entries += 1;
                self.limits.check(SKILL_FILES, self.entries).map_err(|limit| skill_error(folder, limit))?;
                paths.push(entry.path());
            }
        }
        paths.sort();
        Ok(paths)
    }

    fn files(&mut self, root: &Path) -> Result<BTreeMap<String, Vec<u8>>, Error> {
        let (mut files, mut pending) = (BTreeMap::new(), self.entries(root)?);
        while let Some(path) = pending.pop() {
            let kind = path.symlink_metadata().map_err(Error::file(&path))?.file_type();
            if kind.is_dir() {
                pending.extend(self.entries(&path)?);
                continue;
            }
            // A link could copy any of the host's files into the sandbox.
            let name = path.strip_prefix(root).ok().and_then(Path::to_str).filter(|_| kind.is_file());
            let name =
                name.ok_or_else(|| skill_error(&path, "a skill holds only folders and plain files, with UTF-8 names"))?;
            let content = match weir_files::read(&path, (self.limits.size(SKILL_BYTES) - self.bytes) as u64) {
                Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                    return Err(skill_error(&path, self.limits.hit(SKILL_BYTES)));
                }
                other => other.map_err(Error::file(&path))?,
            };
            self.bytes += content.len();
            files.insert(name.to_owned(), content);
        }
        Ok(files)
    }
}

fn skill_error(path: &Path, cause: impl ToString) -> Error {
    Error::Skill { path: path.into(), cause: cause.to_string() }
}

impl Skill {
    fn new(folder: &Path, files: BTreeMap<String, Vec<u8>>, limits: &Limits) -> Result<Self, String> {
        let text = files.get("SKILL.md").and_then(|bytes| str::from_utf8(bytes).ok()).ok_or("it is not UTF-8 text")?;
        let (front_matter, body) = FrontMatter::split(text, limits)?;
        let first = |keys: &[&str]| front_matter.get(keys).first().copied();
        let name = first(&["name"]).or_else(|| folder.file_name()?.to_str()).unwrap_or_default();
        if name.is_empty() || name.len() > 64 || sanitize_name(name) != name {
            return Err("a skill's name is up to 64 letters, digits, `-` and `_`".into());
        }
        let declared = front_matter.get(&["allowed-tools", "tools_required", "metadata.tools_required"]);
        let tools = declared.into_iter().flat_map(|list| list.split([' ', ',', '\n'])).filter(|tool| !tool.is_empty());
        Ok(Self {
            name: name.into(),
            description: first(&["description"]).ok_or("it has no `description`")?.into(),
            tools: tools.map(|tool| tool.trim_start_matches("mcp__").into()).collect(),
            body: body.into(),
            revision: sanitize_name(prefix(first(&["revision", "version", "metadata.version"]).unwrap_or("0"), 32)),
            digest: fingerprint(files.iter().flat_map(|(name, content)| [name.as_bytes(), content])),
            files,
        })
    }

    pub(crate) fn scripts(&self) -> impl Iterator<Item = &str> {
        self.files.keys().filter_map(|name| name.strip_prefix("scripts/"))
    }

    pub(crate) fn has_scripts(&self) -> bool {
        self.scripts().next().is_some()
    }

    /// Where its files go. Any change to them makes it another place.
    pub(crate) fn directory(&self) -> String {
        format!("{SKILLS_DIR}/{}/{}-{}", self.name, self.revision, prefix(&self.digest, 16))
    }

    pub(crate) fn render(&self, arguments: &str) -> String {
        let body = self.body.replace("${SKILL_DIR}", &self.directory());
        if body.contains("$ARGUMENTS") || arguments.is_empty() {
            return body.replace("$ARGUMENTS", arguments);
        }
        format!("{body}\n\nArguments: {arguments}")
    }

    /// Copies its files into the sandbox, unless they are there. The marker goes last, so it vouches for the rest.
    pub(crate) async fn install(&self, sandbox: &dyn Sandbox) -> Result<(), Error> {
        let directory = self.directory();
        let marker = format!("{directory}/{DIGEST_FILE}");
        let found = sandbox.read_file(&marker, 0, self.digest.len() as u64).await;
        if found.is_ok_and(|found| found.bytes == self.digest.as_bytes()) {
            return Ok(());
        }
        for (name, content) in &self.files {
            sandbox.write_file(&format!("{directory}/{name}"), content).await?;
        }
        Ok(sandbox.write_file(&marker, self.digest.as_bytes()).await?)
    }

    /// A line for the sandbox's shell that runs one of its scripts, in its directory, with exactly these arguments.
    pub(crate) fn launch_command(&self, script: &str, arguments: &[String]) -> Result<String, Error> {
        let script = script.strip_prefix("scripts/").unwrap_or(script);
        if !self.scripts().any(|known| known == script) {
            return Err(Error::NoScript { skill: self.name.clone(), script: prefix(script, 128).into() });
        }
        let interpreter = match script.rsplit_once('.') {
            Some((_, "py")) => Some("python3".into()),
            Some((_, "sh")) => Some("bash".into()),
            _ => None,
        };
        let path = format!("{}/scripts/{script}", self.directory());
        let words = [self.directory()].into_iter().chain(interpreter).chain([path]).chain(arguments.iter().cloned());
        let argv = serde_json::Value::from_iter(words).to_string();
        Ok(format!("exec python3 -I -c '{LAUNCHER}' {}", hex(argv.as_bytes())))
    }
}
