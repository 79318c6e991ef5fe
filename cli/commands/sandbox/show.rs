//! Results, for people and as JSON.

use std::io;
use std::os::fd::AsFd;
use std::time::SystemTime;

use serde_json::{Value, json};
use weir_backend::{BashResult, CapturedText, DirectoryListing, Ending, EntryKind, PythonResult, SandboxSummary};
use weir_limits::backend::{LISTING_ENTRIES, OUTPUT_BYTES};

use crate::output::{format_age, note, print, print_json, write_untrusted};

/// As `timeout` has it.
const TIMED_OUT: u8 = 124;

pub(super) fn sandboxes(all: &[SandboxSummary], as_json: bool) {
    if as_json {
        let row = |one: &SandboxSummary| {
            json!({
                "id": one.id,
                "backend": one.spec.backend,
                "state": one.state.to_string(),
                "created": one.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
                "tags": one.spec.tags,
                "pid": one.pid,
            })
        };
        return print_json(&all.iter().map(row).collect());
    }
    let mut table = format!("{:14}{:9}{:11}{:6}TAGS\n", "ID", "BACKEND", "STATE", "AGE");
    for SandboxSummary { id, state, created, spec, .. } in all {
        let tags: Vec<_> = spec.tags.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let row =
            format!("{id:14}{:9}{state:11}{:6}{}", spec.backend, format_age(*created), tags.join(" ").escape_debug());
        table += row.trim_end();
        table += "\n";
    }
    print(io::stdout(), &table);
}

/// Gives the exit status.
pub(super) fn python(result: &PythonResult, as_json: bool) -> u8 {
    if as_json {
        let [value, traceback] = [&result.value, &result.traceback].map(Option::as_ref);
        let texts = [("stdout", Some(&result.stdout)), ("stderr", Some(&result.stderr))];
        let fields =
            json!({ "ending": name(result.ending), "restarted": result.restarted, "suspended": result.suspended });
        print_json(&with_texts(fields, texts.into_iter().chain([("value", value), ("traceback", traceback)])));
    } else {
        text(io::stdout(), "standard output", &result.stdout);
        text(io::stderr(), "standard error", &result.stderr);
        if let Some(value) = &result.value {
            let apart = if result.stdout.text.is_empty() || result.stdout.text.ends_with('\n') { "" } else { "\n" };
            text(io::stdout(), "the value", &CapturedText { text: format!("{apart}{}\n", value.text), cut: value.cut });
        }
        result.traceback.iter().for_each(|traceback| text(io::stderr(), "the traceback", traceback));
        result.notices().for_each(note);
    }
    match result.ending {
        Ending::Finished => result.traceback.is_some().into(),
        Ending::Died => 1,
        _ => TIMED_OUT,
    }
}

/// Gives the exit status.
pub(super) fn bash(result: &BashResult, as_json: bool) -> u8 {
    if as_json {
        let fields = json!({ "ending": name(result.ending), "status": result.status, "suspended": result.suspended });
        print_json(&with_texts(
            fields,
            [("stdout", Some(&result.stdout)), ("stderr", Some(&result.stderr))].into_iter(),
        ));
    } else {
        text(io::stdout(), "standard output", &result.stdout);
        text(io::stderr(), "standard error", &result.stderr);
        if result.ending != Ending::Finished {
            let cause = if result.suspended {
                "the sandbox was suspended, and the script"
            } else {
                "the script timed out, and"
            };
            note(format_args!("{cause} was {}", name(result.ending)));
        }
    }
    if result.ending == Ending::Finished { result.status } else { TIMED_OUT }
}

pub(super) fn listing(listing: &DirectoryListing, as_json: bool) {
    let entries = listing.entries.iter().map(|entry| {
        let kind = match entry.kind {
            EntryKind::File => "file",
            EntryKind::Directory => "directory",
            EntryKind::Link => "link",
            EntryKind::Other => "other",
        };
        (&entry.name, kind, entry.size)
    });
    if as_json {
        let entries: Value =
            entries.map(|(name, kind, size)| json!({"name": name, "kind": kind, "size": size})).collect();
        return print_json(&json!({ "entries": entries, "cut": listing.cut }));
    }
    let lines = entries.map(|(name, kind, size)| format!("{kind:9} {size:>12} {}\n", name.escape_debug()));
    print(io::stdout(), &lines.collect::<String>());
    if listing.cut > 0 {
        note(format_args!("{} more names were left out ({})", listing.cut, LISTING_ENTRIES.id()));
    }
}

fn text(to: impl AsFd, what: &str, text: &CapturedText) {
    let _ = write_untrusted(to, text.text.as_bytes());
    if text.cut > 0 {
        note(format_args!("{} bytes were cut from the end of {what} ({})", text.cut, OUTPUT_BYTES.id()));
    }
}

fn with_texts<'a>(mut fields: Value, texts: impl Iterator<Item = (&'static str, Option<&'a CapturedText>)>) -> Value {
    for (name, text) in texts {
        fields[name] = json!(text.map(|text| &text.text));
        fields["cut"][name] = json!(text.map_or(0, |text| text.cut));
    }
    fields
}

fn name(ending: Ending) -> &'static str {
    match ending {
        Ending::Finished => "finished",
        Ending::Interrupted => "interrupted",
        Ending::Killed => "killed",
        Ending::Died => "died",
        Ending::NotStarted => "not_started",
    }
}
