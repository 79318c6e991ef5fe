# A patch for pod.yaml: the sidecar enrols at the gateway, whose policy takes the place of the ConfigMap's.
#   weir token create --role enroller --out gateway.toml
#   kubectl create secret generic weir-enroller --from-file=gateway.toml
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  # Keeps the rules ahead of the sidecar.
  $setElementOrder/initContainers: [{ name: capture }, { name: weir }]
  initContainers:
    - name: weir
      env:
        - { name: WEIR_GATEWAY, value: /etc/weir/enroller/gateway.toml }
      volumeMounts:
        - { name: enroller, mountPath: /etc/weir/enroller, readOnly: true }
  volumes:
    - { name: enroller, secret: { secretName: weir-enroller } }
