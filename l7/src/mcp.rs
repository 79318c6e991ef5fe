//! This module parses what the Model Context Protocol (MCP) adds to JSON-RPC, in every revision
//! from 2024-11-05 to 2026-07-28.
//!
//! [`McpMessage`] is a client's message as the rules see it. Each request is parsed by itself,
//! without any session state. [`ToolListSplitter`] and the filter functions remove denied tools
//! from a server's reply.

mod message;
mod response_id;
#[cfg(test)]
mod tests;
mod tool_lists;

pub use self::message::{McpMessage, TOOLS_CALL, TOOLS_LIST, is_strict_tool_name};
pub use self::response_id::ResponseIdScanner;
pub use self::tool_lists::{ReplyChunk, ToolListSplitter, filter_reply, filter_tool_list};
