id: codex-chatgpt
display_name: Codex with ChatGPT
description: With the tokens that `codex login` saves for a subscriber
category: agent
credentials:
  - name: access_token
    env_vars: [CHATGPT_ACCESS_TOKEN]
    required: true
    auth_style: bearer
    header_name: authorization
  - name: account_id
    env_vars: [CHATGPT_ACCOUNT_ID]
    required: true
    auth_style: header
    header_name: chatgpt-account-id
endpoints:
  # The token also opens the user's conversations, so only Codex's part of the site is allowed.
  - host: chatgpt.com
    port: 443
    protocol: rest
    enforcement: enforce
    rules:
      - allow: { method: GET, path: "/backend-api/codex/**" }
      - allow: { method: POST, path: "/backend-api/codex/**" }
      - allow: { method: GET, path: "/backend-api/wham/**" }
# These match the sandbox's command, and the agent's own binary wherever a shim or a shell finds it.
binaries: [/.weir/command, "/**/codex"]
agent:
  command: codex
  notice: Codex's own sandbox is turned off, as it cannot run inside weir's
  files:
    # The id token is an unsigned one that claims nothing. The date keeps Codex from trying to refresh a placeholder.
    ~/.codex/auth.json: |
      {
        "auth_mode": "chatgpt",
        "OPENAI_API_KEY": null,
        "last_refresh": "2999-01-01T00:00:00Z",
        "tokens": {
          "id_token": "eyJhbGciOiJub25lIn0.e30.none",
          "access_token": "openshell:resolve:env:v1_CHATGPT_ACCESS_TOKEN",
          "account_id": "openshell:resolve:env:v1_CHATGPT_ACCOUNT_ID",
          "refresh_token": ""
        }
      }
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
