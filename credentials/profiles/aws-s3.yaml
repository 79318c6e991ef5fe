id: aws-s3
display_name: Amazon S3
description: Buckets by host name or by path. Every request is signed again
category: data
credentials:
  - { name: key_id, env_vars: [AWS_ACCESS_KEY_ID], required: true }
  - { name: secret_key, env_vars: [AWS_SECRET_ACCESS_KEY], required: true }
  - { name: session, env_vars: [AWS_SESSION_TOKEN] }
base_url_vars: [AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL]
endpoints:
  - host: s3.amazonaws.com
    port: 443
    protocol: rest
    enforcement: enforce
    credential_signing: sigv4
    signing_service: s3
    # No rule looks at the path, which is an object's key and must arrive as it was sent.
    rules: &rules
      - allow: { method: GET, path: "**" }
      - allow: { method: OPTIONS, path: "**" }
      - allow: { method: POST, path: "**" }
      - allow: { method: PUT, path: "**" }
      - allow: { method: PATCH, path: "**" }
      # This is AbortMultipartUpload, which drops only the parts of an upload that was never completed. An id may have dots.
      - allow: { method: DELETE, path: "**", query: { uploadId: { any: ["?*", "*.**"] } } }
    deny_rules: &deny_rules
      # This is DeleteObjects.
      - { method: POST, path: "**", query: { delete: "*" } }
      # These are other operations, which must stay denied even if the query also has an `uploadId`.
      - { method: DELETE, path: "**", query: { analytics: "*" } }
      - { method: DELETE, path: "**", query: { cors: "*" } }
      - { method: DELETE, path: "**", query: { encryption: "*" } }
      - { method: DELETE, path: "**", query: { intelligent-tiering: "*" } }
      - { method: DELETE, path: "**", query: { inventory: "*" } }
      - { method: DELETE, path: "**", query: { lifecycle: "*" } }
      - { method: DELETE, path: "**", query: { metadataConfiguration: "*" } }
      - { method: DELETE, path: "**", query: { metadataTable: "*" } }
      - { method: DELETE, path: "**", query: { metrics: "*" } }
      - { method: DELETE, path: "**", query: { ownershipControls: "*" } }
      - { method: DELETE, path: "**", query: { policy: "*" } }
      - { method: DELETE, path: "**", query: { publicAccessBlock: "*" } }
      - { method: DELETE, path: "**", query: { replication: "*" } }
      - { method: DELETE, path: "**", query: { tagging: "*" } }
      - { method: DELETE, path: "**", query: { versionId: "*" } }
      - { method: DELETE, path: "**", query: { website: "*" } }
  - { host: "*.s3.amazonaws.com", port: 443, protocol: rest, enforcement: enforce,
      credential_signing: sigv4, signing_service: s3, rules: *rules, deny_rules: *deny_rules }
  - { host: "s3.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce,
      credential_signing: sigv4, signing_service: s3, rules: *rules, deny_rules: *deny_rules }
  - { host: "*.s3.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce,
      credential_signing: sigv4, signing_service: s3, rules: *rules, deny_rules: *deny_rules }
  - { host: "s3.dualstack.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce,
      credential_signing: sigv4, signing_service: s3, rules: *rules, deny_rules: *deny_rules }
  - { host: "*.s3.dualstack.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce,
      credential_signing: sigv4, signing_service: s3, rules: *rules, deny_rules: *deny_rules }
binaries: ["/**"]
