//! The parts of copying a guest's changes back to the host that are specific to git, whose
//! directories need more than a rename of each file.
//!
//! Two things can go wrong there. A change could make the host's git run a program, which `screen`
//! and `settings` prevent. And the files of a git directory depend on each other, so `diverged`
//! applies their changes all together or not at all.

pub(super) mod directories;
mod diverged;
mod fetch;
pub(super) mod files;
mod index;
mod redirects;
mod screen;
mod set_aside;
mod settings;
