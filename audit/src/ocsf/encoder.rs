//! This module writes the end of every OCSF event: its time, its id, and the fields that describe
//! the sandbox.
//!
//! It also labels each *change*, which is the record of traffic that may have had a side effect,
//! such as a POST. The log keeps changes longer than other records.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use super::json::JsonWriter;
use crate::record::ChangeId;

/// The record of a change ends with this text. Quotes in values are escaped, so no other line can
/// end this way.
const CHANGE_ENDING: &str = ",\"labels\":[\"change\"]}}\n";

/// Completes the events of one sandbox.
pub(crate) struct Encoder {
    /// Holds the encoded fields that all events share, up to the value of `metadata.uid`.
    common_fields: Vec<u8>,
    /// Holds an opening quote and the random start of every id, which distinguishes this process's
    /// ids from all others.
    id_prefix: String,
    next_id: AtomicU64,
}

impl Encoder {
    /// Creates an encoder whose event ids start with `random`.
    pub(crate) fn new(sandbox: &str, hostname: &str, random: u64) -> Self {
        let mut common_fields = Vec::new();
        JsonWriter(&mut common_fields)
            .raw(r#","device":{"type_id":0,"hostname":"#)
            .text(hostname)
            .raw(r#","os":{"name":"Linux","type_id":200},"container":{"uid":"#)
            .text(sandbox)
            .raw(r#"}},"metadata":{"version":"1.8.0","product":{"name":"weir","#)
            .raw(r#""vendor_name":"weir","version":"#)
            .text(env!("CARGO_PKG_VERSION"))
            .raw(r#"},"profiles":["security_control","container","host"],"uid":"#);
        Self {
            common_fields,
            id_prefix: format!("\"{random:016x}-"),
            next_id: AtomicU64::new(1),
        }
    }

    /// Returns a number that no other event or change of this process has.
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Completes the event whose body is at the end of `out`, with its time, id and metadata.
    pub(crate) fn finish_event(&self, time: u64, change: Option<ChangeId>, out: &mut Vec<u8>) {
        let mut json = JsonWriter(out);
        json.raw(r#","time":"#).number(time);
        json.0.extend_from_slice(&self.common_fields);
        self.write_id(self.new_id(), &mut json);
        match change {
            Some(ChangeId(id)) => self
                .write_id(id, json.raw(r#","correlation_uid":"#))
                .raw(CHANGE_ENDING),
            None => json.raw("}}\n"),
        };
    }

    fn write_id<'a, 'b>(&self, id: u64, json: &'a mut JsonWriter<'b>) -> &'a mut JsonWriter<'b> {
        json.0.extend_from_slice(self.id_prefix.as_bytes());
        json.number(id).raw("\"")
    }
}

/// Returns whether a complete line is the record of a change.
pub(crate) fn is_change(line: &[u8]) -> bool {
    line.ends_with(CHANGE_ENDING.as_bytes())
}

/// Returns the time in milliseconds since the Unix epoch.
pub(crate) fn now_millis() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    u64::try_from(since_epoch.as_millis()).unwrap_or(u64::MAX)
}
