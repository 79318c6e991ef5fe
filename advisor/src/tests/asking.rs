use tokio::time::Instant;

use super::*;
use crate::Answer;

async fn answered(advisor: &Advisor, need: &Need, answer: Answer) -> Answer {
    let person = async { advisor.answer(&advisor.questions()[0].id, answer).await.unwrap() };
    tokio::join!(biased; advisor.ask(need, "why"), person).0.unwrap()
}

#[tokio::test]
async fn only_always_changes_the_policy() {
    let (advisor, book) = advisor("# mine\nversion: 1\n", &[]);
    let need = need("POST a.test/mcp", &call("tools/call", "search"));
    for answer in [Answer::Once, Answer::No("not now".into())] {
        assert_eq!(answered(&advisor, &need, answer.clone()).await, answer);
        assert_eq!(&*book.text(), "# mine\nversion: 1\n");
    }
    answered(&advisor, &need, Answer::Always).await;
    assert!(
        book.text().starts_with("# mine\n") && allows(&book.text(), "POST a.test/mcp", &call("tools/call", "search"))
    );
    assert!(!allows(&book.text(), "POST a.test/mcp", &call("tools/call", "send")));
    assert!(advisor.questions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn held_requests_have_a_budget_and_a_deadline() {
    let (advisor, _) = advisor("", &[("advisor.held_requests", "2")]);
    let (need, began) = (need("GET a.test/", ""), Instant::now());
    let ending = async || (advisor.ask(&need, "why").await.unwrap_err().limit().id(), began.elapsed().as_secs());
    let late = ("advisor.answer_wait", 120);
    assert_eq!(tokio::join!(biased; ending(), ending(), ending()), (late, late, ("advisor.held_requests", 0)));
    assert!(advisor.questions().is_empty());
    assert_eq!(answered(&advisor, &need, Answer::Once).await, Answer::Once);
}
