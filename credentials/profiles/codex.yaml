id: codex
display_name: Codex
description: With an API key
category: agent
credentials:
  - name: api_key
    env_vars: [CODEX_API_KEY, OPENAI_API_KEY]
    required: true
    auth_style: bearer
    header_name: authorization
base_url_vars: [OPENAI_BASE_URL]
endpoints:
  - { host: api.openai.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
# These match the sandbox's command, and the agent's own binary wherever a shim or a shell finds it.
binaries: [/.weir/command, "/**/codex"]
agent:
  command: codex
  notice: Codex's own sandbox is turned off, as it cannot run inside weir's
  files:
    ~/.codex/auth.json: |
      { "auth_mode": "apikey", "OPENAI_API_KEY": "openshell:resolve:env:v1_OPENAI_API_KEY", "tokens": null }
    # This takes precedence over the user's and the project's settings.
    /etc/codex/managed_config.toml: |
      sandbox_mode = "danger-full-access"
      check_for_update_on_startup = false
  expected_denials:
    - ab.chatgpt.com
    - api.github.com/repos/openai/
    - chatgpt.com
    - codeload.github.com/openai/
    - github.com/openai/
    - raw.githubusercontent.com/openai/
