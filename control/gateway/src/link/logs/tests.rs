//! These tests check the log queue's batching, bounds and backoff on a paused clock.

use std::cell::RefCell;
use std::ops::Range;

use tokio::time::Instant;
use tonic::Status;

use super::*;

/// One attempt to send a batch.
struct SendAttempt {
    at: Duration,
    /// The batch, or `None` if the attempt failed.
    delivered: Option<LogBatch>,
}

/// Returns one log line for each number in `range`.
fn numbered_lines(range: Range<u32>) -> Vec<u8> {
    range
        .flat_map(|number| format!("{number}\n").into_bytes())
        .collect()
}

/// Delivers `queue` to a mock gateway that is down for the first `outage`, closes it when
/// `scenario` ends, and returns every attempt.
async fn deliver_during(
    queue: &LogQueue,
    outage: Duration,
    scenario: impl Future,
) -> Vec<SendAttempt> {
    let started = Instant::now();
    let attempts = RefCell::new(Vec::new());
    let closing = SetOnce::new();
    let send = async |batch| {
        let at = started.elapsed();
        if at < outage {
            attempts.borrow_mut().push(SendAttempt {
                at,
                delivered: None,
            });
            return Err(Status::unavailable("").into());
        }
        attempts.borrow_mut().push(SendAttempt {
            at,
            delivered: Some(batch),
        });
        Ok(())
    };
    let run_and_close = async {
        scenario.await;
        closing.set(()).unwrap();
    };

    let (all_sent, ()) = tokio::join!(queue.deliver(send, &closing), run_and_close);
    assert!(all_sent);
    attempts.into_inner()
}

#[tokio::test(start_paused = true)]
async fn an_outage_keeps_the_oldest_records_and_counts_the_rest() {
    let queue = LogQueue::new(&Limits::default());
    let scenario = async {
        queue.push(&numbered_lines(0..300));
        sleep(Duration::from_secs(100)).await;
        queue.push(&numbered_lines(300..500));
        sleep(Duration::from_secs(600)).await;
    };
    let attempts = deliver_during(&queue, Duration::from_secs(600), scenario).await;

    // During an outage the queue keeps 200 lines, which make four batches. The first reports the
    // other 300 as dropped.
    let batches: Vec<_> = attempts
        .iter()
        .filter_map(|attempt| attempt.delivered.as_ref())
        .collect();
    let lines = batches.iter().flat_map(|batch| &batch.lines);
    let text: Vec<_> = lines.flat_map(|line| [line, &b"\n"[..]].concat()).collect();
    assert_eq!(text, numbered_lines(0..200));
    assert_eq!(
        batches
            .iter()
            .map(|batch| batch.dropped)
            .collect::<Vec<_>>(),
        [300, 0, 0, 0]
    );

    let retries = attempts
        .windows(2)
        .filter(|pair| pair[0].delivered.is_none());
    let delays: Vec<_> = retries
        .map(|pair| (pair[1].at - pair[0].at).as_secs_f64())
        .collect();
    // The delay doubles up to 30 s, and jitter shortens each by up to half. The timer may round up
    // by a millisecond.
    let max_delays = [1.0, 2.0, 4.0, 8.0, 16.0]
        .into_iter()
        .chain(std::iter::repeat(30.0));
    for (delay, max_delay) in delays.iter().zip(max_delays) {
        assert!(
            (max_delay / 2.0..=max_delay + 0.001).contains(delay),
            "{delays:?}"
        );
    }
    assert!(
        delays[6..].iter().any(|delay| *delay != delays[5]),
        "no jitter"
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_sent_at_fifty_lines_or_after_half_a_second_or_on_close() {
    let queue = LogQueue::new(&Limits::default());
    let scenario = async {
        queue.push(&numbered_lines(0..99));
        sleep(Duration::from_secs(1)).await;
        queue.push(&numbered_lines(0..1));
    };
    let attempts = deliver_during(&queue, Duration::ZERO, scenario).await;

    let times_and_sizes: Vec<_> = attempts
        .into_iter()
        .map(|attempt| {
            (
                attempt.at.as_millis(),
                attempt.delivered.unwrap().lines.len(),
            )
        })
        .collect();
    assert_eq!(times_and_sizes, [(0, 50), (500, 49), (1000, 1)]);
}

#[test]
fn the_log_queue_is_bounded_in_records_and_bytes() {
    let state_after_push = |lines: &[u8]| {
        let queue = LogQueue::new(&Limits::default());
        queue.push(lines);
        queue.state.into_inner().unwrap()
    };

    // The queue takes 1,024 lines.
    let state = state_after_push(&numbered_lines(0..1025));
    assert_eq!(state.lines.len(), 1024);
    assert_eq!(state.dropped, 1);
    assert_eq!(state.next_batch().lines.len(), BATCH_LINES);

    // The queue takes 1 MiB, which is sixteen of the longest lines. Four of those fill a batch.
    const MAX_LINE_BYTES: usize = 64 * 1024;
    let longest_line = "x".repeat(MAX_LINE_BYTES) + "\n";
    // Line breaks do not count, so the final "x" is a line that exceeds the limit by one byte.
    let one_byte_too_many = longest_line.repeat(16) + "x";
    let state = state_after_push(one_byte_too_many.as_bytes());
    assert_eq!(state.lines.len(), 16);
    assert_eq!(state.dropped, 1);
    assert_eq!(state.next_batch().lines.len(), 4);

    // A line that is too long is dropped whole, even when the queue is empty.
    let state = state_after_push("x".repeat(MAX_LINE_BYTES + 1).as_bytes());
    assert!(state.lines.is_empty());
    assert_eq!(state.dropped, 1);
    assert!(state.next_batch().lines.is_empty());
}
