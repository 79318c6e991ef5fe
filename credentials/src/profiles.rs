//! Finding a profile: one of weir's own, or a file.

use std::path::{Path, PathBuf};

use weir_limits::policy::FILE_BYTES;
use weir_limits::{Limits, Settings};
use weir_policy::Profile;

use crate::fault::SetupError;
use crate::source::read_file;

pub(crate) const BUILT_IN: [(&str, &str); 7] = [
    ("anthropic", include_str!("../profiles/anthropic.yaml")),
    ("aws-s3", include_str!("../profiles/aws-s3.yaml")),
    ("claude-code", include_str!("../profiles/claude-code.yaml")),
    ("codex", include_str!("../profiles/codex.yaml")),
    ("codex-chatgpt", include_str!("../profiles/codex-chatgpt.yaml")),
    ("github", include_str!("../profiles/github.yaml")),
    ("openai", include_str!("../profiles/openai.yaml")),
];

pub(crate) fn names() -> String {
    BUILT_IN.map(|(name, _)| name).join(", ")
}

/// A name with a slash or a dot is a file, relative to `directory`, and its path is given too.
pub(crate) fn load(
    name: &str,
    directory: &Path,
    settings: &Settings,
) -> Result<(Profile, Option<PathBuf>), SetupError> {
    let parse = |file: &str, text: &str| Profile::parse(file, text, settings).map_err(SetupError::Invalid);
    if !name.contains(['/', '.']) {
        let id = match name {
            "gh" => "github",
            "claude" => "claude-code",
            other => other,
        };
        let (_, text) = BUILT_IN.iter().find(|(own, _)| *own == id).ok_or(SetupError::UnknownProfile(name.into()))?;
        return Ok((parse(&format!("the built-in profile {id}"), text)?, None));
    }
    let path = directory.join(name);
    let bytes = read_file(&path, FILE_BYTES, &Limits::new(settings));
    let bytes = bytes.map_err(|error| SetupError::UnreadableProfile(path.clone(), error))?;
    let file = path.display().to_string();
    let text = weir_policy::decode(&file, &bytes).map_err(|error| SetupError::Invalid(vec![error]))?;
    Ok((parse(&file, &text)?, Some(path)))
}
