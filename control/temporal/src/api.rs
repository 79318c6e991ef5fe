//! This module declares the parts of Temporal's `WorkflowService` messages that weir uses.
//!
//! Each message has the field numbers of its counterpart in Temporal's `api` repository, and the
//! same name unless its comment says otherwise. Fields that are not listed are skipped when
//! decoding.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::Duration;

// These are values of Temporal's enums.
pub(crate) const SCHEDULE_OVERLAP_POLICY_SKIP: i32 = 1;
pub(crate) const TASK_QUEUE_TYPE_ACTIVITY: i32 = 2;
pub(crate) const COMMAND_TYPE_SCHEDULE_ACTIVITY_TASK: i32 = 1;
pub(crate) const COMMAND_TYPE_COMPLETE_WORKFLOW_EXECUTION: i32 = 4;
pub(crate) const COMMAND_TYPE_FAIL_WORKFLOW_EXECUTION: i32 = 5;

/// Returns the value for a field that names a workflow type, an activity type or a task queue.
pub(crate) fn named(name: &str) -> Option<Named> {
    Some(Named { name: name.into() })
}

/// Declares prost messages. Each field is written `name: Type = (arguments of #[prost])`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = ($($wire:tt)*),)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Message)]
        pub(crate) struct $name {
            $(#[prost($($wire)*)] pub(crate) $field: $type,)*
        }
    )*};
}

// These messages are shared by the calls below.
messages! {
    /// This stands for any message whose fields weir does not read or set.
    Ignored {}
    /// This stands for `WorkflowType`, `ActivityType` and `TaskQueue`.
    Named {
        name: String = (string, tag = 1),
    }
    Payloads {
        payloads: Vec<Payload> = (message, repeated, tag = 1),
    }
    Payload {
        metadata: BTreeMap<String, Vec<u8>> = (btree_map = "string, bytes", tag = 1),
        data: Vec<u8> = (bytes = "vec", tag = 2),
    }
    /// A failure that an activity reports must have `application_failure_info` set.
    Failure {
        message: String = (string, tag = 1),
        application_failure_info: Option<Ignored> = (message, optional, tag = 5),
    }
    /// This stands for `PollWorkflowTaskQueueRequest` and `PollActivityTaskQueueRequest`.
    PollRequest {
        namespace: String = (string, tag = 1),
        task_queue: Option<Named> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
    }
}

// These messages manage schedules.
messages! {
    /// This stands for `CreateScheduleRequest` and `UpdateScheduleRequest`.
    PutScheduleRequest {
        namespace: String = (string, tag = 1),
        schedule_id: String = (string, tag = 2),
        schedule: Option<Schedule> = (message, optional, tag = 3),
        identity: String = (string, tag = 5),
        request_id: String = (string, tag = 6),
    }
    /// This stands for `DescribeScheduleRequest` and `DeleteScheduleRequest`.
    ScheduleIdRequest {
        namespace: String = (string, tag = 1),
        schedule_id: String = (string, tag = 2),
    }
    DescribeScheduleResponse {
        schedule: Option<Schedule> = (message, optional, tag = 1),
    }
    Schedule {
        spec: Option<ScheduleSpec> = (message, optional, tag = 1),
        action: Option<ScheduleAction> = (message, optional, tag = 2),
        policies: Option<SchedulePolicies> = (message, optional, tag = 3),
        state: Option<ScheduleState> = (message, optional, tag = 4),
    }
    ScheduleSpec {
        interval: Vec<IntervalSpec> = (message, repeated, tag = 2),
    }
    IntervalSpec {
        interval: Option<Duration> = (message, optional, tag = 1),
    }
    ScheduleAction {
        start_workflow: Option<NewWorkflowExecutionInfo> = (message, optional, tag = 1),
    }
    NewWorkflowExecutionInfo {
        workflow_id: String = (string, tag = 1),
        workflow_type: Option<Named> = (message, optional, tag = 2),
        task_queue: Option<Named> = (message, optional, tag = 3),
        workflow_execution_timeout: Option<Duration> = (message, optional, tag = 5),
    }
    SchedulePolicies {
        overlap_policy: i32 = (int32, tag = 1),
    }
    ScheduleState {
        notes: String = (string, tag = 1),
        paused: bool = (bool, tag = 2),
    }
}

// These messages deliver a workflow task and its history.
messages! {
    PollWorkflowTaskQueueResponse {
        task_token: Vec<u8> = (bytes = "vec", tag = 1),
        workflow_execution: Option<WorkflowExecution> = (message, optional, tag = 2),
        history: Option<History> = (message, optional, tag = 8),
        next_page_token: Vec<u8> = (bytes = "vec", tag = 9),
        query: Option<Ignored> = (message, optional, tag = 10),
    }
    WorkflowExecution {
        workflow_id: String = (string, tag = 1),
        run_id: String = (string, tag = 2),
    }
    GetWorkflowExecutionHistoryRequest {
        namespace: String = (string, tag = 1),
        execution: Option<WorkflowExecution> = (message, optional, tag = 2),
        next_page_token: Vec<u8> = (bytes = "vec", tag = 4),
    }
    GetWorkflowExecutionHistoryResponse {
        history: Option<History> = (message, optional, tag = 1),
        next_page_token: Vec<u8> = (bytes = "vec", tag = 3),
    }
    History {
        events: Vec<HistoryEvent> = (message, repeated, tag = 1),
    }
    /// Of an event's `attributes`, only those about activities are declared.
    HistoryEvent {
        event_id: i64 = (int64, tag = 1),
        activity_scheduled: Option<ActivityScheduled> = (message, optional, tag = 15),
        activity_completed: Option<ActivityCompleted> = (message, optional, tag = 17),
        activity_failed: Option<ActivityFailed> = (message, optional, tag = 18),
        activity_timed_out: Option<ActivityFailed> = (message, optional, tag = 19),
    }
    /// This is `ActivityTaskScheduledEventAttributes`.
    ActivityScheduled {
        activity_id: String = (string, tag = 1),
    }
    /// This is `ActivityTaskCompletedEventAttributes`.
    ActivityCompleted {
        result: Option<Payloads> = (message, optional, tag = 1),
        scheduled_event_id: i64 = (int64, tag = 2),
    }
    /// This stands for the attributes of both a failed and a timed-out activity task.
    ActivityFailed {
        failure: Option<Failure> = (message, optional, tag = 1),
        scheduled_event_id: i64 = (int64, tag = 2),
    }
}

// These messages answer a workflow task.
messages! {
    RespondWorkflowTaskCompletedRequest {
        task_token: Vec<u8> = (bytes = "vec", tag = 1),
        commands: Vec<Command> = (message, repeated, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 9),
    }
    Command {
        command_type: i32 = (int32, tag = 1),
        schedule_activity: Option<ScheduleActivity> = (message, optional, tag = 2),
        complete_workflow: Option<CompleteWorkflow> = (message, optional, tag = 4),
        fail_workflow: Option<FailWorkflow> = (message, optional, tag = 5),
    }
    /// This is `ScheduleActivityTaskCommandAttributes`.
    ScheduleActivity {
        activity_id: String = (string, tag = 1),
        activity_type: Option<Named> = (message, optional, tag = 2),
        task_queue: Option<Named> = (message, optional, tag = 4),
        schedule_to_start_timeout: Option<Duration> = (message, optional, tag = 8),
        start_to_close_timeout: Option<Duration> = (message, optional, tag = 9),
        retry_policy: Option<RetryPolicy> = (message, optional, tag = 11),
    }
    RetryPolicy {
        maximum_attempts: i32 = (int32, tag = 4),
    }
    /// This is `CompleteWorkflowExecutionCommandAttributes`.
    CompleteWorkflow {
        result: Option<Payloads> = (message, optional, tag = 1),
    }
    /// This is `FailWorkflowExecutionCommandAttributes`.
    FailWorkflow {
        failure: Option<Failure> = (message, optional, tag = 1),
    }
}

// These messages deliver and answer activity tasks, and list the workers that poll for them.
messages! {
    PollActivityTaskQueueResponse {
        task_token: Vec<u8> = (bytes = "vec", tag = 1),
        start_to_close_timeout: Option<Duration> = (message, optional, tag = 15),
    }
    RespondActivityTaskCompletedRequest {
        task_token: Vec<u8> = (bytes = "vec", tag = 1),
        result: Option<Payloads> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 4),
    }
    RespondActivityTaskFailedRequest {
        task_token: Vec<u8> = (bytes = "vec", tag = 1),
        failure: Option<Failure> = (message, optional, tag = 2),
        identity: String = (string, tag = 3),
        namespace: String = (string, tag = 4),
    }
    DescribeTaskQueueRequest {
        namespace: String = (string, tag = 1),
        task_queue: Option<Named> = (message, optional, tag = 2),
        task_queue_type: i32 = (int32, tag = 3),
    }
    DescribeTaskQueueResponse {
        pollers: Vec<PollerInfo> = (message, repeated, tag = 1),
    }
    PollerInfo {
        identity: String = (string, tag = 2),
    }
}
