apiVersion: v1
kind: Service
metadata:
  # Not the LeaderWorkerSet's name: that belongs to the headless Service by which its pods find
  # their leader, and which it creates only if the name is free.
  name: llm
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: llm-hosts
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: http, port: 8000, targetPort: http}
