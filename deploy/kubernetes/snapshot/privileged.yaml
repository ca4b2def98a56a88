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
          # device plugin names; if there is no such list, it must have asked for all of them.
          command:
            - sh
            - -c
            - |
              set -e
              case "$NVIDIA_VISIBLE_DEVICES" in
                GPU-*) export CUDA_VISIBLE_DEVICES="$NVIDIA_VISIBLE_DEVICES" ;;
                *)
                  listed=$(nvidia-smi --list-gpus)
                  seen=$(echo "$listed" | grep -c '^GPU')
                  if [ "$seen" -gt "$GPUS_ASKED_FOR" ] && [ "$HAS_THE_NODE" != 1 ]; then
                    echo "This pod sees $seen GPUs and asked for $GPUS_ASKED_FOR, and no list of" \
                      "UUIDs says which are its own. Set HAS_THE_NODE=1 if no other pod uses any." >&2
                    exit 2
                  fi
                  ;;
              esac
              chmod 700 /cache /var/lib/llm-recover  # the kubelet opens them to the node's users
              exec llm-recover serve -- "$@"
            - sh
          securityContext:
            privileged: true
          env:
            - {name: GPUS_ASKED_FOR, value: "1"}  # as in the limits, which no pod can read
            - {name: HAS_THE_NODE, value: "0"}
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
      # On the node, so that the next pod there finds the snapshot and the model.
      # Each namespace and Deployment has folders of its own in these.
      volumes:
        - name: snapshots
          hostPath: {path: /var/lib/llm-recover, type: DirectoryOrCreate}
        - name: cache
          emptyDir: null
          hostPath: {path: /var/cache/llm-recover, type: DirectoryOrCreate}
