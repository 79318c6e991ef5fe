//! This module implements `weir schema`, which prints the JSON Schemas with which editors check
//! weir's files.

use std::io;
use std::process::ExitCode;

use crate::output::print;

/// The arguments of `weir schema`.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir schema policy > policy.schema.json")]
pub(crate) struct Args {
    /// The kind of file to describe
    file: SchemaKind,
}

#[derive(Clone, clap::ValueEnum)]
enum SchemaKind {
    /// A policy
    Policy,
    /// The operator file
    Config,
}

impl Args {
    /// Prints the schema, with its keys sorted so that the output is stable.
    pub(crate) fn run(self) -> ExitCode {
        let mut schema = match self.file {
            SchemaKind::Policy => weir_policy::policy_schema(),
            SchemaKind::Config => weir_daemon::config::schema(),
        };
        schema.sort_all_objects();
        print(io::stdout(), &format!("{schema:#}\n"));
        ExitCode::SUCCESS
    }
}
