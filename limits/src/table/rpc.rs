//! MCP, JSON-RPC and GraphQL.

rows! {
    after super::bodies::END;
}
