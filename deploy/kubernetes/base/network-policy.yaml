# An engine's key covers only some of its routes, so only pods that you label may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: llm-recover
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: http}
      from:
        - podSelector:
            matchLabels: {llm-recover-client: "true"}
        # Such as Prometheus or a router elsewhere: both it and its namespace need the label.
        - namespaceSelector:
            matchLabels: {llm-recover-client: "true"}
          podSelector:
            matchLabels: {llm-recover-client: "true"}
