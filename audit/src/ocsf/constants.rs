//! These are the fixed fragments of traffic events: OCSF's classes, activities, severities and
//! dispositions, each as an id and a name.
//!
//! Macros concatenate them at compile time, so that writing one costs a single copy.

use crate::record::{Outcome, Severity};

/// Expands to the opening of an event in the Network Activity category, given its class, its
/// activity and its `type_uid`.
///
/// It stops before the value of `activity_name`, unless the last argument is `named`.
macro_rules! network {
    ($class:literal $class_name:literal, $activity:literal $activity_name:literal, $type:literal) => {
        concat!(
            r#"{"class_uid":"#,
            $class,
            r#","class_name":""#,
            $class_name,
            r#"","category_uid":4,"category_name":"Network Activity","type_uid":"#,
            $type,
            r#","type_name":""#,
            $class_name,
            ": ",
            $activity_name,
            r#"","activity_id":"#,
            $activity,
            r#","activity_name":"#
        )
    };
    ($class:literal $class_name:literal, $activity:literal $activity_name:literal, $type:literal, named) => {
        concat!(network!($class $class_name, $activity $activity_name, $type), '"', $activity_name, '"')
    };
}

/// Expands each `"key" = id "name"` to `,"key_id":id,"key":"name"`.
macro_rules! enum_fields {
    ($($key:literal = $id:literal $name:literal),*) => {
        concat!($(r#",""#, $key, r#"_id":"#, $id, r#",""#, $key, r#"":""#, $name, r#"""#),*)
    };
}

/// Each of these opens the event for one kind of activity.
pub(super) const CONNECTION_OPEN: &str = network!(4001 "Network Activity", 1 "Open", 400101, named);
pub(super) const CONNECTION_RESET: &str =
    network!(4001 "Network Activity", 3 "Reset", 400103, named);
pub(super) const CONNECTION_FAIL: &str = network!(4001 "Network Activity", 4 "Fail", 400104, named);
pub(super) const CONNECTION_TRAFFIC: &str =
    network!(4001 "Network Activity", 6 "Traffic", 400106, named);
pub(super) const DNS_QUERY: &str = network!(4003 "DNS Activity", 1 "Query", 400301, named);
pub(super) const FINDING: &str = concat!(
    r#"{"class_uid":2004,"class_name":"Detection Finding","#,
    r#""category_uid":2,"category_name":"Findings","#,
    r#""activity_id":1,"activity_name":"Create","#,
    r#""type_uid":200401,"type_name":"Detection Finding: Create""#
);
/// This opens the event for an HTTP method that OCSF does not list. The method must follow as a
/// string.
pub(super) const HTTP_OTHER: &str = network!(4002 "HTTP Activity", 99 "Other", 400299);

/// Returns the opening of a request's event, if its method is one of the nine that OCSF lists.
pub(super) fn http_opening(method: &str) -> Option<&'static str> {
    Some(match method {
        "CONNECT" => network!(4002 "HTTP Activity", 1 "Connect", 400201, named),
        "DELETE" => network!(4002 "HTTP Activity", 2 "Delete", 400202, named),
        "GET" => network!(4002 "HTTP Activity", 3 "Get", 400203, named),
        "HEAD" => network!(4002 "HTTP Activity", 4 "Head", 400204, named),
        "OPTIONS" => network!(4002 "HTTP Activity", 5 "Options", 400205, named),
        "POST" => network!(4002 "HTTP Activity", 6 "Post", 400206, named),
        "PUT" => network!(4002 "HTTP Activity", 7 "Put", 400207, named),
        "TRACE" => network!(4002 "HTTP Activity", 8 "Trace", 400208, named),
        "PATCH" => network!(4002 "HTTP Activity", 9 "Patch", 400209, named),
        _ => return None,
    })
}

/// Returns the severity, status, action and disposition of finished traffic.
#[rustfmt::skip]
pub(super) fn outcome_fields(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Allowed => enum_fields!(
            "severity" = 1 "Informational", "status" = 1 "Success",
            "action" = 1 "Allowed", "disposition" = 1 "Allowed"
        ),
        Outcome::Violation => enum_fields!(
            "severity" = 3 "Medium", "status" = 1 "Success",
            "action" = 1 "Allowed", "disposition" = 15 "Detected"
        ),
        Outcome::Denied => enum_fields!(
            "severity" = 3 "Medium", "status" = 2 "Failure",
            "action" = 2 "Denied", "disposition" = 2 "Blocked"
        ),
        Outcome::Suspicious => enum_fields!(
            "severity" = 4 "High", "status" = 2 "Failure",
            "action" = 2 "Denied", "disposition" = 2 "Blocked"
        ),
        Outcome::Failed => enum_fields!(
            "severity" = 2 "Low", "status" = 2 "Failure",
            "action" = 1 "Allowed", "disposition" = 1 "Allowed"
        ),
    }
}

/// Returns the same fields for allowed traffic that has not finished.
#[rustfmt::skip]
pub(super) fn in_progress_fields(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Violation => enum_fields!(
            "severity" = 3 "Medium", "status" = 99 "In Progress",
            "action" = 1 "Allowed", "disposition" = 15 "Detected"
        ),
        _ => enum_fields!(
            "severity" = 1 "Informational", "status" = 99 "In Progress",
            "action" = 1 "Allowed", "disposition" = 1 "Allowed"
        ),
    }
}

/// Returns the severity fields of a finding.
pub(super) fn severity_fields(severity: Severity) -> &'static str {
    match severity {
        Severity::Informational => enum_fields!("severity" = 1 "Informational"),
        Severity::Low => enum_fields!("severity" = 2 "Low"),
        Severity::Medium => enum_fields!("severity" = 3 "Medium"),
        Severity::High => enum_fields!("severity" = 4 "High"),
    }
}

/// Returns the confidence fields of a finding, which are empty if it has none.
pub(super) fn confidence_fields(confidence: Option<Severity>) -> &'static str {
    match confidence {
        None => "",
        Some(Severity::Informational | Severity::Low) => enum_fields!("confidence" = 1 "Low"),
        Some(Severity::Medium) => enum_fields!("confidence" = 2 "Medium"),
        Some(Severity::High) => enum_fields!("confidence" = 3 "High"),
    }
}
