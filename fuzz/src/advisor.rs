//! This fuzz target parses an agent's proposal, and adds it to the text of a policy.

use weir_advisor::{Submission, add_entry};
use weir_limits::Settings;
use weir_policy::Policy;

/// Checks that adding a proposal opens only what it asked for. The input is a policy, a NUL, and
/// the body of a proposal.
pub(crate) fn proposal(input: &[u8]) {
    let load = |text: &str| Policy::parse("fuzz.yaml", text.as_bytes(), &Settings::default());
    let Some((text, body)) = str::from_utf8(input)
        .ok()
        .and_then(|input| input.split_once('\0'))
    else {
        return;
    };
    let Ok(submission) = Submission::parse(body.as_bytes(), "/bin/agent") else {
        return;
    };
    let Ok(before) = load(text) else { return };
    assert!(
        submission
            .intent
            .bytes()
            .all(|byte| (b' '..=b'~').contains(&byte))
    );

    for entry in submission
        .entries
        .iter()
        .filter(|entry| entry.validate_proposal().is_ok())
    {
        let Ok(amended) = add_entry(text, entry) else {
            continue;
        };
        assert!(
            amended
                .added
                .bytes()
                .all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte))
        );

        // A text that does not load is never applied. One that loads must keep every destination,
        // and add only the proposed ones.
        let Ok(after) = load(&amended.text) else {
            continue;
        };
        let old_destinations = before.destinations();
        let new_destinations = after.destinations();
        assert!(
            old_destinations
                .iter()
                .all(|destination| new_destinations.contains(destination)),
            "{}",
            amended.text
        );
        let ports: Vec<_> = entry
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.ports)
            .collect();
        assert!(new_destinations.len() <= old_destinations.len() + ports.len());
        assert!(after.settings().memory() == before.settings().memory());
        assert!(
            after
                .ports()
                .iter()
                .all(|port| ports.contains(&port) || before.ports().contains(port))
        );
    }
}
