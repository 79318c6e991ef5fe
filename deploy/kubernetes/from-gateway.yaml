# A patch for pod.yaml: the sidecar enrols at the gateway, whose policy takes the place of the ConfigMap's.
#   weir token create --role enroller --out gateway.toml
#   kubectl create secret generic weir-enroller --from-file=gateway.toml
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  initContainers:
    # A merge puts the containers that a patch names first, and the rules must stay ahead of the sidecar.
    - name: capture
    - name: weir
      env:
        - { name: WEIR_GATEWAY, value: /etc/weir/enroller/gateway.toml }
      volumeMounts:
        - { name: enroller, mountPath: /etc/weir/enroller, readOnly: true }
  volumes:
    - { name: enroller, secret: { secretName: weir-enroller } }
