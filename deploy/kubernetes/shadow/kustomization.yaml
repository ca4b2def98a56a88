# A parked shadow, with no privilege. It meets the "restricted" Pod Security Standard.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: llm-recover, newTag: shadow}
patches:
  - path: unprivileged.yaml
