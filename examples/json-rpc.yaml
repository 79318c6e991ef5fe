# Read from an Ethereum node, but send no transaction.
#
#   echo '{"jsonrpc":"2.0","id":1,"method":"eth_blockNumber"}' |
#     weir policy explain --policy examples/json-rpc.yaml --body /dev/stdin POST https://node.example.com/
version: 1

network_policies:
  node:
    binaries:
      - path: "/**"
    endpoints:
      - host: node.example.com
        port: 443
        protocol: json-rpc
        # Without this line, a call that breaks the rules is only logged.
        enforcement: enforce
        # A request may be 64KiB unless this asks for more, up to 4MiB.
        json_rpc: { max_body_bytes: 128KiB }
        # A method is an exact name, or "*" alone. If one call is denied, so is its whole batch.
        rules:
          - allow: { method: eth_blockNumber }
          - allow: { method: eth_call }
          - allow: { method: eth_getBalance }
