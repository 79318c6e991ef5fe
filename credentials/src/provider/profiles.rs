//! Finding a profile: one of weir's own, or a file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use weir_limits::Settings;
use weir_limits::policy::FILE_BYTES;
use weir_policy::Profile;

use crate::error::SetupError;
use crate::source::FileCheck;

pub(crate) const BUILT_IN: [(&str, &str); 7] = [
    ("anthropic", include_str!("../../profiles/anthropic.yaml")),
    ("aws-s3", include_str!("../../profiles/aws-s3.yaml")),
    ("claude-code", include_str!("../../profiles/claude-code.yaml")),
    ("codex", include_str!("../../profiles/codex.yaml")),
    ("codex-chatgpt", include_str!("../../profiles/codex-chatgpt.yaml")),
    ("github", include_str!("../../profiles/github.yaml")),
    ("openai", include_str!("../../profiles/openai.yaml")),
];

pub(crate) fn names() -> String {
    BUILT_IN.map(|(name, _)| name).join(", ")
}

/// The file that a profile's name stands for. A name with a slash or a dot is a path, relative to `directory`.
pub(crate) fn file(name: &str, directory: &Path) -> Option<PathBuf> {
    name.contains(['/', '.']).then(|| directory.join(name))
}

pub(crate) fn built_in(name: &str, settings: &Settings) -> Result<Profile, SetupError> {
    let id = match name {
        "gh" => "github",
        "claude" => "claude-code",
        other => other,
    };
    let (_, text) = BUILT_IN.iter().find(|(own, _)| *own == id).ok_or(SetupError::UnknownProfile(name.into()))?;
    Profile::parse(&format!("the built-in profile {id}"), text, settings).map_err(SetupError::Invalid)
}

pub(crate) fn read(path: &Path, settings: &Settings, check: FileCheck<'_>) -> Result<Profile, SetupError> {
    let unreadable = |cause| SetupError::UnreadableProfile(path.into(), cause);
    check(path).map_err(unreadable)?;
    // Every reload reads the file again, which a pipe would not allow.
    let bytes = weir_files::open(path).and_then(|_| weir_files::read(path, settings.get(FILE_BYTES)));
    let bytes = bytes.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => unreadable(format!("{error} ({})", FILE_BYTES.id())),
        _ => unreadable(error.to_string()),
    })?;
    let file = path.display().to_string();
    let text = weir_policy::decode_text(&file, &bytes).map_err(|error| SetupError::Invalid(vec![error]))?;
    Profile::parse(&file, &text, settings).map_err(SetupError::Invalid)
}
