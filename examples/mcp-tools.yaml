# Let an agent use a few tools of GitHub's MCP server. It is not shown the others.
#
#   echo '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"delete_file"}}' |
#     weir policy explain --policy examples/mcp-tools.yaml --body /dev/stdin POST https://api.githubcopilot.com/mcp/
version: 1

network_policies:
  github_mcp:
    binaries:
      - path: "/**"
    endpoints:
      - host: api.githubcopilot.com
        port: 443
        path: /mcp/**
        protocol: mcp
        # Without this line, a call that breaks the rules is only logged, and lists are not filtered.
        enforcement: enforce
        # A request may be 64KiB unless this asks for more, up to 4MiB.
        mcp: { max_body_bytes: 256KiB }
        # Connecting and listing the tools need no rules of their own.
        rules:
          - allow: { method: tools/call, tool: { any: ["get_*", "list_*"] } }
          # Each argument that is named here must be there, and match.
          - allow: { method: tools/call, tool: create_issue, arguments: { owner: acme, repo: "web-*" } }
        # A deny rule wins. It also matches a call that leaves its argument out.
        deny_rules:
          - { method: tools/call, tool: "*secret*" }
          - { method: tools/call, tool: get_file_contents, arguments: { path: "*.env" } }
