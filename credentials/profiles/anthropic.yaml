id: anthropic
display_name: Anthropic
category: inference
credentials:
  - name: api_key
    env_vars: [ANTHROPIC_API_KEY]
    required: true
    auth_style: header
    header_name: x-api-key
base_url_vars: [ANTHROPIC_BASE_URL]
endpoints:
  - { host: api.anthropic.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
binaries: ["/**"]
