//! Finds and parses a profile: the YAML description of a service's endpoints and credentials, which
//! is either built into weir or read from a file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use weir_limits::Settings;
use weir_limits::policy::FILE_BYTES;
use weir_policy::Profile;

use crate::config::FileCheck;
use crate::error::SetupError;

/// The id and the YAML text of each built-in profile.
pub(crate) const BUILT_IN: [(&str, &str); 7] = [
    ("anthropic", include_str!("../../profiles/anthropic.yaml")),
    ("aws-s3", include_str!("../../profiles/aws-s3.yaml")),
    (
        "claude-code",
        include_str!("../../profiles/claude-code.yaml"),
    ),
    ("codex", include_str!("../../profiles/codex.yaml")),
    (
        "codex-chatgpt",
        include_str!("../../profiles/codex-chatgpt.yaml"),
    ),
    ("github", include_str!("../../profiles/github.yaml")),
    ("openai", include_str!("../../profiles/openai.yaml")),
];

/// Returns the path that `name` refers to, or `None` if it names a built-in profile. A name with a
/// slash or a dot is a path, relative to `directory`.
pub(super) fn file_path(name: &str, directory: &Path) -> Option<PathBuf> {
    if name.contains(['/', '.']) {
        Some(directory.join(name))
    } else {
        None
    }
}

/// Parses the built-in profile that has `name` as its id or alias.
pub(super) fn built_in(name: &str, settings: &Settings) -> Result<Profile, SetupError> {
    let id = match name {
        "gh" => "github",
        "claude" => "claude-code",
        other => other,
    };
    let Some((_, text)) = BUILT_IN.iter().find(|(built_in_id, _)| *built_in_id == id) else {
        let built_in = BUILT_IN.map(|(id, _)| id).join(", ");
        return Err(SetupError::UnknownProfile {
            name: name.into(),
            built_in,
        });
    };
    Profile::parse(&format!("the built-in profile {id}"), text, settings)
        .map_err(SetupError::InvalidProfile)
}

/// Reads and parses the profile at `path`, once `check_file` has accepted it.
pub(super) fn read_file(
    path: &Path,
    settings: &Settings,
    check_file: FileCheck<'_>,
) -> Result<Profile, SetupError> {
    let unreadable = |source| SetupError::UnreadableProfile {
        path: path.into(),
        source,
    };
    check_file(path).map_err(unreadable)?;
    // Opening rejects anything but a regular file. Every reload reads the file again, which a pipe
    // would not allow.
    let _regular_file = weir_files::open(path).map_err(unreadable)?;
    let bytes =
        weir_files::read(path, settings.get(FILE_BYTES)).map_err(|source| match source.kind() {
            ErrorKind::FileTooLarge => SetupError::ProfileTooLarge {
                path: path.into(),
                source,
            },
            _ => unreadable(source),
        })?;

    let file_name = path.display().to_string();
    let text = weir_policy::decode_text(&file_name, &bytes)
        .map_err(|error| SetupError::InvalidProfile(vec![error]))?;
    Profile::parse(&file_name, &text, settings).map_err(SetupError::InvalidProfile)
}
