# An agent that sees only the system and the working directory, and reaches one model API and one database.
#
#   weir run --policy examples/locked-down.yaml --env ANTHROPIC_API_KEY -- python3 agent.py
version: 1

# With this section, the sandbox sees these paths and no others.
filesystem_policy:
  include_workdir: true
  read_only: [/usr, /bin, /lib, /lib64, /etc]
  read_write: [/tmp, /dev/null]

# A policy can lower a limit, and never raise one. `weir limits` lists them.
limits:
  egress.connections: 32
  http.request_head_bytes: 8KiB

network_policies:
  model:
    binaries:
      # A symbolic link also matches its target, such as /usr/bin/python3.13.
      - path: /usr/bin/python3
    endpoints:
      - host: api.anthropic.com
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: { method: POST, path: /v1/messages }
          - allow: { method: GET, path: /v1/models }

  database:
    binaries:
      - path: /usr/bin/python3
    endpoints:
      # Not HTTP, so it is relayed untouched. The name must resolve inside the range.
      - host: db.internal.example
        port: 5432
        protocol: tcp
        allowed_ips: [10.20.0.0/24]
