# Install from PyPI, npm and crates.io, but publish to none of them.
#
#   weir run --policy examples/packages.yaml -- npm install
version: 1

network_policies:
  python:
    # Every program: package managers run as interpreters, which live in many places.
    binaries: &everyone
      - path: "/**"
    endpoints:
      - { host: pypi.org, port: 443, protocol: rest, enforcement: enforce, access: read-only }
      - { host: files.pythonhosted.org, port: 443, protocol: rest, enforcement: enforce, access: read-only }

  npm:
    binaries: *everyone
    endpoints:
      - host: registry.npmjs.org
        port: 443
        protocol: rest
        enforcement: enforce
        # A scoped package is /@scope%2Fname, which path rules deny without this setting.
        allow_encoded_slash: true
        rules:
          - allow: { method: GET, path: "/**" }
          # npm audit.
          - allow: { method: POST, path: "/-/npm/v1/security/**" }

  rust:
    binaries: *everyone
    endpoints:
      - { host: index.crates.io, port: 443, protocol: rest, enforcement: enforce, access: read-only }
      - { host: static.crates.io, port: 443, protocol: rest, enforcement: enforce, access: read-only }
