# Replicas that span hosts, each with a parked shadow and no privilege. It needs LeaderWorkerSet.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - leader-worker-set.yaml
  - network-policy.yaml
  - service.yaml
images:
  - {name: llm-recover, newTag: shadow}
configurations:
  - name-reference.yaml
