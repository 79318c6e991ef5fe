//! Proposals, and the editing of a policy's text.

use weir_advisor::{Submission, add_entry};
use weir_limits::Settings;
use weir_policy::Policy;

/// The input is a policy, a NUL, and the body of a proposal.
pub(crate) fn proposal(input: &[u8]) {
    let load = |text: &str| Policy::parse("fuzz.yaml", text.as_bytes(), &Settings::default());
    let Some((text, body)) = str::from_utf8(input).ok().and_then(|input| input.split_once('\0')) else { return };
    let (Ok(submission), Ok(before)) = (Submission::parse(body.as_bytes(), "/bin/agent"), load(text)) else { return };
    assert!(submission.intent.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    for entry in submission.entries.iter().filter(|entry| entry.validate_proposal().is_ok()) {
        let Ok(amended) = add_entry(text, entry) else { continue };
        assert!(amended.added.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
        // What does not load is never put in force. What does has lost nothing, and opens only what was shown.
        let Ok(after) = load(&amended.text) else { continue };
        let (was, is) = (before.destinations(), after.destinations());
        assert!(was.iter().all(|destination| is.contains(destination)), "{}", amended.text);
        let ports: Vec<_> = entry.endpoints.iter().flat_map(|endpoint| &endpoint.ports).collect();
        assert!(is.len() <= was.len() + ports.len() && after.settings().memory() == before.settings().memory());
        assert!(after.ports().iter().all(|port| ports.contains(&port) || before.ports().contains(port)));
    }
}
