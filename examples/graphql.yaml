# Query GitHub's GraphQL API, open issues and comment on them, but change nothing else.
#
#   echo '{"query":"mutation { deleteIssue(input: {}) { clientMutationId } }"}' |
#     weir policy explain --policy examples/graphql.yaml --body /dev/stdin POST https://api.github.com/graphql
version: 1

network_policies:
  github_graphql:
    binaries:
      - path: "/**"
    endpoints:
      - host: api.github.com
        port: 443
        path: /graphql
        protocol: graphql
        # Without this line, an operation that breaks the rules is only logged.
        enforcement: enforce
        rules:
          - allow: { operation_type: query }
          # One rule must cover all the root fields of an operation. Aliases and fragments hide none.
          - allow: { operation_type: mutation, fields: [createIssue, addComment] }
        # A deny rule wins, if any root field matches it. Fields below the root are not evaluated.
        deny_rules:
          - { operation_type: "*", fields: ["enterprise*"] }
