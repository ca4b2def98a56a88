# An engine's key covers only some of its routes, so only pods that you label may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: llm-hosts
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
    # An engine's ranks talk on arbitrary ports, with no authentication.
    - from:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: llm-hosts
