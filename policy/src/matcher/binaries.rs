//! Which programs an entry is for.

use std::collections::HashSet;
use std::path::PathBuf;

use crate::matcher::glob::Glob;

/// The program behind a connection.
#[derive(Clone, Copy, Debug)]
pub enum Caller<'a> {
    /// The operator turned binary rules off, so every entry applies.
    Unchecked,
    /// It could not be identified, so only entries for every program (`/**`) apply.
    Unknown,
    /// The executable, then its ancestors. An entry for any of them applies.
    Programs(&'a [PathBuf]),
}

/// The `binaries` of an entry. Entries with the same list share one.
#[derive(Debug, Default)]
pub(crate) struct Binaries {
    pub(crate) any_program: bool,
    pub(crate) paths: HashSet<PathBuf>,
    pub(crate) globs: Vec<Glob>,
}

impl Binaries {
    pub(crate) fn matches(&self, caller: Caller<'_>) -> bool {
        let listed = |program: &PathBuf| {
            self.paths.contains(program)
                || self.globs.iter().any(|glob| glob.matches(program.as_os_str().as_encoded_bytes()))
        };
        match caller {
            Caller::Unchecked => true,
            Caller::Unknown => self.any_program,
            Caller::Programs(programs) => self.any_program || programs.iter().any(listed),
        }
    }
}
