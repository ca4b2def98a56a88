apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  template:
    metadata:
      annotations:
        llm-recover/deployment: llm  # follows the Deployment's name; see name-reference.yaml
    spec:
      containers:
        - name: engine
          # A privileged container sees every GPU of its node. This confines it to those that the
          # device plugin names; a plugin that sets no such list needs the node to itself.
          command:
            - sh
            - -c
            - |
              set -e
              case "$NVIDIA_VISIBLE_DEVICES" in
                GPU-*) export CUDA_VISIBLE_DEVICES="$NVIDIA_VISIBLE_DEVICES" ;;
              esac
              chmod 700 /cache /var/lib/llm-recover  # the kubelet opens them to the node's users
              exec llm-recover serve -- "$@"
            - sh
          securityContext:
            privileged: true
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: DEPLOYMENT
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['llm-recover/deployment']"}
          volumeMounts:
            - name: snapshots
              mountPath: /var/lib/llm-recover
              subPathExpr: $(POD_NAMESPACE)/$(DEPLOYMENT)
            - name: cache
              mountPath: /cache
              subPathExpr: $(POD_NAMESPACE)/$(DEPLOYMENT)
      # On the node, so that the next pod there finds the snapshot and the very same weight files.
      # Each namespace and Deployment has folders of its own in these.
      volumes:
        - name: snapshots
          hostPath: {path: /var/lib/llm-recover, type: DirectoryOrCreate}
        - name: cache
          emptyDir: null
          hostPath: {path: /var/cache/llm-recover, type: DirectoryOrCreate}
