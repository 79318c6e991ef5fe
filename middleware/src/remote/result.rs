//! What a service says. Each field is counted and measured before it is decoded, so a short message can't become a
//! large value.

use bytes::Bytes;
use prost::Message;
use weir_audit::{Finding, Severity};
use weir_l7::protobuf::{MalformedProtobufError, RawField};
use weir_limits::middleware::{
    FINDING_BYTES, FINDINGS, METADATA_BYTES, METADATA_ENTRIES, MUTATION_BYTES, MUTATION_ENCODED_BYTES, MUTATIONS,
    REASON_BYTES, REASON_CODE_BYTES,
};
use weir_limits::{Exceeded, Limits};
use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::{
    Decision, Finding as Reported, HeaderMutation, HttpRequestResult, WebSocketMessageResult, WebSocketPreflightAction,
    WebSocketPreflightDecision,
};

use crate::error::{GrpcError, StageError};

const MALFORMED: StageError = StageError::Call(GrpcError::Malformed);

/// What one stage makes of a request, an upgrade or a message.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) ruling: Ruling,
    pub(crate) replacement: Option<Vec<u8>>,
    pub(crate) mutations: Vec<HeaderMutation>,
    pub(crate) findings: Vec<Finding>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Ruling {
    #[default]
    Allow,
    /// The stage has no interest in it.
    Skip,
    /// With a `reason_code`.
    Deny(Option<Box<str>>),
}

/// The numbers of a result's bounded fields.
struct Layout {
    reason: usize,
    code: usize,
    findings: usize,
    metadata: usize,
    mutations: Option<usize>,
}

const HTTP: Layout = Layout { reason: 2, code: 8, findings: 6, metadata: 7, mutations: Some(5) };
const PREFLIGHT: Layout = Layout { reason: 2, code: 3, findings: 4, metadata: 5, mutations: None };
const MESSAGE: Layout = Layout { reason: 5, code: 6, findings: 7, metadata: 8, mutations: None };

/// Reads the results of the service called `name`.
pub(crate) struct Reader<'a> {
    pub(crate) name: &'a str,
    pub(crate) limits: &'a Limits,
}

impl Reader<'_> {
    pub(crate) fn request(&self, bytes: Bytes) -> Result<Answer, StageError> {
        let (result, excess): (HttpRequestResult, _) = self.decode(bytes, &HTTP)?;
        let answer = self.answer(ruling(result.decision(), &result.reason_code)?, &result.findings);
        if answer.ruling != Ruling::Allow {
            return Ok(answer);
        }
        excess.map_or(Ok(()), Err)?;
        self.limits.check(MUTATION_BYTES, result.header_mutations.iter().map(text_length).sum())?;
        // The body is the last slice of the result, and so takes over its memory.
        let mut replacement = result.has_body.then(|| Vec::from(result.body));
        replacement.iter_mut().for_each(Vec::shrink_to_fit);
        Ok(Answer { replacement, mutations: result.header_mutations, ..answer })
    }

    pub(crate) fn preflight(&self, bytes: Bytes) -> Result<Answer, StageError> {
        let (result, _): (WebSocketPreflightDecision, _) = self.decode(variant(bytes, 1)?, &PREFLIGHT)?;
        let denial = ruling(Decision::Deny, &result.reason_code)?;
        let ruling = match result.action() {
            WebSocketPreflightAction::Unspecified => return Err(StageError::MissingDecision),
            WebSocketPreflightAction::Inspect => Ruling::Allow,
            WebSocketPreflightAction::Skip => Ruling::Skip,
            WebSocketPreflightAction::Deny => denial,
        };
        Ok(self.answer(ruling, &result.findings))
    }

    pub(crate) fn message(&self, bytes: Bytes, sequence: u64) -> Result<Answer, StageError> {
        let (result, _): (WebSocketMessageResult, _) = self.decode(variant(bytes, 2)?, &MESSAGE)?;
        if result.sequence != sequence {
            return Err(StageError::OutOfSequence);
        }
        let answer = self.answer(ruling(result.decision(), &result.reason_code)?, &result.findings);
        match result.replacement.filter(|_| answer.ruling == Ruling::Allow) {
            Some(Replacement::Binary(_)) => Err(StageError::BinaryReplacement),
            Some(Replacement::Text(text)) => Ok(Answer { replacement: Some(text.into()), ..answer }),
            None => Ok(answer),
        }
    }

    /// Also gives the bound that the mutations passed, which matters only if they are to be applied.
    fn decode<M: Message + Default>(
        &self,
        mut bytes: Bytes,
        layout: &Layout,
    ) -> Result<(M, Option<Exceeded>), StageError> {
        let (limits, mut message, mut excess) = (self.limits, M::default(), None);
        let [mut findings, mut entries, mut entry_bytes, mut mutations, mut mutation_bytes] = [0; 5];
        let add = |total: &mut usize, more: usize, limit| {
            *total += more;
            limits.check(limit, *total)
        };
        while let Some(RawField { number, encoded: whole, value }) = RawField::split_first(&mut bytes)? {
            if number == layout.reason {
                limits.check(REASON_BYTES, value.len())?;
            } else if number == layout.code {
                limits.check(REASON_CODE_BYTES, value.len())?;
            } else if number == layout.findings {
                add(&mut findings, 1, FINDINGS)?;
                limits.check(FINDING_BYTES, value.len())?;
            } else if number == layout.metadata {
                add(&mut entries, 1, METADATA_ENTRIES)?;
                add(&mut entry_bytes, contents(value)?, METADATA_BYTES)?;
            } else if Some(number) == layout.mutations {
                excess = excess
                    .or_else(|| add(&mut mutations, 1, MUTATIONS).err())
                    .or_else(|| add(&mut mutation_bytes, value.len(), MUTATION_ENCODED_BYTES).err());
                if excess.is_some() {
                    continue;
                }
            }
            message.merge(whole).map_err(|_| MALFORMED)?;
        }
        Ok((message, excess))
    }

    /// Of a finding only the count is kept, and one of three severities.
    fn answer(&self, ruling: Ruling, findings: &[Reported]) -> Answer {
        let found = |finding: &Reported| {
            let severity = match finding.severity.as_str() {
                "low" => Severity::Low,
                "high" => Severity::High,
                _ => Severity::Medium,
            };
            Finding::new(format!("{}.finding", self.name), "External middleware finding", finding.count, severity)
        };
        Answer { ruling, findings: findings.iter().map(found).collect(), ..Answer::default() }
    }
}

fn ruling(decision: Decision, code: &str) -> Result<Ruling, StageError> {
    let fits =
        |(place, byte): (usize, u8)| byte.is_ascii_lowercase() || place > 0 && matches!(byte, b'0'..=b'9' | b'_');
    match decision {
        _ if !code.bytes().enumerate().all(fits) => Err(StageError::InvalidReasonCode),
        Decision::Unspecified => Err(StageError::MissingDecision),
        Decision::Allow => Ok(Ruling::Allow),
        Decision::Deny => Ok(Ruling::Deny((!code.is_empty()).then(|| code.into()))),
    }
}

fn text_length(mutation: &HeaderMutation) -> usize {
    match &mutation.operation {
        Some(Operation::Write(header)) => header.name.len() + header.value.len(),
        Some(Operation::Remove(header)) => header.name.len(),
        None => 0,
    }
}

/// The one result in a session's answer, which must be of the kind that was asked for.
fn variant(mut bytes: Bytes, expected: usize) -> Result<Bytes, StageError> {
    let mut found = None;
    while let Some(field) = RawField::split_first(&mut bytes)? {
        if matches!(field.number, 1 | 2) && (field.number != expected || found.replace(field.value).is_some()) {
            return Err(StageError::OutOfSequence);
        }
    }
    found.ok_or(StageError::MissingDecision)
}

/// The size of all values in a message.
fn contents(mut bytes: Bytes) -> Result<usize, StageError> {
    std::iter::from_fn(|| RawField::split_first(&mut bytes).transpose()).map(|field| Ok(field?.value.len())).sum()
}

impl From<MalformedProtobufError> for StageError {
    fn from(_: MalformedProtobufError) -> Self {
        MALFORMED
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::envelope::opening;

    const ALLOW: &[u8] = b"\x08\x01";

    fn field(number: u8, value: &[u8]) -> Vec<u8> {
        [&opening(number, value.len()), value].concat()
    }

    fn read(parts: &[&[u8]]) -> Result<Ruling, StageError> {
        Ok(Reader { name: "guard", limits: &Limits::default() }.request(parts.concat().into())?.ruling)
    }

    fn limit_hit(parts: &[&[u8]]) -> Option<weir_limits::Limit> {
        read(parts).err().map(|fault| fault.exceeded().unwrap().limit())
    }

    #[test]
    fn padding_counts_towards_the_encoded_limits() {
        let padded = |length: usize| field(5, &field(15, &vec![0; length - 4]));
        assert_eq!(limit_hit(&[ALLOW, &padded(65_536)]), None);
        assert_eq!(limit_hit(&[ALLOW, &padded(65_537)]), Some(MUTATION_ENCODED_BYTES));
        assert_eq!(limit_hit(&[ALLOW, &field(7, &field(1, b"k")).repeat(65)]), Some(METADATA_ENTRIES));
    }

    #[test]
    fn a_denial_applies_even_with_too_many_mutations() {
        assert_eq!(read(&[&field(5, b"").repeat(100_000), b"\x08\x02"]), Ok(Ruling::Deny(None)));
    }

    #[test]
    fn malformed_protobuf_is_an_error() {
        for broken in
            [&b"\x08"[..], b"\x12\x05abc", b"\x0b\x0c", b"\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", b"\0\0"]
        {
            assert_eq!(read(&[ALLOW, broken]), Err(MALFORMED), "{broken:?}");
        }
        assert_eq!(read(&[b"\x08\x07"]), Err(StageError::MissingDecision));
        assert_eq!(
            read(&[ALLOW, b"\x79abcdefgh\x7dabcd\x78\x01"]),
            Ok(Ruling::Allow),
            "unknown fields are passed over"
        );
    }
}
