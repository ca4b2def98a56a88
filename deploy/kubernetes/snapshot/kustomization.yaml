# A parked shadow that snapshots replace. CRIU needs a privileged container.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - {name: llm-recover, newTag: snapshot}
patches:
  - path: privileged.yaml
configurations:
  - name-reference.yaml
