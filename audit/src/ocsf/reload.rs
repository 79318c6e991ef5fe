//! This module encodes the OCSF event for a reload of the configuration.
//!
//! Each configuration that a supervisor loads is a *generation*, and generations are numbered in
//! order.

use super::json::JsonWriter;

/// Writes the body of a reload's event. `generation` is the one now in force, and `failure` says
/// why the new one was rejected, if it was.
pub(crate) fn write_reload(generation: u64, failure: Option<&str>, out: &mut Vec<u8>) {
    let mut json = JsonWriter(out);
    json.raw(r#"{"class_uid":5019,"class_name":"Device Config State Change","category_uid":5,"#)
        .raw(r#""category_name":"Discovery","activity_id":1,"activity_name":"Log","#)
        .raw(r#""type_uid":501901,"#)
        .raw(r#""type_name":"Device Config State Change: Log","state_id":99"#);
    match failure {
        None => json
            .raw(r#","severity_id":1,"severity":"Informational","status_id":1,"status":"Success","#)
            .raw(r#""state":"Loaded","message":"a new generation is in force""#),
        Some(reason) => json
            .raw(r#","severity_id":3,"severity":"Medium","status_id":2,"status":"Failure","#)
            .raw(r#""state":"Refused","#)
            .raw(r#""message":"a reload did not apply in full","status_detail":"#)
            .text(reason),
    };
    json.raw(r#","unmapped":{"version":"#)
        .number(generation)
        .raw("}");
}
