//! The header fields that a service sees, and what it may do to them.

use http::HeaderName;
use weir_l7::http::Fields;
use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::{ExistingHeaderAction, HeaderMutation, HttpHeader, WriteHeader};

use crate::error::MutationError;

/// Credentials, routing and framing. What `Connection` names was removed when the head was read.
const PROTECTED: [&str; 13] = [
    "authorization",
    "connection",
    "content-length",
    "cookie",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const PROTECTED_PREFIXES: [&str; 2] = ["x-amz-", "x-openshell-credential"];
const WRITABLE_PREFIX: &str = "x-openshell-middleware-";

fn is_protected(name: &str) -> bool {
    PROTECTED.contains(&name) || PROTECTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

pub(crate) fn visible(fields: &Fields) -> Vec<HttpHeader> {
    let header = |(name, value): (&str, &[u8])| {
        let name = Some(name.to_ascii_lowercase()).filter(|name| !is_protected(name))?;
        Some(HttpHeader { name, value: String::from_utf8_lossy(value.trim_ascii()).into() })
    };
    fields.iter().filter_map(header).collect()
}

/// The fields once all of `mutations` have been applied, in order. `None` if that changes nothing.
pub(crate) fn mutated(fields: &Fields, mutations: &[HeaderMutation]) -> Result<Option<Fields>, MutationError> {
    if mutations.is_empty() {
        return Ok(None);
    }
    let mut changed = fields.clone();
    for mutation in mutations {
        match mutation.operation.as_ref().ok_or(MutationError::Empty)? {
            Operation::Remove(removal) => changed.remove(unprotected(&removal.name)?.as_str()),
            Operation::Write(header) => write(&mut changed, header)?,
        }
    }
    Ok(Some(changed).filter(|changed| changed != fields))
}

fn write(fields: &mut Fields, header: &WriteHeader) -> Result<(), MutationError> {
    let name = unprotected(&header.name)?;
    let (name, value) = (name.as_str(), header.value.as_bytes());
    if !name.starts_with(WRITABLE_PREFIX) {
        return Err(MutationError::Prefix);
    }
    let written = match header.on_existing() {
        ExistingHeaderAction::Unspecified => return Err(MutationError::Action),
        // A bad value is a fault even where it would not be used.
        ExistingHeaderAction::Skip if fields.get(name).is_some() => Fields::default().append(name, value),
        ExistingHeaderAction::Skip | ExistingHeaderAction::Append => fields.append(name, value),
        ExistingHeaderAction::Overwrite => fields.set(name, value),
    };
    written.map_err(|_| MutationError::Text)
}

/// In lower case.
fn unprotected(name: &str) -> Result<HeaderName, MutationError> {
    let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| MutationError::Text)?;
    if is_protected(name.as_str()) { Err(MutationError::Protected) } else { Ok(name) }
}

#[cfg(test)]
mod tests {
    use weir_proto::middleware::RemoveHeader;

    use super::*;

    fn fields(pairs: &[(&str, &str)]) -> Fields {
        let mut fields = Fields::default();
        pairs.iter().for_each(|(name, value)| fields.append(name, value.as_bytes()).unwrap());
        fields
    }

    fn write(name: &str, value: &str, on_existing: ExistingHeaderAction) -> HeaderMutation {
        let header = WriteHeader { name: name.into(), value: value.into(), on_existing: on_existing.into() };
        HeaderMutation { operation: Some(Operation::Write(header)) }
    }

    fn remove(name: &str) -> HeaderMutation {
        HeaderMutation { operation: Some(Operation::Remove(RemoveHeader { name: name.into() })) }
    }

    #[test]
    fn mutations_apply_in_order() {
        use ExistingHeaderAction::{Append, Overwrite, Skip};
        let [a, b, c] = ["a", "b", "c"].map(|name| format!("{WRITABLE_PREFIX}{name}"));
        let before = fields(&[(&a, "1"), ("X-Gone", "1"), (&a, "2"), ("x-gone", "2"), (&b, "1")]);
        let mutations = [
            write(&a.to_uppercase(), "3", Overwrite),
            write(&b, "2", Skip),
            write(&b, "3\t4", Append),
            write(&c, "1", Skip),
            remove("X-GONE"),
        ];
        let after = fields(&[(&a, "3"), (&b, "1"), (&b, "3\t4"), (&c, "1")]);
        assert_eq!(mutated(&before, &mutations), Ok(Some(after)));
        assert_eq!(mutated(&before, &[remove("absent")]), Ok(None));
    }

    #[test]
    fn one_invalid_mutation_rejects_them_all() {
        use ExistingHeaderAction::{Append, Skip, Unspecified};
        let own = format!("{WRITABLE_PREFIX}a");
        let protected = PROTECTED.into_iter().chain(["X-Amz-Date", "X-OpenShell-Credentials", "HOST"]);
        for (mutation, error) in protected.map(|name| (remove(name), MutationError::Protected)).chain([
            (write("Authorization", "x", Append), MutationError::Protected),
            (write("x-api-key", "x", Append), MutationError::Prefix),
            (write(&own, "x", Unspecified), MutationError::Action),
            (write(&own, "x\r\nHost: other", Append), MutationError::Text),
            (write(&own, "\0", Skip), MutationError::Text),
            (write(&format!("{own}: x"), "x", Append), MutationError::Text),
            (remove("host "), MutationError::Text),
            (remove(""), MutationError::Text),
            (HeaderMutation::default(), MutationError::Empty),
        ]) {
            assert_eq!(mutated(&fields(&[(&own, "1")]), &[remove("x"), mutation]), Err(error));
        }
    }
}
