//! This module matches the process behind a connection against the `binaries` list of a policy
//! entry.

use std::collections::HashSet;
use std::path::PathBuf;

use super::glob::Glob;

/// Describes the process that opened a connection.
#[derive(Clone, Copy, Debug)]
pub enum Caller<'a> {
    /// The operator has turned off `binaries` checks, so every entry applies.
    Unchecked,
    /// The process could not be identified, so only entries for every program (`/**`) apply.
    Unknown,
    /// Lists the executable of the process, followed by those of its ancestors. An entry for any of
    /// them applies.
    Programs(&'a [PathBuf]),
}

/// The compiled `binaries` list of an entry. Entries with the same list share one value.
#[derive(Debug, Default)]
pub(crate) struct Binaries {
    /// Is set if the list contains `/**`.
    pub(crate) any_program: bool,
    pub(crate) paths: HashSet<PathBuf>,
    pub(crate) globs: Vec<Glob>,
}

impl Binaries {
    /// Returns whether an entry with this list applies to `caller`.
    pub(crate) fn matches(&self, caller: Caller<'_>) -> bool {
        let is_listed = |program: &PathBuf| {
            self.paths.contains(program)
                || self
                    .globs
                    .iter()
                    .any(|glob| glob.matches(program.as_os_str().as_encoded_bytes()))
        };
        match caller {
            Caller::Unchecked => true,
            Caller::Unknown => self.any_program,
            Caller::Programs(programs) => self.any_program || programs.iter().any(is_listed),
        }
    }
}
