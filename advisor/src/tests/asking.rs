//! These tests cover `--ask`, under which a denied request waits for the operator's answer.

use tokio::time::Instant;

use super::*;
use crate::Answer;

/// Asks about `missing`, answers as the operator, and returns the answer that the waiting request
/// received.
async fn ask_and_answer(advisor: &Advisor, missing: &MissingRule, answer: Answer) -> Answer {
    let operator = async {
        advisor
            .answer(&advisor.questions()[0].id, answer)
            .await
            .unwrap()
    };
    // With `biased`, the request is polled first, so its question exists when the operator looks.
    let (received, _message) = tokio::join!(biased; advisor.ask(missing, "no rule"), operator);
    received.unwrap()
}

#[tokio::test]
async fn only_always_changes_the_policy() {
    let (advisor, store) = new_advisor("# mine\nversion: 1\n", &[]);
    let missing = missing_rule("POST a.test/mcp", &mcp_call("tools/call", "search"));
    for answer in [Answer::Once, Answer::No("not now".into())] {
        assert_eq!(
            ask_and_answer(&advisor, &missing, answer.clone()).await,
            answer
        );
        assert_eq!(&*store.text(), "# mine\nversion: 1\n");
    }

    ask_and_answer(&advisor, &missing, Answer::Always).await;
    assert!(store.text().starts_with("# mine\n"));
    assert!(allows(
        &store.text(),
        "POST a.test/mcp",
        &mcp_call("tools/call", "search")
    ));
    assert!(!allows(
        &store.text(),
        "POST a.test/mcp",
        &mcp_call("tools/call", "send")
    ));
    assert!(advisor.questions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn waiting_requests_have_a_budget_and_a_timeout() {
    let (advisor, _) = new_advisor("", &[("advisor.held_requests", "2")]);
    let missing = missing_rule("GET a.test/", "");
    let started = Instant::now();
    let ask_until_error = async || {
        let exceeded = advisor.ask(&missing, "no rule").await.unwrap_err();
        (exceeded.limit().id(), started.elapsed().as_secs())
    };

    // Two requests wait for the default of 120 seconds. The third exceeds the budget, and fails at
    // once.
    let timed_out = ("advisor.answer_wait", 120);
    assert_eq!(
        tokio::join!(biased; ask_until_error(), ask_until_error(), ask_until_error()),
        (timed_out, timed_out, ("advisor.held_requests", 0))
    );
    assert!(advisor.questions().is_empty());
    // The requests that timed out have left the budget, so another one may wait.
    assert_eq!(
        ask_and_answer(&advisor, &missing, Answer::Once).await,
        Answer::Once
    );
}
