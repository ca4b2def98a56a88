apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # one whose GPU needs a reset must not block the drain
  selector:
    matchLabels:
      app.kubernetes.io/name: llm-recover
