# Three kinds of WebSocket: one to talk on, one only to listen to, and GraphQL subscriptions.
#
#   echo hello > message.txt
#   weir policy explain --policy examples/websocket.yaml --body message.txt GET wss://chat.example.com/rooms/builds
version: 1

# None of these messages needs the 4 MiB that is allowed by default.
limits:
  websocket.text_message_bytes: 256KiB

network_policies:
  chat:
    binaries:
      - path: "/**"
    endpoints:
      - host: chat.example.com
        port: 443
        # Only upgrades are accepted here, and each text message from the client is evaluated.
        protocol: websocket
        enforcement: enforce
        rules:
          # GET is the upgrade: any room may be joined.
          - allow: { method: GET, path: "/rooms/*" }
          # Text may be sent only in this room. Binary messages are not evaluated, and pass in every room.
          - allow: { method: WEBSOCKET_TEXT, path: "/rooms/builds" }

  subscriptions:
    binaries:
      - path: "/**"
    endpoints:
      - host: api.example.com
        port: 443
        path: /graphql
        protocol: websocket
        enforcement: enforce
        rules:
          - allow: { method: GET, path: /graphql }
          # With an operation rule, every message must be GraphQL's, and binary messages are rejected.
          # A mutation sent over the socket matches no rule, and closes it.
          - allow: { operation_type: subscription, fields: ["build*"] }
        deny_rules:
          - { operation_type: "*", fields: [buildSecrets] }
