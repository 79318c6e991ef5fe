//! This module loads Agent Skills. A skill is a folder with instructions, a list of the tools that
//! they need, and optional scripts that run only inside the sandbox.
//!
//! Every skill is read into memory once, at start-up, so that an edit on the host cannot change its
//! code during a turn.

mod front_matter;
mod reader;
mod skill;

use std::path::Path;

use weir_limits::Limits;

use self::reader::{SkillReader, skill_error};
pub(crate) use self::skill::Skill;
use self::skill::{MAX_NAME_BYTES, SKILL_FILE};
use crate::config::Config;
use crate::error::Error;
use crate::text::prefix;

/// All the configured skills.
pub(crate) struct Skills(Vec<Skill>);

impl Skills {
    /// Reads every skill in the configured folders. Fails if one is malformed, or if two have the
    /// same name.
    pub(crate) fn load(config: &Config, limits: &Limits) -> Result<Self, Error> {
        let mut reader = SkillReader::new(limits);
        let mut skills = Vec::<Skill>::new();
        for root in config
            .skills
            .iter()
            .map(|root| config.directory().join(root))
        {
            let folders = if is_skill(&root) {
                vec![root]
            } else {
                reader.list_folder(&root)?
            };
            for folder in folders.into_iter().filter(|folder| is_skill(folder)) {
                let skill_file = folder.join(SKILL_FILE);
                let files = reader.read_tree(&folder)?;
                let skill = Skill::parse(&folder, files, limits)
                    .map_err(|error| skill_error(&skill_file, error))?;
                if skills.iter().any(|other| other.name == skill.name) {
                    return Err(skill_error(
                        &skill_file,
                        format!("another skill is named `{}`", skill.name),
                    ));
                }
                skills.push(skill);
            }
        }
        Ok(Self(skills))
    }

    pub(crate) fn all(&self) -> &[Skill] {
        &self.0
    }

    /// Returns the skill called `name`.
    pub(crate) fn get(&self, name: &str) -> Result<&Skill, Error> {
        let skill = self.0.iter().find(|skill| skill.name == name);
        skill.ok_or_else(|| Error::NoSkill(prefix(name, MAX_NAME_BYTES).into()))
    }
}

fn is_skill(folder: &Path) -> bool {
    folder.join(SKILL_FILE).exists()
}
