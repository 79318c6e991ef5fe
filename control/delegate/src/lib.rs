//! A sub-agent and one sandbox for each conversation.
//!
//! A [`Delegator`] holds the operator's model, tool servers and skills. It names a [`Conversation`], which is used a
//! [`Turn`] at a time: the turn opens the conversation's sandbox when it first needs it, and suspends it at its end.
//! [`serve`] offers one conversation to an MCP host. `examples/two_turns.rs` is a whole program.

mod agent;
mod config;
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
#[cfg(test)]
mod tests;
mod text;
mod tool_servers;
mod turn;
mod turn_context;

pub use agent::Task;
pub use config::{Api, Config, ModelConfig, ReaperConfig, ToolServer, Transport};
pub use delegator::{Conversation, Delegator};
pub use error::{Error, ModelError, ServerError};
pub use host_environment::FileCheck;
pub use manager::Threads;
pub use mcp::serve;
pub use reaper::{Pass, Reaped};
pub use sandbox_tools::Output;
pub use turn::Turn;
pub use weir_backend::{BackendKind as Kind, LocalSandboxes as Local, Sandboxes};
pub use weir_limits::Limits;
pub use weir_secrets::SecretSource as Secret;
pub use weir_store::{ConversationKey as ThreadKey, ConversationRecord as Thread, Placement};
pub use weir_text::printable;
