//! Prints the results of `weir sandbox` subcommands, as text for people or as JSON.

use std::io;
use std::os::fd::AsFd;
use std::time::SystemTime;

use serde_json::{Value, json};
use weir_backend::{
    BashResult, CapturedText, DirectoryListing, Ending, EntryKind, PythonResult, SandboxSummary,
};
use weir_limits::backend::{LISTING_ENTRIES, OUTPUT_BYTES};

use crate::output::{format_age, note, print, print_json, write_untrusted};

/// The exit status for code that was interrupted, which is the one that timeout(1) uses.
const EXIT_TIMED_OUT: u8 = 124;

/// Prints the result of `weir sandbox ls`.
pub(super) fn sandboxes(summaries: &[SandboxSummary], as_json: bool) {
    if as_json {
        print_json(&summaries.iter().map(summary_json).collect());
        return;
    }
    let mut table = format!("{:14}{:9}{:11}{:6}TAGS\n", "ID", "BACKEND", "STATE", "AGE");
    for SandboxSummary {
        id,
        state,
        created,
        spec,
        ..
    } in summaries
    {
        let tags: Vec<_> = spec
            .tags
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        let row = format!(
            "{id:14}{:9}{state:11}{:6}{}",
            spec.backend,
            format_age(*created),
            tags.join(" ").escape_debug()
        );
        table += row.trim_end();
        table += "\n";
    }
    print(io::stdout(), &table);
}

fn summary_json(summary: &SandboxSummary) -> Value {
    let created = summary
        .created
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    json!({
        "id": summary.id,
        "backend": summary.spec.backend,
        "state": summary.state.to_string(),
        "created": created.as_secs(),
        "tags": summary.spec.tags,
        "pid": summary.pid,
    })
}

/// Prints the result of `weir sandbox python`, and returns the exit status.
pub(super) fn python(result: &PythonResult, as_json: bool) -> u8 {
    if as_json {
        let mut object = json!({
            "ending": ending_name(result.ending),
            "restarted": result.restarted,
            "suspended": result.suspended,
        });
        insert_text(&mut object, "stdout", Some(&result.stdout));
        insert_text(&mut object, "stderr", Some(&result.stderr));
        insert_text(&mut object, "value", result.value.as_ref());
        insert_text(&mut object, "traceback", result.traceback.as_ref());
        print_json(&object);
    } else {
        print_python_text(result);
    }

    match result.ending {
        Ending::Finished if result.traceback.is_none() => 0,
        Ending::Finished | Ending::Died => 1,
        Ending::Interrupted | Ending::Killed | Ending::NotStarted => EXIT_TIMED_OUT,
    }
}

fn print_python_text(result: &PythonResult) {
    print_text(io::stdout(), "standard output", &result.stdout);
    print_text(io::stderr(), "standard error", &result.stderr);
    if let Some(value) = &result.value {
        // The value goes on a line of its own, as in an interactive interpreter.
        let is_at_line_start = result.stdout.text.is_empty() || result.stdout.text.ends_with('\n');
        let separator = if is_at_line_start { "" } else { "\n" };
        let line = CapturedText {
            text: format!("{separator}{}\n", value.text),
            cut: value.cut,
        };
        print_text(io::stdout(), "the value", &line);
    }
    if let Some(traceback) = &result.traceback {
        print_text(io::stderr(), "the traceback", traceback);
    }
    result.notices().for_each(note);
}

/// Prints the result of `weir sandbox bash`, and returns the exit status.
pub(super) fn bash(result: &BashResult, as_json: bool) -> u8 {
    let ending = ending_name(result.ending);
    if as_json {
        let mut object =
            json!({ "ending": ending, "status": result.status, "suspended": result.suspended });
        insert_text(&mut object, "stdout", Some(&result.stdout));
        insert_text(&mut object, "stderr", Some(&result.stderr));
        print_json(&object);
    } else {
        print_text(io::stdout(), "standard output", &result.stdout);
        print_text(io::stderr(), "standard error", &result.stderr);
        match result.ending {
            Ending::Finished => {}
            _ if result.suspended => note(format_args!(
                "the sandbox was suspended, and the script was {ending}"
            )),
            _ => note(format_args!("the script timed out, and was {ending}")),
        }
    }

    if result.ending == Ending::Finished {
        result.status
    } else {
        EXIT_TIMED_OUT
    }
}

/// Prints the result of `weir sandbox files`.
pub(super) fn listing(listing: &DirectoryListing, as_json: bool) {
    if as_json {
        let entries: Value = listing
            .entries
            .iter()
            .map(|entry| json!({"name": entry.name, "kind": kind_name(entry.kind), "size": entry.size}))
            .collect();
        print_json(&json!({ "entries": entries, "cut": listing.cut }));
        return;
    }

    let mut lines = String::new();
    for entry in &listing.entries {
        lines += &format!(
            "{:9} {:>12} {}\n",
            kind_name(entry.kind),
            entry.size,
            entry.name.escape_debug()
        );
    }
    print(io::stdout(), &lines);
    if listing.cut > 0 {
        note(format_args!(
            "{} more names were left out ({})",
            listing.cut,
            LISTING_ENTRIES.id()
        ));
    }
}

/// Prints text from the sandbox. If it was truncated, a note says so and calls it `description`.
fn print_text(stream: impl AsFd, description: &str, text: &CapturedText) {
    let _ = write_untrusted(stream, text.text.as_bytes());
    if text.cut > 0 {
        note(format_args!(
            "{} bytes were cut from the end of {description} ({})",
            text.cut,
            OUTPUT_BYTES.id()
        ));
    }
}

/// Sets the field `name` of a JSON result to the text, and the field `cut.name` to the number of
/// bytes truncated from it.
fn insert_text(object: &mut Value, name: &str, text: Option<&CapturedText>) {
    object[name] = json!(text.map(|text| &text.text));
    object["cut"][name] = json!(text.map_or(0, |text| text.cut));
}

fn ending_name(ending: Ending) -> &'static str {
    match ending {
        Ending::Finished => "finished",
        Ending::Interrupted => "interrupted",
        Ending::Killed => "killed",
        Ending::Died => "died",
        Ending::NotStarted => "not_started",
    }
}

fn kind_name(kind: EntryKind) -> &'static str {
    match kind {
        EntryKind::File => "file",
        EntryKind::Directory => "directory",
        EntryKind::Link => "link",
        EntryKind::Other => "other",
    }
}
