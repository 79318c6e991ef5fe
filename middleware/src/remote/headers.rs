//! Decides which request headers a service sees, and applies the header mutations that it returns.

use http::HeaderName;
use weir_l7::http::Fields;
use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::{ExistingHeaderAction, HeaderMutation, HttpHeader, WriteHeader};

use crate::error::MutationError;

/// The headers that a service can neither see nor change: credentials, routing and framing. The
/// headers that `Connection` names were removed when the head was parsed.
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
/// The prefix of the only headers that a service may write.
const WRITABLE_PREFIX: &str = "x-openshell-middleware-";

fn is_protected(name: &str) -> bool {
    PROTECTED.contains(&name)
        || PROTECTED_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

/// Returns the headers to send to a service: the unprotected ones, in order, with their names in
/// lower case.
pub(super) fn visible_headers(fields: &Fields) -> Vec<HttpHeader> {
    let mut headers = Vec::new();
    for (name, value) in fields.iter() {
        let name = name.to_ascii_lowercase();
        if !is_protected(&name) {
            headers.push(HttpHeader {
                name,
                value: String::from_utf8_lossy(value.trim_ascii()).into(),
            });
        }
    }
    headers
}

/// Applies `mutations` in order to a copy of `fields`. Returns `None` if the result equals
/// `fields`.
pub(crate) fn apply_mutations(
    fields: &Fields,
    mutations: &[HeaderMutation],
) -> Result<Option<Fields>, MutationError> {
    if mutations.is_empty() {
        return Ok(None);
    }
    let mut changed = fields.clone();
    for mutation in mutations {
        match mutation
            .operation
            .as_ref()
            .ok_or(MutationError::MissingOperation)?
        {
            Operation::Remove(removal) => {
                changed.remove(parse_unprotected_name(&removal.name)?.as_str())
            }
            Operation::Write(header) => write_header(&mut changed, header)?,
        }
    }
    Ok(if changed == *fields {
        None
    } else {
        Some(changed)
    })
}

fn write_header(fields: &mut Fields, header: &WriteHeader) -> Result<(), MutationError> {
    let name = parse_unprotected_name(&header.name)?;
    let name = name.as_str();
    let value = header.value.as_bytes();
    if !name.starts_with(WRITABLE_PREFIX) {
        return Err(MutationError::WrongPrefix);
    }
    let written = match header.on_existing() {
        ExistingHeaderAction::Unspecified => return Err(MutationError::MissingAction),
        // The value is appended to an empty list only to validate it: an invalid one is an error
        // even if it is unused.
        ExistingHeaderAction::Skip if fields.get(name).is_some() => {
            Fields::default().append(name, value)
        }
        ExistingHeaderAction::Skip | ExistingHeaderAction::Append => fields.append(name, value),
        ExistingHeaderAction::Overwrite => fields.set(name, value),
    };
    written.map_err(|_| MutationError::InvalidText)
}

/// Parses a header name into lower case, and fails if the header is protected.
fn parse_unprotected_name(name: &str) -> Result<HeaderName, MutationError> {
    let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| MutationError::InvalidText)?;
    if is_protected(name.as_str()) {
        Err(MutationError::Protected)
    } else {
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use weir_proto::middleware::RemoveHeader;

    use super::*;

    fn fields(pairs: &[(&str, &str)]) -> Fields {
        let mut fields = Fields::default();
        for (name, value) in pairs {
            fields.append(name, value.as_bytes()).unwrap();
        }
        fields
    }

    fn write(name: &str, value: &str, on_existing: ExistingHeaderAction) -> HeaderMutation {
        let header = WriteHeader {
            name: name.into(),
            value: value.into(),
            on_existing: on_existing.into(),
        };
        HeaderMutation {
            operation: Some(Operation::Write(header)),
        }
    }

    fn remove(name: &str) -> HeaderMutation {
        HeaderMutation {
            operation: Some(Operation::Remove(RemoveHeader { name: name.into() })),
        }
    }

    #[test]
    fn mutations_apply_in_order() {
        use ExistingHeaderAction::{Append, Overwrite, Skip};
        let [a, b, c] = ["a", "b", "c"].map(|name| format!("{WRITABLE_PREFIX}{name}"));
        let before = fields(&[
            (&a, "1"),
            ("X-Gone", "1"),
            (&a, "2"),
            ("x-gone", "2"),
            (&b, "1"),
        ]);
        let mutations = [
            write(&a.to_uppercase(), "3", Overwrite),
            write(&b, "2", Skip),
            write(&b, "3\t4", Append),
            write(&c, "1", Skip),
            remove("X-GONE"),
        ];
        let after = fields(&[(&a, "3"), (&b, "1"), (&b, "3\t4"), (&c, "1")]);
        assert_eq!(apply_mutations(&before, &mutations), Ok(Some(after)));
        assert_eq!(apply_mutations(&before, &[remove("absent")]), Ok(None));
    }

    #[test]
    fn one_invalid_mutation_rejects_them_all() {
        use ExistingHeaderAction::{Append, Skip, Unspecified};
        let writable = format!("{WRITABLE_PREFIX}a");
        let protected =
            PROTECTED
                .into_iter()
                .chain(["X-Amz-Date", "X-OpenShell-Credentials", "HOST"]);
        for (mutation, error) in protected
            .map(|name| (remove(name), MutationError::Protected))
            .chain([
                (
                    write("Authorization", "x", Append),
                    MutationError::Protected,
                ),
                (write("x-api-key", "x", Append), MutationError::WrongPrefix),
                (
                    write(&writable, "x", Unspecified),
                    MutationError::MissingAction,
                ),
                (
                    write(&writable, "x\r\nHost: other", Append),
                    MutationError::InvalidText,
                ),
                (write(&writable, "\0", Skip), MutationError::InvalidText),
                (
                    write(&format!("{writable}: x"), "x", Append),
                    MutationError::InvalidText,
                ),
                (remove("host "), MutationError::InvalidText),
                (remove(""), MutationError::InvalidText),
                (HeaderMutation::default(), MutationError::MissingOperation),
            ])
        {
            assert_eq!(
                apply_mutations(&fields(&[(&writable, "1")]), &[remove("x"), mutation]),
                Err(error)
            );
        }
    }
}
