//! `weir limits`: the table, with the figures that a policy and an operator file leave in force.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};
use weir_limits::{Limit, Settings};

use crate::assemble::fit_descriptors;
use crate::config::Config;
use crate::{Failure, print};

const MIB: u64 = 1024 * 1024;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weir limits --policy policy.yaml")]
pub(crate) struct Args {
    /// A policy, whose `limits` lower the operator's
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The operator file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object, with figures in bytes, items or milliseconds
    #[arg(long)]
    json: bool,
    /// Print the manual's page on limits
    #[arg(long, exclusive = true)]
    markdown: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<ExitCode, Failure> {
        let text = if self.markdown {
            weir_limits::manual_page()
        } else {
            let config = Config::load(self.config.as_deref())?;
            let settings = fit_descriptors(crate::policy::load(self.policy.as_deref(), &config.settings)?.settings())?;
            if self.json { format!("{:#}\n", document(&settings)) } else { table(&settings) }
        };
        print(io::stdout(), &text);
        Ok(ExitCode::SUCCESS)
    }
}

fn document(settings: &Settings) -> Value {
    let describe = |limit: Limit| {
        let row = limit.row();
        json!({
            "id": row.id,
            "resource": row.resource,
            "owner": row.owner,
            "kind": row.kind.name(),
            "unit": row.kind.unit().name(),
            "scope": row.scope.name(),
            "floor": row.floor,
            "default": row.default,
            "ceiling": row.ceiling,
            "effective": settings.get(limit),
            "set_by": settings.layer(limit).name(),
            "may_be_set_by": row.set_by.name(),
            "terminal": row.terminal,
        })
    };
    json!({
        "limits": Limit::all().map(describe).collect::<Value>(),
        "memory": settings.memory().iter().map(|term| (term.name, term.bytes)).collect::<Value>(),
        "worst_case_memory_bytes": settings.worst_case_memory_bytes(),
    })
}

fn table(settings: &Settings) -> String {
    let mut limits: Vec<_> = Limit::all().collect();
    limits.sort_by_key(|limit| limit.id());
    let width = limits.iter().map(|limit| limit.id().len()).max().unwrap_or(0);
    let mut text = format!("{:width$} {:>9} {:>9}  {:8}  PAST IT\n", "LIMIT", "IN FORCE", "CEILING", "SET BY");
    for limit in limits {
        let (effective, ceiling) = (limit.figure(settings.get(limit)), limit.figure(limit.row().ceiling));
        let (id, layer, terminal) = (limit.id(), settings.layer(limit).name(), limit.row().terminal);
        text += &format!("{id:width$} {effective:>9} {ceiling:>9}  {layer:8}  {terminal}\n");
    }
    let terms: Vec<_> =
        settings.memory().iter().map(|term| format!("{} {}", term.name, term.bytes.div_ceil(MIB))).collect();
    let sum = settings.worst_case_memory_bytes().div_ceil(MIB);
    text + &format!("\nWorst-case memory: {sum} MiB ({})\n", terms.join(" + "))
}
