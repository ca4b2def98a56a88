# List this under `components` to run SGLang, from an image that was built over SGLang's.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: command.yaml
