//! Decodes and validates a service's results.
//!
//! Each field is counted and measured before it is decoded, so that a short message cannot expand
//! into a large value. Of the text that a service writes, only a valid `reason_code` is kept for
//! logs and errors.

use bytes::Bytes;
use prost::Message;
use weir_audit::{Finding, Severity};
use weir_l7::protobuf::{MalformedProtobufError, RawField};
use weir_limits::middleware::{
    FINDING_BYTES, FINDINGS, METADATA_BYTES, METADATA_ENTRIES, MUTATION_BYTES,
    MUTATION_ENCODED_BYTES, MUTATIONS, REASON_BYTES, REASON_CODE_BYTES,
};
use weir_limits::{Exceeded, Limit, Limits};
use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::{
    Decision, Finding as ServiceFinding, HeaderMutation, HttpRequestResult, WebSocketMessageResult,
    WebSocketPreflightAction, WebSocketPreflightDecision,
};

use crate::error::{GrpcError, StageError};
use crate::verdict::{StageResult, StageVerdict};

const MALFORMED: StageError = StageError::Call(GrpcError::Malformed);

/// The numbers, from middleware.proto, of the fields that have limits in one type of result.
struct LimitedFields {
    reason: usize,
    reason_code: usize,
    findings: usize,
    metadata: usize,
    mutations: Option<usize>,
}

const REQUEST_FIELDS: LimitedFields = LimitedFields {
    reason: 2,
    reason_code: 8,
    findings: 6,
    metadata: 7,
    mutations: Some(5),
};
const PREFLIGHT_FIELDS: LimitedFields = LimitedFields {
    reason: 2,
    reason_code: 3,
    findings: 4,
    metadata: 5,
    mutations: None,
};
const MESSAGE_FIELDS: LimitedFields = LimitedFields {
    reason: 5,
    reason_code: 6,
    findings: 7,
    metadata: 8,
    mutations: None,
};

/// The number of `preflight_decision` in a `WebSocketSessionEventResult`.
const PREFLIGHT_DECISION: usize = 1;
/// The number of `message_result` in a `WebSocketSessionEventResult`.
const MESSAGE_RESULT: usize = 2;

/// Decodes the results of one service.
pub(super) struct ResultDecoder<'a> {
    pub(super) service_name: &'a str,
    pub(super) limits: &'a Limits,
}

/// A message that was decoded within the limits on its fields.
struct Decoded<M> {
    message: M,
    /// The limit that the mutations exceeded, if any. It is an error only if they are to be
    /// applied, so that a denial still counts as a denial.
    mutations_exceeded: Option<Exceeded>,
}

/// The running totals of one result's repeated fields.
#[derive(Default)]
struct FieldTotals {
    findings: usize,
    metadata_entries: usize,
    metadata_bytes: usize,
    mutations: usize,
    mutation_bytes: usize,
}

impl ResultDecoder<'_> {
    /// Decodes an `HttpRequestResult`.
    pub(super) fn decode_request_result(&self, bytes: Bytes) -> Result<StageResult, StageError> {
        let Decoded {
            message,
            mutations_exceeded,
        } = self.decode::<HttpRequestResult>(bytes, &REQUEST_FIELDS)?;
        let verdict = to_verdict(message.decision(), &message.reason_code)?;
        let mut result = self.new_result(verdict, &message.findings);
        if result.verdict != StageVerdict::Allow {
            return Ok(result);
        }

        if let Some(exceeded) = mutations_exceeded {
            return Err(exceeded.into());
        }
        self.limits.check(
            MUTATION_BYTES,
            message
                .header_mutations
                .iter()
                .map(mutation_text_bytes)
                .sum(),
        )?;
        result.mutations = message.header_mutations;

        if message.has_body {
            // The body is the only remaining slice of the result's buffer, so it takes over that
            // memory without a copy.
            let mut body = Vec::from(message.body);
            body.shrink_to_fit();
            result.replacement = Some(body);
        }
        Ok(result)
    }

    /// Decodes the `WebSocketSessionEventResult` that answers a preflight.
    pub(super) fn decode_preflight_result(&self, bytes: Bytes) -> Result<StageResult, StageError> {
        let bytes = session_result(bytes, PREFLIGHT_DECISION)?;
        let message = self
            .decode::<WebSocketPreflightDecision>(bytes, &PREFLIGHT_FIELDS)?
            .message;
        let reason_code = validate_reason_code(&message.reason_code)?;
        let verdict = match message.action() {
            WebSocketPreflightAction::Unspecified => return Err(StageError::MissingDecision),
            WebSocketPreflightAction::Inspect => StageVerdict::Allow,
            WebSocketPreflightAction::Skip => StageVerdict::Skip,
            WebSocketPreflightAction::Deny => StageVerdict::Deny {
                reason_code: reason_code.map(Box::from),
            },
        };
        Ok(self.new_result(verdict, &message.findings))
    }

    /// Decodes the `WebSocketSessionEventResult` that answers the message with the number
    /// `sequence`.
    pub(super) fn decode_message_result(
        &self,
        bytes: Bytes,
        sequence: u64,
    ) -> Result<StageResult, StageError> {
        let bytes = session_result(bytes, MESSAGE_RESULT)?;
        let message = self
            .decode::<WebSocketMessageResult>(bytes, &MESSAGE_FIELDS)?
            .message;
        if message.sequence != sequence {
            return Err(StageError::OutOfSequence);
        }
        let verdict = to_verdict(message.decision(), &message.reason_code)?;
        let mut result = self.new_result(verdict, &message.findings);
        if result.verdict == StageVerdict::Allow {
            result.replacement = match message.replacement {
                Some(Replacement::Binary(_)) => return Err(StageError::BinaryReplacement),
                Some(Replacement::Text(text)) => Some(text.into()),
                None => None,
            };
        }
        Ok(result)
    }

    /// Decodes a message one field at a time, checking the limits on each field first.
    fn decode<M: Message + Default>(
        &self,
        mut bytes: Bytes,
        limited: &LimitedFields,
    ) -> Result<Decoded<M>, StageError> {
        let limits = self.limits;
        let add = |total: &mut usize, amount: usize, limit: Limit| {
            *total += amount;
            limits.check(limit, *total)
        };
        let mut totals = FieldTotals::default();
        let mut message = M::default();
        let mut mutations_exceeded = None;

        while let Some(RawField {
            number,
            encoded,
            value,
        }) = RawField::split_first(&mut bytes)?
        {
            if number == limited.reason {
                limits.check(REASON_BYTES, value.len())?;
            } else if number == limited.reason_code {
                limits.check(REASON_CODE_BYTES, value.len())?;
            } else if number == limited.findings {
                add(&mut totals.findings, 1, FINDINGS)?;
                limits.check(FINDING_BYTES, value.len())?;
            } else if number == limited.metadata {
                add(&mut totals.metadata_entries, 1, METADATA_ENTRIES)?;
                add(
                    &mut totals.metadata_bytes,
                    total_value_bytes(value)?,
                    METADATA_BYTES,
                )?;
            } else if Some(number) == limited.mutations {
                if mutations_exceeded.is_none() {
                    mutations_exceeded = add(&mut totals.mutations, 1, MUTATIONS)
                        .and_then(|()| {
                            add(
                                &mut totals.mutation_bytes,
                                value.len(),
                                MUTATION_ENCODED_BYTES,
                            )
                        })
                        .err();
                }
                if mutations_exceeded.is_some() {
                    continue;
                }
            }
            message.merge(encoded).map_err(|_| MALFORMED)?;
        }
        Ok(Decoded {
            message,
            mutations_exceeded,
        })
    }

    fn new_result(&self, verdict: StageVerdict, findings: &[ServiceFinding]) -> StageResult {
        let findings = findings
            .iter()
            .map(|finding| self.to_audit_finding(finding))
            .collect();
        StageResult {
            verdict,
            findings,
            ..StageResult::default()
        }
    }

    /// Keeps only the count and one of three severities, so that the service's text does not reach
    /// the audit log.
    fn to_audit_finding(&self, finding: &ServiceFinding) -> Finding {
        let severity = match finding.severity.as_str() {
            "low" => Severity::Low,
            "high" => Severity::High,
            _ => Severity::Medium,
        };
        Finding::new(
            format!("{}.finding", self.service_name),
            "External middleware finding",
            finding.count,
            severity,
        )
    }
}

fn to_verdict(decision: Decision, reason_code: &str) -> Result<StageVerdict, StageError> {
    let reason_code = validate_reason_code(reason_code)?;
    match decision {
        Decision::Unspecified => Err(StageError::MissingDecision),
        Decision::Allow => Ok(StageVerdict::Allow),
        Decision::Deny => Ok(StageVerdict::Deny {
            reason_code: reason_code.map(Box::from),
        }),
    }
}

/// Checks that `code` matches `[a-z][a-z0-9_]*`. Returns `None` if it is empty.
fn validate_reason_code(code: &str) -> Result<Option<&str>, StageError> {
    match code.as_bytes() {
        [] => Ok(None),
        [b'a'..=b'z', rest @ ..]
            if rest
                .iter()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) =>
        {
            Ok(Some(code))
        }
        _ => Err(StageError::InvalidReasonCode),
    }
}

fn mutation_text_bytes(mutation: &HeaderMutation) -> usize {
    match &mutation.operation {
        Some(Operation::Write(header)) => header.name.len() + header.value.len(),
        Some(Operation::Remove(header)) => header.name.len(),
        None => 0,
    }
}

/// Extracts the result from a `WebSocketSessionEventResult`. It must have exactly one, in the field
/// `expected`.
fn session_result(mut bytes: Bytes, expected: usize) -> Result<Bytes, StageError> {
    let mut result = None;
    while let Some(field) = RawField::split_first(&mut bytes)? {
        if !matches!(field.number, PREFLIGHT_DECISION | MESSAGE_RESULT) {
            continue;
        }
        if field.number != expected || result.is_some() {
            return Err(StageError::OutOfSequence);
        }
        result = Some(field.value);
    }
    result.ok_or(StageError::MissingDecision)
}

/// Returns the total size of the values in an encoded message, without their keys and lengths.
fn total_value_bytes(mut message: Bytes) -> Result<usize, StageError> {
    let mut total = 0;
    while let Some(field) = RawField::split_first(&mut message)? {
        total += field.value.len();
    }
    Ok(total)
}

impl From<MalformedProtobufError> for StageError {
    fn from(_: MalformedProtobufError) -> Self {
        MALFORMED
    }
}

#[cfg(test)]
mod tests;
