//! This crate lets an agent delegate tasks to a sub-agent that works in a sandbox. Each
//! conversation has one sandbox.
//!
//! - A [`Delegator`] holds the operator's model, tool servers and skills.
//! - A [`Conversation`] is used one [`Turn`] at a time. A turn opens the conversation's sandbox
//!   when it first needs it, and suspends the sandbox when it ends.
//! - [`serve`] offers one conversation to an MCP host.
//! - [`Threads`] lists, removes and reaps conversations. A few public names say "thread", as the
//!   `--thread` flag does; that always means a conversation.
//!
//! `examples/two_turns.rs` is a complete program.

mod agent;
mod config;
mod conversation;
mod delegator;
mod error;
mod file_lock;
mod host_environment;
mod http_client;
mod json_rows;
mod ledger_view;
mod manager;
mod mcp;
mod model;
mod reaper;
mod sandbox_tools;
mod skills;
mod state;
#[cfg(test)]
mod tests;
mod text;
mod tool;
mod tool_servers;
mod turn;
mod turn_context;
mod untrusted;

// These names are released, and `tests/released_api.rs` checks that they stay.
pub use agent::Task;
pub use config::{Api, Config, FileCheck, ModelConfig, ReaperConfig, ToolServer, Transport};
pub use conversation::Conversation;
pub use delegator::Delegator;
pub use error::{Error, ModelError, ServerError};
pub use manager::ConversationManager as Threads;
pub use mcp::serve;
pub use reaper::{Pass, Reaped};
pub use tool::Output;
pub use turn::Turn;
pub use weir_backend::{BackendKind as Kind, LocalSandboxes as Local, Sandboxes};
pub use weir_limits::Limits;
pub use weir_net::{NetworkConfig, UpstreamProxy};
pub use weir_secrets::SecretSource as Secret;
pub use weir_store::{ConversationKey as ThreadKey, ConversationRecord as Thread, Placement};
pub use weir_text::printable;
