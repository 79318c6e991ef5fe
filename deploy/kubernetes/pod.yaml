# A workload whose only way out is weir. See docs/kubernetes.md.
#   kubectl create secret generic weir-secrets --from-literal=github-token=...
apiVersion: v1
kind: ConfigMap
metadata:
  name: weir
data:
  config.toml: |
    [identity]
    binaries = "off"    # the workload's processes are in another container

    [[provider]]
    name = "github"
    profile = "github"
    credentials = { GH_TOKEN = { file = "../secrets/github-token" } }
  policy.yaml: |
    version: 1
    network_policies:
      github:
        binaries: [{ path: "/**" }]
        endpoints:
          - { host: api.github.com, port: 443, protocol: rest, enforcement: enforce, access: read-only }
---
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  # weir answers every name, so with the usual 5 a client would take api.github.com.default.svc.cluster.local.
  dnsConfig:
    options: [{ name: ndots, value: "1" }]
  # The workload's time to end, and then egress.drain.
  terminationGracePeriodSeconds: 40
  securityContext:
    seccompProfile: { type: RuntimeDefault }
  initContainers:
    - name: capture
      image: weir:0.1.0
      command: [nft, -f, /usr/share/weir/capture.nft]
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL], add: [NET_ADMIN] }
      resources:
        limits: { memory: 64Mi }
    - name: weir
      image: weir:0.1.0
      restartPolicy: Always
      args:
        - proxy
        - --config=/etc/weir/files/config.toml
        - --policy=/etc/weir/files/policy.yaml
        - --listen=127.0.0.1:3128
        - --capture=127.0.0.1:15001
        - --admin=0.0.0.0:15090
        - --share-dir=/run/weir
        - --audit-log=/dev/stdout
      env:
        - { name: WEIR_STATE_DIR, value: /var/lib/weir }
      ports:
        - { name: admin, containerPort: 15090 }
      # The workload does not start until this passes.
      startupProbe:
        httpGet: { path: /readyz, port: admin }
        periodSeconds: 1
        failureThreshold: 60
      readinessProbe:
        httpGet: { path: /readyz, port: admin }
      livenessProbe:
        httpGet: { path: /healthz, port: admin }
        timeoutSeconds: 5
      securityContext:
        runAsUser: 1337
        runAsGroup: 1337
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      resources:
        requests: { cpu: 50m, memory: 32Mi }
        # At least the worst case that `weir limits --config config.toml --policy policy.yaml` prints.
        limits: { memory: 1Gi }
      volumeMounts:
        - { name: files, mountPath: /etc/weir/files, readOnly: true }
        - { name: secrets, mountPath: /etc/weir/secrets, readOnly: true }
        - { name: state, mountPath: /var/lib/weir }
        - { name: shared, mountPath: /run/weir }
  containers:
    - name: agent
      image: buildpack-deps:bookworm-curl
      command: [sh, -c, 'set -a && . /run/weir/env && exec "$@"', sh]
      # Your program goes here. As process 1 it must handle SIGTERM, or deleting the pod takes the whole grace period.
      args: [sh, -c, 'trap "exit 0" TERM; sleep infinity & wait']
      # The rules hold only for another user than 1337, who has no NET_ADMIN, NET_RAW or SETUID.
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: shared, mountPath: /run/weir, readOnly: true }
  volumes:
    - { name: files, configMap: { name: weir } }
    - { name: secrets, secret: { secretName: weir-secrets } }
    - { name: state, emptyDir: { medium: Memory, sizeLimit: 16Mi } }
    - { name: shared, emptyDir: { medium: Memory, sizeLimit: 4Mi } }
