# Allow some methods of a gRPC service. A call is an HTTP/2 POST to /PACKAGE.SERVICE/METHOD, so path rules choose the methods.
version: 1
network_policies:
  inventory:
    binaries:
      - path: /usr/bin/python3*
    endpoints:
      - host: inventory.example.com
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          # This covers unary and streaming calls. Any other method gets PERMISSION_DENIED.
          - allow: { method: POST, path: "/inventory.v1.Stock/Get*" }
          - allow: { method: POST, path: /inventory.v1.Stock/Watch }
          - allow: { method: POST, path: "/grpc.health.v1.Health/*" }
