apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  template:
    spec:
      containers:
        - name: engine
          # A privileged container sees every GPU of its node. This confines it to those that the
          # device plugin names; a plugin that sets no such list needs the node to itself.
          command:
            - sh
            - -c
            - |
              case "$NVIDIA_VISIBLE_DEVICES" in
                GPU-*) export CUDA_VISIBLE_DEVICES="$NVIDIA_VISIBLE_DEVICES" ;;
              esac
              exec llm-recover serve -- "$@"
            - sh
          securityContext:
            privileged: true
          volumeMounts:
            - {name: snapshots, mountPath: /var/lib/llm-recover}
      # On the node, so that the next pod there finds the snapshot and the very same weight files.
      volumes:
        - name: snapshots
          hostPath: {path: /var/lib/llm-recover, type: DirectoryOrCreate}
        - name: cache
          emptyDir: null
          hostPath: {path: /var/cache/llm-recover, type: DirectoryOrCreate}
