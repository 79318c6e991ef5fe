//! Folding the repeats of a denial into one record with a count.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem::discriminant;

use weir_limits::Limits;
use weir_limits::process::AUDIT_FOLDS;

use crate::ocsf::json::Json;
use crate::ocsf::{self, Encoder, Progress};
use crate::record::{Activity, Outcome, Record};

/// So many of one denial have a record each, so that only a flood is folded.
const RECORDED_SINGLY: u32 = 10;

/// The denials of the current window, by a keyed hash of all but their time, process id and client port.
#[derive(Default)]
pub(crate) struct Folds {
    denials: HashMap<u64, Fold>,
    bytes: usize,
}

#[derive(Default)]
struct Fold {
    recorded: u32,
    repeats: Option<Repeats>,
}

struct Repeats {
    /// The body of the first one's event.
    body: Vec<u8>,
    count: u64,
    start_time: u64,
    end_time: u64,
}

impl Folds {
    /// Counts a repeated denial, in at most `room` more bytes. Returns false if the record needs a line of its own.
    pub(crate) fn absorb(&mut self, record: &Record<'_>, time: u64, room: usize, limits: &Limits) -> bool {
        if !matches!(record.outcome, Outcome::Denied | Outcome::Suspicious)
            || matches!(record.activity, Activity::Finding(..))
        {
            return false;
        }
        let key = self.key(record);
        if !self.denials.contains_key(&key) && limits.check(AUDIT_FOLDS, self.denials.len() + 1).is_err() {
            return false;
        }
        let fold = self.denials.entry(key).or_default();
        if fold.recorded < RECORDED_SINGLY {
            fold.recorded += 1;
            return false;
        }
        if let Some(repeats) = &mut fold.repeats {
            repeats.count += 1;
            repeats.end_time = time;
            return true;
        }
        let mut body = Vec::new();
        ocsf::record(record, Progress::Decided, &mut body);
        if body.capacity() > room {
            return false;
        }
        self.bytes += body.capacity();
        fold.repeats = Some(Repeats { body, count: 1, start_time: time, end_time: time });
        true
    }

    fn key(&self, record: &Record<'_>) -> u64 {
        let request = ocsf::request(record).map(|it| (it.method, it.tls, it.target.path(), it.status));
        let caller = record.programs.first().map(|caller| (&caller.path, &caller.sha256));
        let parent = record.programs.get(1).map(|parent| &parent.path);
        let query = match record.activity {
            Activity::DnsQuery { name, record_type } => Some((name.as_str(), record_type)),
            _ => None,
        };
        let what = (discriminant(&record.activity), record.destination, request, query);
        let why = (record.outcome, record.rule, record.cause.map(ToString::to_string));
        self.denials.hasher().hash_one((record.source.ip(), caller, parent, what, why))
    }

    /// Ends the window and writes its counts. A denial that was repeated stays folded in the next window.
    pub(crate) fn flush(&mut self, encoder: &Encoder, out: &mut Vec<u8>) {
        self.denials.retain(|_, fold| {
            let Some(Repeats { body, count, start_time, end_time }) = fold.repeats.take() else { return false };
            out.extend_from_slice(&body);
            let mut json = Json(out);
            json.raw(r#","count":"#).number(count);
            json.raw(r#","start_time":"#).number(start_time).raw(r#","end_time":"#).number(end_time);
            encoder.end(end_time, None, out);
            true
        });
        self.bytes = 0;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.denials.is_empty()
    }

    /// The memory that waiting counts hold.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}
