//! MCP, JSON-RPC and GraphQL.

rows! {
    after super::bodies::END;

    JSON_DEPTH = "json.depth" {
        "Nested arrays and objects in a body or message that is inspected",
        owner: "l7", Count, Message,
        range: (8, 100, 100), Policy,
        terminal: "The request or message is refused",
        test: "json_nesting_is_bounded",
    }
    BATCH_ITEMS = "json.batch_items" {
        "Calls or operations in one JSON-RPC, MCP or GraphQL batch",
        owner: "l7", Count, Message,
        range: (1, 1024, 1024), Policy,
        terminal: "400",
        test: "a_batch_is_bounded",
    }
    GRAPHQL_DEPTH = "graphql.depth" {
        "Nested selections, values and types in a GraphQL document",
        owner: "l7", Count, Message,
        range: (4, 128, 128), Policy,
        terminal: "The request or message is refused",
        test: "graphql_nesting_is_bounded",
    }
    GRAPHQL_TOKENS = "graphql.tokens" {
        "Tokens in the documents of one GraphQL request, spaces included. A fragment is expanded once, so this bounds fan-out too",
        owner: "l7", Count, Message,
        range: (16, 20_000, 20_000), Policy,
        terminal: "The request or message is refused",
        test: "graphql_tokens_are_bounded_across_a_batch",
    }
}
