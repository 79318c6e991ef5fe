id: aws-s3
display_name: Amazon S3
description: Buckets by host name or by path. Every request is signed again
category: data
credentials:
  - { name: key_id, env_vars: [AWS_ACCESS_KEY_ID], required: true }
  - { name: secret_key, env_vars: [AWS_SECRET_ACCESS_KEY], required: true }
  - { name: session, env_vars: [AWS_SESSION_TOKEN] }
endpoints:
  - { host: "s3.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3, signing_region: us-east-1 }
  - { host: "*.s3.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3, signing_region: us-east-1 }
  - { host: "s3.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3 }
  - { host: "*.s3.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3 }
  - { host: "s3.dualstack.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3 }
  - { host: "*.s3.dualstack.*.amazonaws.com", port: 443, protocol: rest, enforcement: enforce, access: read-write,
      credential_signing: sigv4, signing_service: s3 }
binaries: ["/**"]
