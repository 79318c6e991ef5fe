//! `weir schema`: the two files, described for editors.

use std::io;
use std::process::ExitCode;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir schema policy > policy.schema.json")]
pub(crate) struct Args {
    /// Which file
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
    pub(crate) fn run(self) -> ExitCode {
        let mut schema = match self.file {
            SchemaKind::Policy => weir_policy::policy_schema(),
            SchemaKind::Config => weir_daemon::config::schema(),
        };
        schema.sort_all_objects();
        crate::output::print(io::stdout(), &format!("{schema:#}\n"));
        ExitCode::SUCCESS
    }
}
