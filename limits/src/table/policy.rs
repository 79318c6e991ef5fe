//! Limits on policy files, and on the parts of a request that a policy evaluates.

use super::row::rows;
use crate::unit::{KIB, MIB};

rows! {
    after super::reload::END;

    PATH_READINGS_BYTES = "http.path_readings_bytes" {
        "The total size of the other ways in which servers could interpret a path that \
         rules evaluate. Each counts as at least 128 bytes",
        owner: "l7", Size, Message,
        range: (64 * KIB, 64 * KIB, 64 * KIB), Platform,
        on_exceeded: "The request is rejected",
        test: "the_readings_of_a_path_are_bounded",
    }
    PATH_BYTES = "http.path_bytes" {
        "The path of a request, without its query",
        owner: "l7", Size, Message,
        range: (64, 4 * KIB, 4 * KIB), Policy,
        on_exceeded: "The request is rejected",
        test: "path_is_bounded_without_its_query",
    }
    GRAPHQL_BODY_BYTES = "graphql.body_bytes" {
        "A GraphQL request body. `graphql_max_body_bytes` may ask for up to the \
         ceiling, or up to this limit's value once that is set",
        owner: "policy", Size, Message,
        range: (1, 64 * KIB, 4 * MIB), Policy,
        on_exceeded: "413. A policy that asks for more does not load",
        test: "body_sizes_are_capped_by_the_operators_limit",
    }
    JSON_RPC_BODY_BYTES = "json_rpc.body_bytes" {
        "A JSON-RPC request body. `json_rpc.max_body_bytes` may ask for up to the \
         ceiling, or up to this limit's value once that is set",
        owner: "policy", Size, Message,
        range: (1, 64 * KIB, 4 * MIB), Policy,
        on_exceeded: "413. A policy that asks for more does not load",
        test: "body_sizes_are_capped_by_the_operators_limit",
    }
    MCP_BODY_BYTES = "mcp.body_bytes" {
        "An MCP request body. `mcp.max_body_bytes` may ask for up to the ceiling, or \
         up to this limit's value once that is set",
        owner: "policy", Size, Message,
        range: (1, 64 * KIB, 4 * MIB), Policy,
        on_exceeded: "413. A policy that asks for more does not load",
        test: "body_sizes_are_capped_by_the_operators_limit",
    }

    FILE_BYTES = "policy.file_bytes" {
        "A policy file, and its text once aliases are expanded",
        owner: "policy", Size, Sandbox,
        range: (KIB, 16 * MIB, 16 * MIB), Operator,
        on_exceeded: "The policy does not load",
        test: "a_file_is_bounded_before_and_after_expansion",
    }
    DEPTH = "policy.yaml_depth" {
        "Nested lists and maps in a policy file, aliases expanded",
        owner: "policy", Count, Sandbox,
        range: (12, 32, 64), Operator,
        on_exceeded: "The policy does not load",
        test: "nesting_is_bounded",
    }
    ALIASES = "policy.yaml_aliases" {
        "Aliases in a policy file",
        owner: "policy", Count, Sandbox,
        range: (0, 10_000, 100_000), Operator,
        on_exceeded: "The policy does not load",
        test: "aliases_are_counted",
    }
    NODES = "policy.yaml_nodes" {
        "Keys and values in a policy file, aliases expanded",
        owner: "policy", Count, Sandbox,
        range: (64, 3_000_000, 3_000_000), Operator,
        on_exceeded: "The policy does not load",
        test: "nodes_are_counted_with_aliases_expanded",
    }
    COMPILE_STEPS = "policy.compile_steps" {
        "Steps taken to index a policy's hosts, ports and rules, and to compare \
         endpoints that overlap",
        owner: "policy", Count, Sandbox,
        range: (1000, 20_000_000, 200_000_000), Operator,
        on_exceeded: "The policy does not load",
        test: "indexing_work_is_bounded",
    }
    DIAGNOSTICS = "policy.diagnostics" {
        "Errors that are shown for one policy file, and separately its warnings",
        owner: "policy", Count, Sandbox,
        range: (1, 100, 1000), Operator,
        on_exceeded: "The rest are only counted",
        test: "further_diagnostics_are_only_counted",
    }
    PATTERN_BYTES = "policy.pattern_bytes" {
        "A pattern in a policy, from its first wildcard on",
        owner: "policy", Size, Sandbox,
        range: (KIB, KIB, KIB), Platform,
        on_exceeded: "The policy does not load",
        test: "patterns_are_bounded",
    }
    FILESYSTEM_PATHS = "policy.filesystem_paths" {
        "Paths in `filesystem_policy`",
        owner: "policy", Count, Sandbox,
        range: (256, 256, 256), Platform,
        on_exceeded: "The policy does not load",
        test: "filesystem_paths_are_bounded",
    }
    FILESYSTEM_PATH_BYTES = "policy.filesystem_path_bytes" {
        "One path in `filesystem_policy`",
        owner: "policy", Size, Sandbox,
        range: (4 * KIB, 4 * KIB, 4 * KIB), Platform,
        on_exceeded: "The policy does not load",
        test: "filesystem_paths_are_bounded",
    }

    MIDDLEWARE_CONFIGS = "middleware.configs" {
        "Entries in `network_middlewares`, and so the stages of one chain",
        owner: "policy", Count, Sandbox,
        range: (0, 10, 10), Policy,
        on_exceeded: "The policy does not load",
        test: "middleware_entries_are_bounded",
    }
    MIDDLEWARE_SELECTORS = "middleware.selector_patterns" {
        "`include` and `exclude` patterns of one middleware entry, together",
        owner: "policy", Count, Sandbox,
        range: (1, 32, 32), Policy,
        on_exceeded: "The policy does not load",
        test: "middleware_entries_are_bounded",
    }
    MIDDLEWARE_CONFIG_BYTES = "middleware.config_bytes" {
        "The `config` of one middleware entry, as JSON",
        owner: "policy", Size, Sandbox,
        range: (2, 64 * KIB, 64 * KIB), Policy,
        on_exceeded: "The policy does not load",
        test: "middleware_entries_are_bounded",
    }
}
