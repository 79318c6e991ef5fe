//! `weir limits`: the table, with the figures that a policy and an operator file leave in force.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{fs, io};

use serde_json::{Value, json};
use weir_daemon::OperatorConfig;
use weir_daemon::descriptors::fit_supervisor;
use weir_limits::bodies::BODIES;
use weir_limits::egress::SOCKET_BUFFER;
use weir_limits::{Layer, Limit, MemoryTerm, SetBy, SettingError, Settings, TcpBuffers, Unit, nearest_limit_id};

use crate::error::CliError;
use crate::output::print;

const MIB: u64 = 1024 * 1024;
const TCP_SETTINGS: &str = "/proc/sys/net/ipv4";

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  weir limits --policy policy.yaml\n  weir limits egress.connections")]
pub(crate) struct Args {
    /// Explain one limit, and show the line that sets it
    id: Option<String>,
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
    pub(crate) fn run(self) -> Result<ExitCode, CliError> {
        let text = if self.markdown {
            weir_limits::manual_page()
        } else {
            let config = OperatorConfig::load(self.config.as_deref())?;
            let settings = fit_supervisor(
                weir_daemon::config::policy::load(
                    self.policy.as_deref(),
                    &config.settings,
                    &crate::output::reporter(),
                )?
                .settings(),
            )?;
            let before = fit_supervisor(&config.settings)?;
            let chosen = self.id.as_deref().map(find_limit).transpose()?;
            match chosen {
                _ if self.json => format!("{:#}\n", to_json(&settings, &before, chosen)),
                Some(limit) => explanation(limit, &settings),
                None if self.policy.is_some() => format_table(&settings) + &describe_memory_change(&before, &settings),
                None => format_table(&settings),
            }
        };
        print(io::stdout(), &text);
        Ok(ExitCode::SUCCESS)
    }
}

fn find_limit(id: &str) -> Result<Limit, CliError> {
    let unknown = || CliError::new(format_args!("{id:?}: {}", SettingError::Unknown { nearest: nearest_limit_id(id) }));
    Limit::find(id).ok_or_else(unknown)
}

fn explanation(limit: Limit, settings: &Settings) -> String {
    let (row, current) = (limit.row(), settings.get(limit));
    let [floor, default, ceiling, figure] =
        [row.floor, row.default, row.ceiling, current].map(|value| limit.quantity(value));
    let mut text = format!("{}\n  {}.\n\n", row.id, row.resource);
    text +=
        &format!("  In force  {figure} for each {}, set by the {}\n", row.scope.name(), settings.layer(limit).name());
    text += &format!("  Past it   {}\n  Metric    weir_limit_hits_total{{limit=\"{}\"}}\n", row.on_exceeded, row.id);
    if row.set_by == SetBy::Platform {
        return text + "\nIt is fixed, and no file can change it.\n";
    }
    text += &format!("  Range     {floor} to {ceiling}; {default} by default\n");
    let lower = (current / 2).max(row.floor);
    text += &if current >= row.ceiling {
        "\nIt is at its ceiling, so no file can raise it.\n".to_owned()
    } else if settings.follows_bodies_pool(limit) {
        format!("\nIt is at most half of {0}, so to raise it see `weir limits {0}`.\n", BODIES.id())
    } else if settings.layer(limit) == Layer::Policy {
        format!("\nThe policy lowered it. To raise it, change or remove `{}` under `limits` there.\n", row.id)
    } else {
        how_to_raise(limit, settings)
    };
    if row.set_by == SetBy::Policy && lower < current {
        text += &format!("\nTo lower it, in a policy:\n\n  limits:\n    {}: {}\n", row.id, limit.quantity(lower));
    }
    match limit.endpoint_key() {
        Some(key) => text + &format!("\nAn endpoint asks for more than the default with `{key}`.\n"),
        None => text,
    }
}

/// The lines of the operator file that double a limit, with what that does to the memory ceiling.
fn how_to_raise(limit: Limit, settings: &Settings) -> String {
    let row = limit.row();
    let higher = settings.get(limit).saturating_mul(2).clamp(1, row.ceiling);
    let mut changed = settings.clone();
    let _ = changed.set_value(Layer::Operator, limit, higher);
    let (written, mib) = (limit.quantity(higher), changed.worst_case_memory_bytes().div_ceil(MIB));
    let cost = match settings.worst_case_memory_bytes().div_ceil(MIB) {
        old if old == mib => String::new(),
        old => format!("    # worst-case memory: {old} MiB -> {mib} MiB"),
    };
    let value = if row.kind.unit() == Unit::Count { written.to_string() } else { format!("\"{written}\"") };
    format!("\nTo raise it, in the operator file:\n\n  [limits]\n  \"{}\" = {value}{cost}\n", row.id)
}

/// What a policy does to the memory ceiling, term by term.
fn describe_memory_change(before: &Settings, after: &Settings) -> String {
    let terms = before.memory().into_iter().zip(after.memory()).filter(|(old, new)| old != new);
    let mib = |bytes: u64| bytes.div_ceil(MIB);
    let lines: String =
        terms.map(|(old, new)| format!("  {}: {} MiB -> {} MiB\n", old.name, mib(old.bytes), mib(new.bytes))).collect();
    match lines.is_empty() {
        true => "The policy does not change it.\n".into(),
        false => format!("Without the policy it is {} MiB:\n{lines}", mib(before.worst_case_memory_bytes())),
    }
}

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
    json!({
        "limits": Limit::all().filter(|limit| only.is_none_or(|only| only == *limit)).map(describe).collect::<Value>(),
        "memory": settings.memory().iter().map(|term| (term.name, term.bytes)).collect::<Value>(),
        "kernel_memory": kernel_memory(settings).map(|terms| terms.iter().map(|term| (term.name, term.bytes)).collect::<Value>()),
        "kernel_memory_bytes": kernel_memory(settings).map(|terms| terms.iter().map(|term| term.bytes).sum::<u64>()),
        "worst_case_memory_bytes": settings.worst_case_memory_bytes(),
        "worst_case_memory_bytes_without_policy": without_policy.worst_case_memory_bytes(),
    })
}

fn format_table(settings: &Settings) -> String {
    let mut limits: Vec<_> = Limit::all().collect();
    limits.sort_by_key(|limit| limit.id());
    let width = limits.iter().map(|limit| limit.id().len()).max().unwrap_or(0);
    let mut text = format!("{:width$} {:>9} {:>9}  {:8}  PAST IT\n", "LIMIT", "IN FORCE", "CEILING", "SET BY");
    for limit in limits {
        let (effective, ceiling) = (limit.quantity(settings.get(limit)), limit.quantity(limit.row().ceiling));
        let (id, layer, terminal) = (limit.id(), settings.layer(limit).name(), limit.row().on_exceeded);
        text += &format!("{id:width$} {effective:>9} {ceiling:>9}  {layer:8}  {terminal}\n");
    }
    let id = SOCKET_BUFFER.id();
    let kernel = match kernel_memory(settings) {
        Some(terms) if settings.get(SOCKET_BUFFER) > 0 => format_total(&terms),
        Some(terms) => format!("{}, by this machine's TCP settings; {id} lowers it", format_total(&terms)),
        None => format!("unknown, since {TCP_SETTINGS} can't be read; {id} caps them"),
    };
    text + &format!("\nKernel buffers, on top: {kernel}\nWorst-case memory: {}\n", format_total(&settings.memory()))
}

fn format_total(terms: &[MemoryTerm]) -> String {
    let parts: Vec<_> = terms.iter().map(|term| format!("{} {}", term.name, term.bytes.div_ceil(MIB))).collect();
    format!("{} MiB ({})", terms.iter().map(|term| term.bytes).sum::<u64>().div_ceil(MIB), parts.join(" + "))
}

/// `None` if the kernel sizes the sockets' buffers, and does not say how.
fn kernel_memory(settings: &Settings) -> Option<[MemoryTerm; 2]> {
    let last_value = |name: &str| {
        let values = fs::read_to_string(Path::new(TCP_SETTINGS).join(name)).ok()?;
        values.split_whitespace().last()?.parse::<u64>().ok()
    };
    let socket = if settings.get(SOCKET_BUFFER) > 0 { 0 } else { last_value("tcp_rmem")? + last_value("tcp_wmem")? };
    let machine = last_value("tcp_mem").map(|pages| pages.saturating_mul(weir_sys::heap::page_size()));
    Some(settings.kernel_memory(TcpBuffers { socket, machine }))
}
