id: claude-code
display_name: Claude Code
description: With an API key, or with the token that `claude setup-token` gives a subscriber
category: agent
credentials:
  - { name: api_key, env_vars: [ANTHROPIC_API_KEY], auth_style: header, header_name: x-api-key }
  - { name: subscription, env_vars: [CLAUDE_CODE_OAUTH_TOKEN], auth_style: bearer, header_name: authorization }
  - { name: gateway_token, env_vars: [ANTHROPIC_AUTH_TOKEN], auth_style: bearer, header_name: authorization }
base_url_vars: [ANTHROPIC_BASE_URL]
environment:
  # The installation belongs to the host and is read-only, so it cannot update itself.
  DISABLE_AUTOUPDATER: "1"
  # Otherwise Claude Code first tries GitHub over SSH for its plugins, and that denial looks just like a refused push.
  CLAUDE_CODE_PLUGIN_PREFER_HTTPS: "1"
endpoints:
  - { host: api.anthropic.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
# These match the sandbox's command, and the agent's own binary wherever a shim or a shell finds it.
binaries: [/.weir/command, "/**/claude", "/**/claude.exe", "/**/claude/versions/*"]
agent:
  command: claude
  notice: Claude Code's own sandbox is turned off, as it cannot run inside weir's
  files:
    # This skips the login, and approves the placeholder by its last 20 characters.
    ~/.claude.json: |
      { "hasCompletedOnboarding": true, "customApiKeyResponses": { "approved": ["v1_ANTHROPIC_API_KEY"] } }
    /etc/claude-code/managed-settings.d/weir.json: |
      { "sandbox": { "enabled": false } }
  expected_denials:
    - downloads.claude.ai
    - github.com/anthropics/
    - http-intake.logs.us5.datadoghq.com
    - platform.claude.com
    - raw.githubusercontent.com
