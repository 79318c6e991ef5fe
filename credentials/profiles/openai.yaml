id: openai
display_name: OpenAI
category: inference
credentials:
  - name: api_key
    env_vars: [OPENAI_API_KEY]
    required: true
    auth_style: bearer
    header_name: authorization
base_url_vars: [OPENAI_BASE_URL, OPENAI_API_BASE]
endpoints:
  - { host: api.openai.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
binaries: ["/**"]
