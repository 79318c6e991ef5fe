//! These tests check the limits of the JSON reader, and the ambiguous texts that it rejects.

use weir_limits::rpc::JSON_DEPTH;

use super::*;

fn parse(text: &str) -> Result<Json<'_>, ContentError> {
    Json::parse(text.as_bytes(), &Limits::default())
}

#[test]
fn json_nesting_is_bounded() {
    // Arrays and objects alternate, two levels at a time. An odd depth has one more array in the
    // middle.
    let nested = |depth: usize| {
        let innermost = if depth % 2 == 1 { "[]" } else { "0" };
        "[{\"a\":".repeat(depth / 2) + innermost + &"}]".repeat(depth / 2)
    };
    // The default limit is 100 levels.
    assert!(parse(&nested(100)).is_ok());
    let Err(ContentError::Limit(exceeded)) = parse(&nested(101)) else {
        panic!("no limit was exceeded")
    };
    assert_eq!(exceeded.limit(), JSON_DEPTH);
}

#[test]
fn a_batch_is_bounded() {
    let count = |items| {
        parse(&format!("{:?}", vec![0; items]))?.parse_batch(&Limits::default(), |_| Ok(()))
    };
    // The default limit is 1024 items, and a batch may not be empty.
    assert_eq!(count(1024).unwrap().len(), 1024);
    assert!(
        matches!(count(1025), Err(ContentError::Limit(exceeded)) if exceeded.limit() == BATCH_ITEMS)
    );
    assert!(matches!(count(0), Err(ContentError::Expected(_))));
}

#[test]
fn only_one_strict_json_value_is_accepted() {
    for text in [
        "",
        "{} {}",
        "\u{feff}{}",
        "{/**/}",
        "[1,]",
        "NaN",
        "{'a':1}",
        // This escape is half of a surrogate pair.
        r#""\ud800""#,
        "[01]",
    ] {
        assert_eq!(parse(text), Err(ContentError::Json), "{text}");
    }
    assert_eq!(
        Json::parse(b"\"\xff\"", &Limits::default()),
        Err(ContentError::Json)
    );
}

#[test]
fn duplicate_keys_are_rejected_at_any_depth_and_in_any_spelling() {
    for text in [r#"{"a":1,"b":2,"a":1}"#, r#"[{"x":{"a":1,"\u0061":2}}]"#] {
        assert_eq!(parse(text), Err(ContentError::AmbiguousKey), "{text}");
    }
    // A key may recur in another object, and keys that differ in case are not duplicates.
    assert!(parse(r#"{"a":{"a":1,"b":1},"b":{"a":1},"A":0}"#).is_ok());
}

#[test]
fn lookalikes_of_a_requested_key_are_rejected() {
    // U+017F is the long s, which Go's parser folds to `s`. A parser in C stops at the NUL.
    for key in ["Params", "param\u{17f}", "params\\u0000x"] {
        let text = format!(r#"{{"params":1,"{key}":2}}"#);
        assert_eq!(
            parse(&text).unwrap().members(["params"]),
            Err(ContentError::AmbiguousKey),
            "{key}"
        );
    }
    // `X` and `x` look alike, but are accepted because neither resembles a requested key.
    let [found, missing] = parse(r#" {"p\u0061rams" : "a\nb" , "X":1,"x":2} "#)
        .unwrap()
        .members(["params", "y"])
        .unwrap();
    assert_eq!(found.unwrap().string().unwrap(), "a\nb");
    assert_eq!(missing, None);
}
