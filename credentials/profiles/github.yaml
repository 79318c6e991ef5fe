id: github
display_name: GitHub
description: The API, git over HTTPS, Git LFS, gists, raw files, and the logs of Actions
category: source_control
credentials:
  - name: token
    env_vars: [GH_TOKEN, GITHUB_TOKEN]
    required: true
    auth_style: bearer
    header_name: authorization
environment:
  # git reads no token from a variable, so it gets a helper that does.
  GIT_CONFIG_COUNT: "4"
  GIT_CONFIG_KEY_0: credential.https://github.com.helper
  GIT_CONFIG_VALUE_0: &helper '!f() { echo username=x-access-token; echo "password=$GH_TOKEN"; }; f'
  # The sandbox has no SSH key, so a remote that wants one is reached over HTTPS.
  GIT_CONFIG_KEY_1: url.https://github.com/.insteadOf
  GIT_CONFIG_VALUE_1: "git@github.com:"
  GIT_CONFIG_KEY_2: url.https://github.com/.insteadOf
  GIT_CONFIG_VALUE_2: ssh://git@github.com/
  GIT_CONFIG_KEY_3: credential.https://gist.github.com.helper
  GIT_CONFIG_VALUE_3: *helper
# GitHub Actions sets this variable. On GitHub Enterprise Server, the token belongs to the server that it names.
base_url_vars: [GITHUB_API_URL]
endpoints:
  # A branch or a tag may have a slash in its name, which clients write as %2F.
  - { host: api.github.com, port: 443, allow_encoded_slash: true,
      protocol: rest, enforcement: enforce, access: read-write }
  - { host: uploads.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
  - { host: lfs.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-write }
  - host: github.com
    port: 443
    protocol: rest
    enforcement: enforce
    allow_encoded_slash: true
    rules: &git
      - allow: { method: GET, path: "**" }
      - allow: { method: POST, path: "/**/git-upload-pack" }
      - allow: { method: POST, path: "/**/git-receive-pack" }
      - allow: { method: POST, path: "/**/info/lfs/**" }
  - { host: gist.github.com, port: 443, protocol: rest, enforcement: enforce, rules: *git }
  # These hosts serve raw files, which need the token if they are private.
  - { host: raw.githubusercontent.com, port: 443, protocol: rest, enforcement: enforce, access: read-only }
  - { host: gist.githubusercontent.com, port: 443, protocol: rest, enforcement: enforce, access: read-only }
  - { host: media.githubusercontent.com, port: 443, protocol: rest, enforcement: enforce, access: read-only }
  # These hosts serve archives, release assets and LFS objects, whose URLs are presigned.
  - { host: codeload.github.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: objects.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: release-assets.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: github-cloud.githubusercontent.com, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  # This bucket takes LFS uploads. The path also distinguishes it from the buckets of aws-s3, whose requests are signed again.
  - { host: github-cloud.s3.amazonaws.com, port: 443, path: "/alambic/**", secrets: false,
      protocol: rest, enforcement: enforce, access: read-write }
  # These hosts serve Actions' logs and artifacts. Each storage account is listed, since anyone can register another.
  - { host: "*.actions.githubusercontent.com", port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa0.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa1.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa2.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa3.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa4.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa5.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa6.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa7.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa8.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa9.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa10.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa11.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa12.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa13.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa14.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa15.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa16.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa17.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa18.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
  - { host: productionresultssa19.blob.core.windows.net, port: 443, secrets: false,
      protocol: rest, enforcement: enforce, access: read-only }
binaries: ["/**"]
