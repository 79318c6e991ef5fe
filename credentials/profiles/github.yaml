id: github
display_name: GitHub
description: The API, git over HTTPS, and Git LFS
category: source_control
credentials:
  - name: token
    env_vars: [GH_TOKEN, GITHUB_TOKEN]
    required: true
    auth_style: bearer
    header_name: authorization
environment:
  # git reads no token from a variable, so it gets a helper that does.
  GIT_CONFIG_COUNT: "3"
  GIT_CONFIG_KEY_0: credential.https://github.com.helper
  GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$GH_TOKEN"; }; f'
  # The sandbox has no SSH key, so a remote that wants one is reached over HTTPS.
  GIT_CONFIG_KEY_1: url.https://github.com/.insteadOf
  GIT_CONFIG_VALUE_1: "git@github.com:"
  GIT_CONFIG_KEY_2: url.https://github.com/.insteadOf
  GIT_CONFIG_VALUE_2: ssh://git@github.com/
endpoints:
  - { host: api.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
  - { host: uploads.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
  - { host: lfs.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
  - host: github.com
    port: 443
    protocol: rest
    enforcement: enforce
    rules:
      - allow: { method: GET, path: "**" }
      - allow: { method: POST, path: "/**/git-upload-pack" }
      - allow: { method: POST, path: "/**/git-receive-pack" }
      - allow: { method: POST, path: "/**/info/lfs/**" }
  # Archives, release assets and LFS objects, whose URLs come signed.
  - { host: codeload.github.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: objects.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: release-assets.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: github-cloud.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  # LFS uploads. The path also sets it apart from the buckets of aws-s3, whose requests are signed again.
  - { host: github-cloud.s3.amazonaws.com, port: 443, path: "/alambic/**", secrets: false,
      protocol: rest, enforcement: enforce, access: read-write }
binaries: ["/**"]
