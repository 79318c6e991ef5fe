# This policy allows one API, and redacts what is sent to it: first keys and tokens, and then a list of words.
# Use it with config.toml.
version: 1
network_policies:
  api:
    binaries: [{ path: "/**" }]
    endpoints:
      - { host: api.example.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
network_middlewares:
  secrets:
    middleware: weir/secrets
    order: 1
    endpoints: { include: ["**"] }
  words:
    middleware: guard
    order: 2
    config: { words: [bluebird], mode: redact }
    endpoints: { include: [api.example.com] }
