//! Limits on parsing and filtering MCP, JSON-RPC, GraphQL and git pushes.

use super::row::rows;
use crate::unit::{KIB, MIB, SECOND};

rows! {
    after super::bodies::END;

    JSON_DEPTH = "json.depth" {
        "Nested arrays and objects in a body or message that is inspected",
        owner: "l7", Count, Message,
        range: (8, 100, 100), Policy,
        on_exceeded: "The request or message is rejected",
        test: "json_nesting_is_bounded",
    }
    BATCH_ITEMS = "json.batch_items" {
        "Calls or operations in one JSON-RPC, MCP or GraphQL batch",
        owner: "l7", Count, Message,
        range: (1, 1024, 1024), Policy,
        on_exceeded: "400",
        test: "a_batch_is_bounded",
    }
    TOOL_NAME_BYTES = "mcp.tool_name_bytes" {
        "The name of an MCP tool, unless `mcp.strict_tool_names` is off",
        owner: "l7", Size, Message,
        range: (128, 128, 128), Platform,
        on_exceeded: "A call to the tool is rejected, and the tool is removed from \
             lists",
        test: "strict_tool_names_are_short_and_plain",
    }
    TOOL_LIST_BYTES = "mcp.tool_list_bytes" {
        "A JSON response to `tools/list`, or one list of tools in an event stream, \
         which is buffered for filtering",
        owner: "supervisor", Size, Message,
        range: (KIB, 4 * MIB, 4 * MIB), Policy,
        on_exceeded: "A JSON response is replaced by a 502, and an event stream is \
             aborted before the list",
        test: "a_list_of_tools_is_bounded",
    }
    RESPONSE_ID_BYTES = "mcp.response_id_bytes" {
        "The `id` of an MCP client's response, which is kept so that the server can be \
         notified if the response is rejected",
        owner: "l7", Size, Message,
        range: (256, 256, 256), Platform,
        on_exceeded: "Only the client is notified",
        test: "an_id_is_bounded",
    }
    OVERSIZE_WAIT = "mcp.oversize_wait" {
        "The wait for the start of an MCP body whose declared length is too large, to \
         see whether it is a response",
        owner: "supervisor", Time, Message,
        range: (SECOND, SECOND, SECOND), Platform,
        on_exceeded: "413",
        test: "an_oversize_body_is_read_only_while_it_may_be_a_response",
    }
    GRAPHQL_DEPTH = "graphql.depth" {
        "Nested selections, values and types in a GraphQL document",
        owner: "l7", Count, Message,
        range: (4, 128, 128), Policy,
        on_exceeded: "The request or message is rejected",
        test: "graphql_nesting_is_bounded",
    }
    ENDPOINT_EVENT_BYTES = "mcp.endpoint_event_bytes" {
        "The start of an event stream that is searched for the URL of a 2024-11-05 \
         session",
        owner: "supervisor", Size, Message,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "The session's denials are reported only in the responses to \
             their POST requests",
        test: "a_denial_is_inserted_between_the_events_of_its_session",
    }
    UNDELIVERED_ERRORS = "mcp.undelivered_errors" {
        "Denials that are queued for the event stream of a 2024-11-05 session. They \
         use `memory.streams`",
        owner: "supervisor", Count, Message,
        range: (1, 32, 32), Policy,
        on_exceeded: "The denial is reported only in the response to its POST request",
        test: "a_denial_is_inserted_between_the_events_of_its_session",
    }
    GRAPHQL_TOKENS = "graphql.tokens" {
        "Tokens in the documents of one GraphQL request, spaces included. A fragment \
         is expanded once, so this bounds fan-out too",
        owner: "l7", Count, Message,
        range: (16, 20_000, 20_000), Policy,
        on_exceeded: "The request or message is rejected",
        test: "graphql_tokens_are_bounded_across_a_batch",
    }
    PUSH_COMMANDS = "git.push_commands_bytes" {
        "The list of refs at the start of a push under `git.push`, at about 110 bytes \
         a ref. The pack has no limit",
        owner: "l7", Size, Message,
        range: (KIB, 256 * KIB, 2 * MIB), Policy,
        on_exceeded: "413",
        test: "the_commands_of_a_push_are_bounded_in_size_and_time",
    }
}
