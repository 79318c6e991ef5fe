# Fetch from GitHub, push to branches under agent/ and open pull requests, but change no other branch.
# GraphQL could change any branch, so `gh pr` is denied. Open a pull request with
# `gh api repos/OWNER/REPO/pulls -f ...`.
#
#   weir run --policy examples/push-to-a-branch.yaml --provider github -- git push -u origin agent/fix
version: 1

network_policies:
  github:
    # Every program, since the provider opens these hosts to every program.
    binaries:
      - path: "/**"
    endpoints:
      - host: github.com
        port: 443
        protocol: rest
        enforcement: enforce
        access: read-only
        git:
          push: ["refs/heads/agent/**"]

      # The API has its own ways to move a branch.
      - host: api.github.com
        port: 443
        protocol: rest
        enforcement: enforce
        access: read-only
        deny_rules:
          - { method: PUT }
          - { method: PATCH }
          - { method: POST, path: "/graphql" }
          - { method: POST, path: "/repositories/**" }
          - { method: POST, path: "/repos/*/*/{git,merges,merge-upstream,branches,releases}/**" }
