//! Tests of the copy back. They use real directories and the real `git`, with a second directory in place of a guest.

mod files;
mod git;
mod harness;
mod property;
