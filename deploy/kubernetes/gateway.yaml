# Two replicas of the gateway, on your PostgreSQL. See docs/kubernetes.md.
#   kubectl create secret generic weir-store --from-literal=url=postgres://weir@HOST/weir --from-literal=password=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: weir-gateway }
  template:
    metadata:
      labels: { app.kubernetes.io/name: weir-gateway }
    spec:
      automountServiceAccountToken: false
      # Or else the Service below would set variables that begin with WEIR_GATEWAY.
      enableServiceLinks: false
      securityContext:
        runAsUser: 1337
        runAsGroup: 1337
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: weir-gateway }
      containers:
        - name: gateway
          image: weir:0.1.0
          args:
            - gateway
            - --listen=0.0.0.0:7443
            - --state-dir=/var/lib/weir
            - --store=$(STORE_URL)
            - --advertise=weir-gateway.$(NAMESPACE).svc:7443
          env:
            - { name: NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - { name: STORE_URL, valueFrom: { secretKeyRef: { name: weir-store, key: url } } }
            - { name: PGPASSWORD, valueFrom: { secretKeyRef: { name: weir-store, key: password } } }
            - { name: WEIR_GATEWAY, value: /var/lib/weir/admin.toml }
          ports:
            - { name: grpc, containerPort: 7443 }
          # It listens only once it has opened the store.
          startupProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            tcpSocket: { port: grpc }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: state, mountPath: /var/lib/weir }
      volumes:
        - { name: state, emptyDir: { medium: Memory, sizeLimit: 16Mi } }
---
apiVersion: v1
kind: Service
metadata:
  name: weir-gateway
spec:
  selector: { app.kubernetes.io/name: weir-gateway }
  ports:
    - { name: grpc, port: 7443, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: weir-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: weir-gateway }
