//! Tests of copying a guest's changes back to the host. They use real directories and the real
//! `git`, with a second directory in place of a guest.

mod files;
mod git;
mod harness;
mod property;
