apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - disruption-budget.yaml
  - network-policy.yaml
  - service.yaml
# Not includeSelectors, which would also narrow the policy's clients to these very pods.
labels:
  - pairs:
      app.kubernetes.io/name: llm-recover
    includeTemplates: true
