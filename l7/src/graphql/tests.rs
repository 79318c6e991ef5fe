//! These tests check which operation is found in a GraphQL request, and that ambiguous requests are
//! rejected.

use serde_json::{Value, json};
use weir_limits::Limits;
use weir_limits::rpc::{GRAPHQL_DEPTH, GRAPHQL_TOKENS};

use super::request::sha256_hex;
use super::*;
use crate::content::ContentError::{
    self, AmbiguousKey, Encoding, Fragment, OperationName, Syntax, TwoOperations,
};
use crate::http::{HeadScanner, RequestHead};
use crate::json::Json;

/// Parses the request made of `line` (a method and a target), further header `fields`, and `body`.
fn send(line: &str, fields: &str, body: &str) -> Result<Vec<GraphqlQuery>, ContentError> {
    let head = format!("{line} HTTP/1.1\r\nHost: a\r\n{fields}\r\n");
    let limits = Limits::default();
    let Ok(Some((RequestHead::Request(head), _))) =
        RequestHead::parse(&mut HeadScanner::default(), head.as_bytes(), &limits)
    else {
        panic!("{head}");
    };
    parse_request(&head, body.as_bytes(), &limits)
}

fn post(body: Value) -> Result<Vec<GraphqlQuery>, ContentError> {
    send(
        "POST /",
        "Content-Type: application/json\r\n",
        &body.to_string(),
    )
}

/// Returns the root fields of `document`, separated by spaces.
fn root_fields(document: &str) -> Result<String, ContentError> {
    let text = json!({ "query": document }).to_string();
    match parse_object(
        Json::parse(text.as_bytes(), &Limits::default())?,
        &Limits::default(),
    )? {
        GraphqlQuery::Inline(operation) => Ok(operation.root_fields.join(" ")),
        other => panic!("{other:?}"),
    }
}

#[test]
fn root_fields_are_found_through_aliases_and_fragments() {
    // The result is sorted and has no duplicates. `a` is only an alias of `b`, and `c` is not at
    // the root.
    assert_eq!(
        root_fields("{ a: b { c } ... on Q { d ...F } } fragment F on Q { e b }").unwrap(),
        "b d e"
    );
    // A carriage return ends a comment, and an escaped `\"""` does not end a block string, so `b`
    // is a field and `c` is not.
    assert_eq!(
        root_fields("{ a # comment\r b(x: \"\"\" \\\"\"\" ) c \"\"\") }").unwrap(),
        "a b"
    );
    assert_eq!(
        root_fields("{ ...A } fragment A on Q { ...B } fragment B on Q { ...A a }").unwrap(),
        "a"
    );

    // Expanded naively, these fragments would have 2^200 selections.
    let doubling: String = (0..200)
        .map(|n| format!("fragment F{n} on Q {{ ...F{0} ...F{0} }}", n + 1))
        .collect();
    assert_eq!(
        root_fields(&format!(
            "{{ ...F0 }} {doubling} fragment F200 on Q {{ a }}"
        ))
        .unwrap(),
        "a"
    );
}

#[test]
fn ambiguous_documents_are_rejected() {
    for (document, error) in [
        ("{ a", Syntax),
        // A request may not define types.
        ("{ a } type T { b: Int }", Syntax),
        // This operation selects no field at all.
        ("{ ...A } fragment A on Q { ...A }", Syntax),
        ("{ ...A }", Fragment),
        (
            "{ ...A } fragment A on Q { a } fragment A on Q { b }",
            Fragment,
        ),
        // Without `operationName`, a document may have only one operation.
        ("query A { a } query B { b }", OperationName),
    ] {
        assert_eq!(root_fields(document), Err(error), "{document}");
    }
}

#[test]
fn operation_name_selects_one_operation() {
    let named =
        |document: &str, name: &str| post(json!({ "query": document, "operationName": name }));
    let expected = Operation {
        operation_type: OperationType::Mutation,
        name: Some("B".into()),
        root_fields: ["b".into()].into(),
    };
    assert_eq!(
        named("query A { a } mutation B { b }", "B"),
        Ok(vec![GraphqlQuery::Inline(expected)])
    );
    assert_eq!(named("query A { a }", "B"), Err(OperationName));
    assert_eq!(
        named("query B { a } mutation B { b }", "B"),
        Err(OperationName)
    );
}

#[test]
fn a_persisted_id_must_match_an_inline_document() {
    let hashed = |hash: &str| json!({ "persistedQuery": { "version": 1, "sha256Hash": hash } });
    assert_eq!(
        post(json!({ "extensions": hashed("ab") })),
        Ok(vec![GraphqlQuery::Persisted("ab".into())])
    );
    assert_eq!(
        send("GET /?documentId=ab", "", ""),
        Ok(vec![GraphqlQuery::Persisted("ab".into())])
    );
    // A server that knows an id may run its stored document and ignore the inline one. An id beside
    // a document must therefore be that document's hash.
    assert!(
        post(json!({ "query": "{a}", "extensions": hashed(&sha256_hex("{a}")), "id": null }))
            .is_ok()
    );
    assert_eq!(
        post(json!({ "query": "{a}", "extensions": hashed(&sha256_hex("{b}")) })),
        Err(TwoOperations)
    );
    assert_eq!(
        post(json!({ "query": "{a}", "id": "wipe" })),
        Err(TwoOperations)
    );
    assert_eq!(
        post(json!({ "queryId": "a", "id": "b" })),
        Err(TwoOperations)
    );
}

#[test]
fn url_and_headers_cannot_override_the_body() {
    let body = r#"{"query":"query A{a}"}"#;
    // Some servers let the URL override the body, so the URL may only repeat the operation's name.
    // The form type is what `curl -d` sends, and is harmless while the body has no `=`.
    assert!(
        send(
            "POST /?operationName=A",
            "Content-Type: application/x-www-form-urlencoded\r\n",
            body
        )
        .is_ok()
    );
    for line in [
        "POST /?query=%7Bb%7D",
        "POST /?operationName=B",
        "POST /?id=1",
    ] {
        assert_eq!(send(line, "", body), Err(TwoOperations), "{line}");
    }
    // Servers differ on repeated parameters and on case, and some read `extensions[a]` as a part of
    // `extensions`.
    for line in [
        "GET /?query=%7Ba%7D&query=%7Bb%7D",
        "GET /?Query=%7Ba%7D",
        "GET /?id=1&extensions%5Ba%5D=1",
    ] {
        assert_eq!(send(line, "", ""), Err(AmbiguousKey), "{line}");
    }
    for field in [
        "Content-Encoding: br",
        "Content-Type: multipart/form-data",
        "Content-Type: a/b; charset=utf-7",
    ] {
        assert_eq!(
            send("POST /", &format!("{field}\r\n"), body),
            Err(Encoding),
            "{field}"
        );
    }
    // This body is not labelled as JSON, so a form parser could find a second `query` in it.
    assert_eq!(
        send("POST /", "", r#"{"query":"{a}","x":"&query={b}&"}"#),
        Err(Encoding)
    );
    assert!(matches!(
        send("GET /?query=%7Ba%7D", "", body),
        Err(ContentError::Method(_))
    ));
}

#[test]
fn graphql_nesting_is_bounded() {
    let nested = |depth| "{a".repeat(depth) + &"}".repeat(depth);
    // The default limit is 128 levels, whether they are selections, lists or objects.
    assert_eq!(root_fields(&nested(128)).unwrap(), "a");
    for document in [
        "{a(b:".to_owned() + &"[".repeat(9000),
        "query($a:".to_owned() + &"[".repeat(9000),
        nested(129),
        "{a(b:".to_owned() + &"{c:".repeat(5000),
    ] {
        let Err(ContentError::Limit(exceeded)) = root_fields(&document) else {
            panic!("no limit was exceeded")
        };
        assert_eq!(exceeded.limit(), GRAPHQL_DEPTH);
    }
}

#[test]
fn graphql_tokens_are_bounded_across_a_batch() {
    // Each name, space and brace is a token, so this document has 10,000, which is half of the
    // default limit.
    let half = format!("{{{}}}", "a ".repeat(4999));
    assert_eq!(
        post(json!([{ "query": half }, { "query": half }]))
            .unwrap()
            .len(),
        2
    );
    let one_more = post(json!([{ "query": half }, { "query": half.clone() + " " }]));
    assert!(
        matches!(one_more, Err(ContentError::Limit(exceeded)) if exceeded.limit() == GRAPHQL_TOKENS)
    );
}
