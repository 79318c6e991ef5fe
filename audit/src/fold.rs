//! This module folds the repeats of a denial into one event with a count, so that a client in a
//! retry loop cannot flood the log.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem::discriminant;

use weir_limits::Limits;
use weir_limits::process::AUDIT_FOLDS;

use crate::ocsf::encoder::Encoder;
use crate::ocsf::json::JsonWriter;
use crate::ocsf::traffic::{Progress, write_record};
use crate::record::{Activity, Outcome, Record};

/// This many occurrences of a denial get an event each, so that only a flood is folded.
const MAX_UNFOLDED: u32 = 10;

/// Tracks the denials of the current `audit.fold_window`. Each is keyed by a hash of everything
/// except its time, process id and client port.
#[derive(Default)]
pub(crate) struct DenialFolder {
    denials: HashMap<u64, TrackedDenial>,
    bytes: usize,
}

#[derive(Default)]
struct TrackedDenial {
    unfolded_count: u32,
    repeats: Option<Repeats>,
}

/// The occurrences of a denial that have been counted but not written.
struct Repeats {
    /// Holds the encoded body of the first repeat.
    body: Vec<u8>,
    count: u64,
    start_time: u64,
    end_time: u64,
}

impl DenialFolder {
    /// Counts `record` if it is a repeated denial, using at most `available_bytes` more memory. It
    /// returns false if the record needs an event of its own.
    pub(crate) fn try_fold(
        &mut self,
        record: &Record<'_>,
        time: u64,
        available_bytes: usize,
        limits: &Limits,
    ) -> bool {
        if !matches!(record.outcome, Outcome::Denied | Outcome::Suspicious)
            || matches!(record.activity, Activity::Finding(..))
        {
            return false;
        }

        let key = self.key(record);
        if !self.denials.contains_key(&key)
            && limits.check(AUDIT_FOLDS, self.denials.len() + 1).is_err()
        {
            return false;
        }
        let denial = self.denials.entry(key).or_default();
        if denial.unfolded_count < MAX_UNFOLDED {
            denial.unfolded_count += 1;
            return false;
        }

        if let Some(repeats) = &mut denial.repeats {
            repeats.count += 1;
            repeats.end_time = time;
            return true;
        }
        let mut body = Vec::new();
        write_record(record, Progress::Decided, &mut body);
        if body.capacity() > available_bytes {
            return false;
        }
        self.bytes += body.capacity();
        denial.repeats = Some(Repeats {
            body,
            count: 1,
            start_time: time,
            end_time: time,
        });
        true
    }

    /// Hashes what makes two denials the same. The hasher has a random key, so a client cannot
    /// craft collisions.
    fn key(&self, record: &Record<'_>) -> u64 {
        let request = record.request().map(|request| {
            (
                request.method,
                request.tls,
                request.target.path(),
                request.status,
            )
        });
        let caller = record
            .programs
            .first()
            .map(|caller| (&caller.path, &caller.sha256));
        let parent = record.programs.get(1).map(|parent| &parent.path);
        let query = match record.activity {
            Activity::DnsQuery { name, record_type } => Some((name.as_str(), record_type)),
            _ => None,
        };
        let attempt = (
            discriminant(&record.activity),
            record.destination,
            request,
            query,
        );
        let decision = (
            record.outcome,
            record.rule,
            record.cause.map(ToString::to_string),
        );
        self.denials
            .hasher()
            .hash_one((record.source.ip(), caller, parent, attempt, decision))
    }

    /// Ends the window, and appends an event for each count to `out`. A denial that was repeated
    /// stays folded in the next window.
    pub(crate) fn flush(&mut self, encoder: &Encoder, out: &mut Vec<u8>) {
        self.denials.retain(|_, denial| {
            let Some(Repeats {
                body,
                count,
                start_time,
                end_time,
            }) = denial.repeats.take()
            else {
                return false;
            };
            out.extend_from_slice(&body);
            let mut json = JsonWriter(out);
            json.raw(r#","count":"#).number(count);
            json.raw(r#","start_time":"#)
                .number(start_time)
                .raw(r#","end_time":"#)
                .number(end_time);
            encoder.finish_event(end_time, None, out);
            true
        });
        self.bytes = 0;
    }

    /// Returns whether no denial is being tracked.
    pub(crate) fn is_empty(&self) -> bool {
        self.denials.is_empty()
    }

    /// Returns the memory that the unwritten counts use.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}
