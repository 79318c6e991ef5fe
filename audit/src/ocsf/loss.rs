//! Whenever audit records are lost, the log gets a marker event that counts them. This module keeps
//! those counts and encodes the marker.

use super::encoder::is_change;
use super::json::JsonWriter;

/// A loss marker starts with this text, and no other line does.
const LOSS_OPENING: &str = r#"{"class_uid":0,"class_name":"Base Event","#;

/// Counts the records that were dropped before they were written, or deleted afterwards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Loss {
    pub(crate) records: u64,
    /// Counts those of the records that were changes, which means that their traffic may have had a
    /// side effect.
    pub(crate) changes: u64,
}

impl Loss {
    /// Counts one more line as lost. If the line is itself a loss marker, its counts are added
    /// instead.
    pub(crate) fn count_line(&mut self, line: &[u8]) {
        if line.starts_with(LOSS_OPENING.as_bytes()) {
            let marker: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
            let value = |key| marker["unmapped"][key].as_u64().unwrap_or(0);
            self.add(Self {
                records: value("dropped"),
                changes: value("dropped_changes"),
            });
        } else {
            self.add(Self {
                records: 1,
                changes: is_change(line).into(),
            });
        }
    }

    /// Adds the counts of another loss.
    pub(crate) fn add(&mut self, other: Self) {
        self.records = self.records.saturating_add(other.records);
        self.changes = self.changes.saturating_add(other.changes);
    }
}

/// Says why records are missing.
#[derive(Clone, Copy)]
pub(crate) enum LossCause {
    /// The queue was full, or a write failed.
    Unwritten,
    /// Rotation deleted the oldest file.
    Rotated,
}

/// Writes the body of the event that marks a loss.
pub(crate) fn write_loss(loss: Loss, cause: LossCause, out: &mut Vec<u8>) {
    let mut json = JsonWriter(out);
    json.raw(LOSS_OPENING)
        .raw(r#""category_uid":0,"category_name":"Uncategorized","activity_id":99,"#)
        .raw(r#""activity_name":"Other","#)
        .raw(r#""type_uid":99,"type_name":"Base Event: Other""#);
    json.raw(match cause {
        LossCause::Rotated if loss.changes == 0 => r#","severity_id":2,"severity":"Low""#,
        _ => r#","severity_id":4,"severity":"High""#,
    });
    json.raw(match cause {
        LossCause::Unwritten => r#","message":"audit records were lost","unmapped":{"#,
        LossCause::Rotated => {
            concat!(
                r#","message":"the oldest audit records were removed","#,
                r#""unmapped":{"limit":"audit.files","#
            )
        }
    });
    json.raw(r#""dropped":"#)
        .number(loss.records)
        .raw(r#","dropped_changes":"#)
        .number(loss.changes)
        .raw("}");
}
