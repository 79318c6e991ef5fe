# Read GitHub through its API and clone over HTTPS, but change nothing.
#
#   weir run --policy examples/github-read-only.yaml -- curl https://api.github.com/zen
version: 1

network_policies:
  github_api:
    # A program's children share its rights.
    binaries:
      - path: /usr/bin/curl
      - path: /usr/bin/gh
    endpoints:
      - host: api.github.com
        port: 443
        protocol: rest
        # Without this line, a request that breaks the rules is only logged.
        enforcement: enforce
        # GET, HEAD and OPTIONS.
        access: read-only
        # A deny rule wins over every allow.
        deny_rules:
          - { path: "/user/**" }
          - { path: "/repos/*/*/actions/secrets/**" }

  github_clone:
    binaries:
      - path: /usr/bin/git
    endpoints:
      - host: github.com
        port: 443
        protocol: rest
        enforcement: enforce
        # A fetch is a GET and then a POST. A push would need git-receive-pack.
        rules:
          - allow: { method: GET, path: "/*/*/info/refs", query: { service: git-upload-pack } }
          - allow: { method: POST, path: "/*/*/git-upload-pack" }
