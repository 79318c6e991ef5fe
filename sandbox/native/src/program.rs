//! Finding the program that the command will be, as the kernel will name it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};

/// Leads to the command's program, so that `binaries` can name that without knowing where it is installed.
pub(crate) const COMMAND_LINK: &str = "/.weir/command";
/// As much of a script's first line as the kernel reads.
const SHEBANG_BYTES: u64 = 256;

/// The command's path under `root`, or for a script its interpreter's.
pub(crate) fn find_program(
    root: &OwnedFd,
    name: &OsStr,
    workdir: &Path,
    env: &[(OsString, OsString)],
) -> Option<PathBuf> {
    let (path, file) = search(root, name, workdir, env)?;
    let mut start = Vec::new();
    file.take(SHEBANG_BYTES).read_to_end(&mut start).ok()?;
    let Some(line) = start.strip_prefix(b"#!").and_then(|rest| rest.split(|byte| *byte == b'\n').next()) else {
        return Some(path);
    };
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let interpreter = match words.next()? {
        env if env.ends_with(b"/env") => words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?,
        other => other,
    };
    Some(search(root, OsStr::from_bytes(interpreter), workdir, env)?.0)
}

fn search(root: &OwnedFd, name: &OsStr, workdir: &Path, env: &[(OsString, OsString)]) -> Option<(PathBuf, File)> {
    let open = |directory: &Path| {
        let (path, flags) = (workdir.join(directory).join(name), OFlags::NONBLOCK | OFlags::CLOEXEC);
        // The kernel gives up on `..` when anything on the machine is renamed or mounted meanwhile.
        let mut tries = (0..8).map(|_| rustix::fs::openat2(root, &path, flags, Mode::empty(), ResolveFlags::IN_ROOT));
        let file = File::from(tries.find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))?.ok()?);
        file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & 0o111 != 0).then_some((path, file))
    };
    if name.as_bytes().contains(&b'/') {
        return open(Path::new(""));
    }
    let (_, path) = env.iter().find(|(name, _)| name == "PATH")?;
    std::env::split_paths(path).find_map(|directory| open(&directory))
}
