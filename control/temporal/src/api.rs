//! The fields of Temporal's `WorkflowService` that weir uses, by their numbers. Decoding skips the rest.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::Duration;

pub(crate) const OVERLAP_SKIP: i32 = 1;
pub(crate) const ACTIVITY_QUEUE: i32 = 2;
pub(crate) const SCHEDULE_ACTIVITY: i32 = 1;
pub(crate) const COMPLETE_WORKFLOW: i32 = 4;
pub(crate) const FAIL_WORKFLOW: i32 = 5;

pub(crate) fn named(name: &str) -> Option<Named> {
    Some(Named { name: name.into() })
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = ($($wire:tt)*),)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Message)]
        pub(crate) struct $name {
            $(#[prost($($wire)*)] pub(crate) $field: $type,)*
        }
    )*};
}

messages! {
    /// WorkflowType, ActivityType and TaskQueue.
    Named { name: String = (string, tag = 1), }
    Payloads { payloads: Vec<Payload> = (message, repeated, tag = 1), }
    Payload {
        metadata: BTreeMap<String, Vec<u8>> = (btree_map = "string, bytes", tag = 1),
        data: Vec<u8> = (bytes = "vec", tag = 2),
    }
    Failure { message: String = (string, tag = 1), }
    Execution { workflow_id: String = (string, tag = 1), run_id: String = (string, tag = 2), }
    Ignored {}
    /// CreateScheduleRequest.
    CreateSchedule {
        namespace: String = (string, tag = 1),
        id: String = (string, tag = 2),
        schedule: Option<Schedule> = (message, optional, tag = 3),
        identity: String = (string, tag = 5),
        request_id: String = (string, tag = 6),
    }
    /// UpdateScheduleRequest.
    UpdateSchedule {
        namespace: String = (string, tag = 1),
        id: String = (string, tag = 2),
        schedule: Option<Schedule> = (message, optional, tag = 3),
        identity: String = (string, tag = 5),
        request_id: String = (string, tag = 6),
    }
    /// DescribeScheduleRequest and DeleteScheduleRequest.
    ScheduleName { namespace: String = (string, tag = 1), id: String = (string, tag = 2), }
    /// DescribeScheduleResponse.
    Described { schedule: Option<Schedule> = (message, optional, tag = 1), }
    Schedule {
        spec: Option<ScheduleSpec> = (message, optional, tag = 1),
        action: Option<ScheduleAction> = (message, optional, tag = 2),
        policies: Option<SchedulePolicies> = (message, optional, tag = 3),
        state: Option<ScheduleState> = (message, optional, tag = 4),
    }
    ScheduleSpec { interval: Vec<IntervalSpec> = (message, repeated, tag = 2), }
    IntervalSpec { interval: Option<Duration> = (message, optional, tag = 1), }
    ScheduleAction { start_workflow: Option<NewWorkflow> = (message, optional, tag = 1), }
    /// NewWorkflowExecutionInfo.
    NewWorkflow {
        id: String = (string, tag = 1),
        kind: Option<Named> = (message, optional, tag = 2),
        task_queue: Option<Named> = (message, optional, tag = 3),
        execution_timeout: Option<Duration> = (message, optional, tag = 5),
    }
    SchedulePolicies { overlap: i32 = (int32, tag = 1), }
    ScheduleState { notes: String = (string, tag = 1), paused: bool = (bool, tag = 2), }
    /// PollWorkflowTaskQueueRequest and PollActivityTaskQueueRequest.
    Poll {
        namespace: String = (string, tag = 1),
        task_queue: Option<Named> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
    }
    /// PollWorkflowTaskQueueResponse.
    WorkflowTask {
        token: Vec<u8> = (bytes = "vec", tag = 1),
        execution: Option<Execution> = (message, optional, tag = 2),
        history: Option<History> = (message, optional, tag = 8),
        next_page: Vec<u8> = (bytes = "vec", tag = 9),
        query: Option<Ignored> = (message, optional, tag = 10),
    }
    /// GetWorkflowExecutionHistoryRequest.
    GetHistory {
        namespace: String = (string, tag = 1),
        execution: Option<Execution> = (message, optional, tag = 2),
        next_page: Vec<u8> = (bytes = "vec", tag = 4),
    }
    /// GetWorkflowExecutionHistoryResponse.
    HistoryPage {
        history: Option<History> = (message, optional, tag = 1),
        next_page: Vec<u8> = (bytes = "vec", tag = 3),
    }
    History { events: Vec<Event> = (message, repeated, tag = 1), }
    /// HistoryEvent, with the attributes of activities alone.
    Event {
        id: i64 = (int64, tag = 1),
        scheduled: Option<Scheduled> = (message, optional, tag = 15),
        completed: Option<Completed> = (message, optional, tag = 17),
        failed: Option<Unfinished> = (message, optional, tag = 18),
        timed_out: Option<Unfinished> = (message, optional, tag = 19),
    }
    Scheduled { activity_id: String = (string, tag = 1), }
    Completed { result: Option<Payloads> = (message, optional, tag = 1), scheduled_event: i64 = (int64, tag = 2), }
    Unfinished { failure: Option<Failure> = (message, optional, tag = 1), scheduled_event: i64 = (int64, tag = 2), }
    /// RespondWorkflowTaskCompletedRequest.
    Decided {
        token: Vec<u8> = (bytes = "vec", tag = 1),
        commands: Vec<Command> = (message, repeated, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 9),
    }
    Command {
        kind: i32 = (int32, tag = 1),
        schedule_activity: Option<ScheduleActivity> = (message, optional, tag = 2),
        complete: Option<CompleteWorkflow> = (message, optional, tag = 4),
        fail: Option<FailWorkflow> = (message, optional, tag = 5),
    }
    ScheduleActivity {
        id: String = (string, tag = 1),
        kind: Option<Named> = (message, optional, tag = 2),
        task_queue: Option<Named> = (message, optional, tag = 4),
        schedule_to_start: Option<Duration> = (message, optional, tag = 8),
        start_to_close: Option<Duration> = (message, optional, tag = 9),
        retry: Option<RetryPolicy> = (message, optional, tag = 11),
    }
    RetryPolicy { maximum_attempts: i32 = (int32, tag = 4), }
    CompleteWorkflow { result: Option<Payloads> = (message, optional, tag = 1), }
    FailWorkflow { failure: Option<Failure> = (message, optional, tag = 1), }
    /// PollActivityTaskQueueResponse.
    ActivityTask {
        token: Vec<u8> = (bytes = "vec", tag = 1),
        start_to_close: Option<Duration> = (message, optional, tag = 15),
    }
    /// RespondActivityTaskCompletedRequest.
    ActivityDone {
        token: Vec<u8> = (bytes = "vec", tag = 1),
        result: Option<Payloads> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 4),
    }
    /// RespondActivityTaskFailedRequest.
    ActivityFailed {
        token: Vec<u8> = (bytes = "vec", tag = 1),
        failure: Option<ActivityFailure> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 4),
    }
    /// A Failure, which from an activity must say that it is the application's.
    ActivityFailure {
        message: String = (string, tag = 1),
        application: Option<Ignored> = (message, optional, tag = 5),
    }
    /// DescribeTaskQueueRequest.
    DescribeQueue {
        namespace: String = (string, tag = 1),
        task_queue: Option<Named> = (message, optional, tag = 2),
        kind: i32 = (int32, tag = 3),
    }
    /// DescribeTaskQueueResponse.
    Pollers { pollers: Vec<Poller> = (message, repeated, tag = 1), }
    Poller { identity: String = (string, tag = 2), }
}
