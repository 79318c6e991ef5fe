//! This module finds the program that a command will run as, which for a script is its interpreter.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, ResolveFlags};
use weir_sys::path::open_in_root;

/// This link inside the sandbox leads to the command's program, so that a policy's `binaries` can
/// name the program without knowing where it is installed.
pub const COMMAND_LINK: &str = "/.weir/command";
/// The kernel reads this much of a script's `#!` line.
const SHEBANG_BYTES: u64 = 256;
const ANY_EXECUTE_BIT: u32 = 0o111;

/// Returns the path, under `root`, of the program called `name`. For a script, it returns the path
/// of the interpreter.
pub fn find_program(
    root: &OwnedFd,
    name: &OsStr,
    workdir: &Path,
    env: &[(OsString, OsString)],
) -> Option<PathBuf> {
    let (path, file) = search(root, name, workdir, env)?;
    let mut start = Vec::new();
    file.take(SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let Some(line) = start
        .strip_prefix(b"#!")
        .and_then(|rest| rest.split(|byte| *byte == b'\n').next())
    else {
        return Some(path);
    };

    let mut words = line
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    let interpreter = match words.next()? {
        // Skip the options and variable assignments of `env`.
        env if env.ends_with(b"/env") => {
            words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?
        }
        other => other,
    };
    let (interpreter_path, _) = search(root, OsStr::from_bytes(interpreter), workdir, env)?;
    Some(interpreter_path)
}

/// Looks up `name` as `execvp` would, and opens the first executable file.
fn search(
    root: &OwnedFd,
    name: &OsStr,
    workdir: &Path,
    env: &[(OsString, OsString)],
) -> Option<(PathBuf, File)> {
    let open = |directory: &Path| {
        let path = workdir.join(directory).join(name);
        let file = File::from(
            open_in_root(
                root,
                &path,
                OFlags::NONBLOCK | OFlags::CLOEXEC,
                ResolveFlags::empty(),
            )
            .ok()?,
        );
        let is_executable = file
            .metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.mode() & ANY_EXECUTE_BIT != 0);
        is_executable.then_some((path, file))
    };
    if name.as_bytes().contains(&b'/') {
        return open(Path::new(""));
    }
    let (_, path) = env.iter().find(|(name, _)| name == "PATH")?;
    std::env::split_paths(path).find_map(|directory| open(&directory))
}
