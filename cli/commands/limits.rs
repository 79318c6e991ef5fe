//! This module implements `weir limits`, which shows each limit's value under a policy and an
//! operator file.
//!
//! A *limit* is a named bound on a resource. The operator file may set it anywhere between its
//! floor and its ceiling, and a policy may only lower it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use serde_json::{Value, json};
use weir_daemon::OperatorConfig;
use weir_daemon::config::policy;
use weir_daemon::descriptors::fit_supervisor;
use weir_limits::bodies::BODIES;
use weir_limits::egress::SOCKET_BUFFER;
use weir_limits::{
    Layer, Limit, MemoryTerm, SetBy, SettingError, Settings, TcpBuffers, Unit, nearest_limit_id,
};

use crate::error::CliError;
use crate::output::{print, reporter};

const MIB: u64 = 1024 * 1024;
const TCP_SETTINGS: &str = "/proc/sys/net/ipv4";

/// The arguments of `weir limits`.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  weir limits --policy policy.yaml\n  weir limits egress.connections"
)]
pub(crate) struct Args {
    /// Explain the limit with this id, and show how to change it
    id: Option<String>,
    /// Apply this policy, whose `limits` lower the operator's values
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The operator file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object, with values in bytes, items or milliseconds
    #[arg(long)]
    json: bool,
    /// Print the manual's page on limits
    #[arg(long, exclusive = true)]
    markdown: bool,
}

impl Args {
    /// Prints the table of limits, the explanation of one limit, or the manual's page.
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        if self.markdown {
            print(io::stdout(), &weir_limits::manual_page());
            return Ok(ExitCode::SUCCESS);
        }

        let config = OperatorConfig::load(self.config.as_deref())?;
        let policy = policy::load(self.policy.as_deref(), &config.settings, &reporter())?;
        // A supervisor lowers some limits to fit the process's file descriptors, so the values
        // shown are lowered too.
        let settings = fit_supervisor(policy.settings())?;
        let without_policy = fit_supervisor(&config.settings)?;
        let selected = self.id.as_deref().map(find_limit).transpose()?;

        let text = if self.json {
            format!("{:#}\n", to_json(&settings, &without_policy, selected))
        } else if let Some(limit) = selected {
            explain_limit(limit, &settings)
        } else if self.policy.is_some() {
            format_table(&settings) + &describe_memory_change(&without_policy, &settings)
        } else {
            format_table(&settings)
        };
        print(io::stdout(), &text);
        Ok(ExitCode::SUCCESS)
    }
}

fn find_limit(id: &str) -> Result<Limit, CliError> {
    let unknown = || {
        CliError::new(format_args!(
            "{id:?}: {}",
            SettingError::Unknown {
                nearest: nearest_limit_id(id)
            }
        ))
    };
    Limit::find(id).ok_or_else(unknown)
}

/// Describes one limit: its value, what happens when it is exceeded, and how to raise or lower it.
fn explain_limit(limit: Limit, settings: &Settings) -> String {
    let row = limit.row();
    let id = row.id;
    let current = settings.get(limit);
    let layer = settings.layer(limit);

    let mut text = format!("{id}\n  {}.\n\n", row.resource);
    let value = limit.quantity(current);
    text += &format!(
        "  In force  {value} for each {}, set by the {}\n",
        row.scope.name(),
        layer.name()
    );
    text += &format!("  Past it   {}\n", row.on_exceeded);
    text += &format!("  Metric    weir_limit_hits_total{{limit=\"{id}\"}}\n");
    if row.set_by == SetBy::Platform {
        return text + "\nIt is fixed, and no file can change it.\n";
    }
    let [floor, default, ceiling] =
        [row.floor, row.default, row.ceiling].map(|value| limit.quantity(value));
    text += &format!("  Range     {floor} to {ceiling}; {default} by default\n");

    if current >= row.ceiling {
        text += "\nIt is at its ceiling, so no file can raise it.\n";
    } else if settings.follows_bodies_pool(limit) {
        text += &format!(
            "\nIt is at most half of {0}, so to raise it see `weir limits {0}`.\n",
            BODIES.id()
        );
    } else if layer == Layer::Policy {
        text += &format!(
            "\nThe policy lowered it. To raise it, change or remove `{id}` under `limits` \
             there.\n"
        );
    } else {
        text += &how_to_raise(limit, settings);
    }

    let lower = (current / 2).max(row.floor);
    if row.set_by == SetBy::Policy && lower < current {
        text += &format!(
            "\nTo lower it, in a policy:\n\n  limits:\n    {id}: {}\n",
            limit.quantity(lower)
        );
    }
    if let Some(key) = limit.endpoint_key() {
        text += &format!("\nAn endpoint asks for more than the default with `{key}`.\n");
    }
    text
}

/// Returns the lines of the operator file that would double a limit, with their effect on
/// worst-case memory.
fn how_to_raise(limit: Limit, settings: &Settings) -> String {
    let row = limit.row();
    let doubled = settings.get(limit).saturating_mul(2).clamp(1, row.ceiling);
    let mut raised = settings.clone();
    let _ = raised.set_value(Layer::Operator, limit, doubled);

    let old_mib = to_mib(settings.worst_case_memory_bytes());
    let new_mib = to_mib(raised.worst_case_memory_bytes());
    let comment = if old_mib == new_mib {
        String::new()
    } else {
        format!("    # worst-case memory: {old_mib} MiB -> {new_mib} MiB")
    };
    let quantity = limit.quantity(doubled);
    let value = if row.kind.unit() == Unit::Count {
        quantity.to_string()
    } else {
        format!("\"{quantity}\"")
    };
    format!(
        "\nTo raise it, in the operator file:\n\n  [limits]\n  \"{}\" = {value}{comment}\n",
        row.id
    )
}

/// Describes how a policy changes each term of the worst-case memory.
fn describe_memory_change(without_policy: &Settings, with_policy: &Settings) -> String {
    let mut lines = String::new();
    for (old, new) in without_policy
        .memory()
        .into_iter()
        .zip(with_policy.memory())
    {
        if old != new {
            lines += &format!(
                "  {}: {} MiB -> {} MiB\n",
                old.name,
                to_mib(old.bytes),
                to_mib(new.bytes)
            );
        }
    }
    if lines.is_empty() {
        return "The policy does not change it.\n".into();
    }
    format!(
        "Without the policy it is {} MiB:\n{lines}",
        to_mib(without_policy.worst_case_memory_bytes())
    )
}

/// Returns the `--json` output, for every limit or for `only` one.
fn to_json(settings: &Settings, without_policy: &Settings, only: Option<Limit>) -> Value {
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
            "terminal": row.on_exceeded,
        })
    };
    let limits: Value = Limit::all()
        .filter(|limit| only.is_none_or(|only| only == *limit))
        .map(describe)
        .collect();
    let by_name = |terms: &[MemoryTerm]| {
        terms
            .iter()
            .map(|term| (term.name, term.bytes))
            .collect::<Value>()
    };
    let kernel = kernel_memory(settings);
    json!({
        "limits": limits,
        "memory": by_name(&settings.memory()),
        "kernel_memory": kernel.as_ref().map(|terms| by_name(terms)),
        "kernel_memory_bytes": kernel.as_ref().map(|terms| total_bytes(terms)),
        "worst_case_memory_bytes": settings.worst_case_memory_bytes(),
        "worst_case_memory_bytes_without_policy": without_policy.worst_case_memory_bytes(),
    })
}

/// Returns a table of every limit, followed by the kernel's and weir's worst-case memory.
fn format_table(settings: &Settings) -> String {
    let mut limits: Vec<_> = Limit::all().collect();
    limits.sort_by_key(|limit| limit.id());
    let width = limits
        .iter()
        .map(|limit| limit.id().len())
        .max()
        .unwrap_or(0);
    let mut text = format!(
        "{:width$} {:>9} {:>9}  {:8}  PAST IT\n",
        "LIMIT", "IN FORCE", "CEILING", "SET BY"
    );
    for limit in limits {
        let id = limit.id();
        let value = limit.quantity(settings.get(limit));
        let ceiling = limit.quantity(limit.row().ceiling);
        let layer = settings.layer(limit).name();
        text += &format!(
            "{id:width$} {value:>9} {ceiling:>9}  {layer:8}  {}\n",
            limit.row().on_exceeded
        );
    }

    let id = SOCKET_BUFFER.id();
    let kernel = match kernel_memory(settings) {
        Some(terms) if settings.get(SOCKET_BUFFER) > 0 => format_total(&terms),
        Some(terms) => format!(
            "{}, by this machine's TCP settings; {id} lowers it",
            format_total(&terms)
        ),
        None => format!("unknown, since {TCP_SETTINGS} can't be read; {id} caps them"),
    };
    text + &format!(
        "\nKernel buffers, on top: {kernel}\nWorst-case memory: {}\n",
        format_total(&settings.memory())
    )
}

/// Formats a sum of memory terms, such as `48 MiB (streams 40 + bodies 8)`.
fn format_total(terms: &[MemoryTerm]) -> String {
    let parts: Vec<_> = terms
        .iter()
        .map(|term| format!("{} {}", term.name, to_mib(term.bytes)))
        .collect();
    format!("{} MiB ({})", to_mib(total_bytes(terms)), parts.join(" + "))
}

fn total_bytes(terms: &[MemoryTerm]) -> u64 {
    terms.iter().map(|term| term.bytes).sum()
}

fn to_mib(bytes: u64) -> u64 {
    bytes.div_ceil(MIB)
}

/// Returns the worst-case memory of the kernel's buffers, or `None` if that depends on TCP settings
/// that are unreadable.
fn kernel_memory(settings: &Settings) -> Option<[MemoryTerm; 2]> {
    // Each of these sysctls has three values, of which the last is the maximum.
    let last_value = |name: &str| {
        let values = fs::read_to_string(Path::new(TCP_SETTINGS).join(name)).ok()?;
        values.split_whitespace().last()?.parse::<u64>().ok()
    };
    let socket = if settings.get(SOCKET_BUFFER) > 0 {
        0
    } else {
        last_value("tcp_rmem")? + last_value("tcp_wmem")?
    };
    let machine =
        last_value("tcp_mem").map(|pages| pages.saturating_mul(weir_sys::heap::page_size()));
    Some(settings.kernel_memory(TcpBuffers { socket, machine }))
}
